"""Rules that keep the build machine's paths out of objects, so that builds are reproducible."""

from __future__ import annotations

from ..command import Command, is_inside

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..rules import Files, Rules


def library_maps(rules: Rules) -> list[str]:
    """Return the prefix maps for the folders of torch and CUDA, each as OLD=NEW."""
    sites = dict.fromkeys([*rules["site_dirs"], rules["torch_root"].rpartition("/")[0]])
    view = [f"{cuda['view']}=cuda"] if (cuda := rules["cuda"]) else []
    return [*(f"{site}=site-packages" for site in sites), f"{rules['torch_root']}=torch", *view]


def add_prefix_maps(command: Command, rules: Rules, source_root: str, files: Files) -> None:
    """Add prefix maps that keep the build's folders out of __FILE__ and debug information."""
    cwd = files.resolve(".")
    is_build_folder = files.exists(f"{cwd}/CMakeFiles") or files.exists(f"{cwd}/meson-info")
    generated = [f"{cwd}=build"] if is_build_folder and not is_inside(source_root, cwd) else []
    named = (path.partition("/site-packages/") for path in command.values("-I", "-isystem"))
    sites = sorted({f"{top}/site-packages=site-packages" for top, found, _ in named if found})
    # Of two maps that apply, the later one wins.
    own = [mapping for mapping in sites if mapping not in library_maps(rules)]
    for mapping in (f"{source_root}=.", *generated, *own, *library_maps(rules)):
        flag = f"-ffile-prefix-map={mapping}"
        if command.is_nvcc:
            flag = f"-Xcompiler={flag}"
        # nvcc hands this option to a shell without quoting it.
        is_safe = all(letter.isalnum() or letter in "-+=./_" for letter in mapping)
        if flag not in command.words and (is_safe or not command.is_nvcc):
            command.append(flag)


def make_nvcc_reproducible(command: Command, source: str, cuda_major: int, cache: str) -> None:
    """Name a source's anonymous namespaces after `source`, its path within the project.

    nvcc would hash the full path into them, and has no documented way to stop that. So only
    builds that ask for identical wheels get these options.
    """
    from hashlib import sha256

    name = sha256(source.encode(errors="surrogateescape")).hexdigest()[:32]
    flags = [f"-Xcudafe=--orig_src_path_name={name}", f"-Xcicc=--orig_src_path_name={name}"]
    # The symbol table would name a temporary file. sccache cannot follow this option.
    if not (command.output.startswith("/dev/") or cache.endswith("sccache")):
        flags.append("--objdir-as-tempdir")
    if flags[0] not in command.words:
        command.append(*flags, *([f"-frandom-seed=file-{name}"] if cuda_major >= 13 else []))
