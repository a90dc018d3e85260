"""The launcher's rules as one pure function, from a plan and a command to a command."""

from __future__ import annotations

from ..command import Command, is_inside
from . import debug_info, gencode, headers, libraries, reproducible

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..rules import CudaRules, Files, Rules


def rewrite(rules: Rules, words: list[str], files: Files, *, is_nvcc: bool) -> Command:
    """Return the command that follows the plan, with a notice for each correction.

    `words` are the compiler's arguments. If no rule applies, they come out unchanged.
    """
    command = Command(words, is_nvcc=is_nvcc)
    cuda = rules["cuda"]
    if cuda and is_nvcc:
        _name_host_compiler(command, f"{rules['home']}/launchers", cuda)
    if not command.find("input"):
        return command
    if cuda:
        libraries.put_view_first(command, cuda, files)
    if command.sources:
        _rewrite_compile(command, rules, files)
    if cuda and is_nvcc and not command.takes_one_arch:
        _choose_archs(command, cuda, files)
    if command.links and cuda:
        libraries.find_cuda_libraries(command, cuda, files)
    if command.links and command.has("-shared", "--shared"):
        libraries.add_runpath(command, rules, files)
    return command


def _name_host_compiler(command: Command, shim_root: str, cuda: CudaRules) -> None:
    """Give nvcc the compiler that it is known to accept, unless the project names its own."""
    for argument in command.find("-ccbin"):
        folder, _, name = argument.value.rpartition("/")
        if is_inside(folder, shim_root):
            # Unwrap the shim. One for CC or CUDAHOSTCXX stands for the planned compiler.
            # One that was found on PATH is the project's own choice.
            argument.set_value(name if folder.endswith("/bin") else cuda["host_compiler"])
    if command.find("input") and not command.find("-ccbin"):
        command.append("-ccbin", cuda["host_compiler"])


def _rewrite_compile(command: Command, rules: Rules, files: Files) -> None:
    uses_torch = bool(headers.torch_includes(command, rules, files))
    if uses_torch:
        headers.match_torch(command, rules, files)
    debug_info.follow_setting(command, rules)
    root, cuda = files.source_root, rules["cuda"]
    # A tool that the build runs may find its data by __FILE__, and is seldom compiled with -fPIC.
    is_for_wheel = not rules["editable"] and any("-fPIC" in word for word in command.words)
    if root and (uses_torch or is_for_wheel or rules["maps_every_source"]):
        reproducible.add_prefix_maps(command, rules, root, files)
        source = files.resolve(command.sources[0])
        if cuda and rules["repeatable"] and command.compiles_cuda and is_inside(source, root):
            cache = rules["compiler_cache"] or ""
            reproducible.make_nvcc_reproducible(command, source[len(root) :], cuda["major"], cache)


def _choose_archs(command: Command, cuda: CudaRules, files: Files) -> None:
    """Set nvcc's architectures: from the plan for a compile, and from the objects for a link."""
    if command.compiles_cuda:
        gencode.choose_for_compile(command, cuda, files.text(command.sources[0]))
    elif command.links:
        # Archives do not count: a vendor's has code for every GPU.
        objects = [path for path in command.values("input") if path.endswith(".o")]
        codes = {code for path in objects for code in files.device_code(path)}
        if any(kind != "compute" for kind, _, _ in codes):
            gencode.choose_for_device_link(command, codes)
        elif command.has("-dlink", "--device-link"):
            gencode.choose_for_compile(command, cuda, "")
