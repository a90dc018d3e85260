"""Rules for CUDA's folders and libraries, and for the run-time search path of a link."""

from __future__ import annotations

from ..command import Command, is_inside

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..rules import CudaRules, Files, Rules

# Stands for site-packages in a RUNPATH. Only the finished wheel shows how deep a module lies, so
# wheel/runpath.py overwrites this in place. It is long to leave room for the real path.
SITE_PLACEHOLDER = "/torch-ext-build/makes/this/relative/to/the/site-packages"
# The libraries of which projects often name a copy of their own, each with its version's header.
VERSION_HEADERS = {"cudnn": "cudnn_version.h", "nccl": "nccl.h", "cublas": "cublas_api.h"}
_USUAL_TOOLKITS = ("/usr/local/cuda/", "/usr/local/cuda-", "/opt/cuda/", "/usr/lib/cuda/")


def put_view_first(command: Command, cuda: CudaRules, files: Files) -> None:
    """Search the view before any other toolkit that the command names, even one that is absent."""
    view = cuda["view"]
    for options, folder, markers in (
        (("-I", "-isystem"), f"{view}/include", ("cuda_runtime.h",)),
        (("-L",), f"{view}/lib64", ("libcudart.so", "libcudart_static.a")),
    ):
        for argument in (found for option in options for found in command.find(option)):
            path = argument.value
            if is_inside(path, view) and not path.endswith(("/stubs", "/cccl")):
                break
            holds_cuda = any(files.exists(f"{path}/{marker}") for marker in markers)
            if not is_inside(path, view) and (holds_cuda or path.startswith(_USUAL_TOOLKITS)):
                command.insert_before(argument, argument.name, folder)
                if folder.endswith("/include") and files.exists(f"{folder}/cccl"):
                    command.insert_before(argument, argument.name, f"{folder}/cccl")
                command.notices.append(f"put the planned CUDA toolkit before {path}")
                break
    for argument in command.find("input"):
        name = argument.value.rpartition("/")[2]
        if argument.value.startswith(_USUAL_TOOLKITS) and name.startswith("lib"):
            own = f"{view}/lib64/{name.partition('.so.')[0]}{'.so' * ('.so.' in name)}"
            if files.exists(own):
                argument.set_value(own)


def find_cuda_libraries(command: Command, cuda: CudaRules, files: Files) -> None:
    """Add -L for the view's libraries, such as cuDNN and the driver's stub, if they are linked.

    Also link the CUDA runtime statically if torch has another major version of it.
    """
    if cuda["static_runtime"]:
        for library in command.find("-l"):
            if library.value == "cudart":  # two shared runtimes would share their symbols
                library.set_value("cudart_static")
                command.append("-ldl", "-lrt", "-lpthread")
    for folder in (f"{cuda['view']}/lib64", f"{cuda['view']}/lib64/stubs"):
        if folder not in command.values("-L") and _found_in(folder, command, files):
            command.append(f"-L{folder}")


def links_torch(command: Command) -> bool:
    names = [*_library_files(command), *(p.rpartition("/")[2] for p in command.values("input"))]
    return "libc10.so" in names or "libtorch.so" in names


def add_runpath(command: Command, rules: Rules, files: Files) -> None:
    """Add RUNPATH entries for torch and NVIDIA's wheels, so that import order does not matter."""
    folders = {"torch/lib": rules["torch_root"] + "/lib"} if links_torch(command) else {}
    if cuda := rules["cuda"]:
        lib64 = f"{cuda['view']}/lib64"
        by_path = [path for path in command.values("input") if is_inside(path, cuda["view"])]
        for library in (
            path for path in _found_in(lib64, command, files) + by_path if ".so" in path
        ):
            folder = files.link_target(library).rpartition("/")[0]
            for site in (site for site in rules["site_dirs"] if is_inside(folder, site)):
                folders[folder[len(site) + 1 :]] = folder
    for relative, folder in folders.items():
        entry = folder if rules["editable"] else f"{SITE_PLACEHOLDER}/{relative}"
        if not any(entry in word for word in command.words if "rpath" in word):
            # -Wl would split a folder's name at its commas.
            command.append("-Xlinker", f"-rpath={entry}")


def _library_files(command: Command) -> list[str]:
    return [name[1:] if name[:1] == ":" else f"lib{name}.so" for name in command.values("-l")]


def _found_in(folder: str, command: Command, files: Files) -> list[str]:
    names = [*_library_files(command), *(f"lib{name}.a" for name in command.values("-l"))]
    return [path for path in (f"{folder}/{name}" for name in names) if files.exists(path)]
