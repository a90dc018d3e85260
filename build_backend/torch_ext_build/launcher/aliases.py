"""Path aliases that let ccache hit across copies of a project and across venvs.

ccache's `base_dir` covers one tree, and a compile reads from several. So each folder is opened as a
numbered file descriptor, and ccache sees it as /proc/self/fd/NUMBER.
"""

from __future__ import annotations

import os

from .command import Command, is_inside

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .rules import Rules

_FIRST_DESCRIPTOR = 100
_MOST_FOLDERS = 100
INCLUDE_OPTIONS = ("-I", "-isystem", "-iquote")
_MAP = "-ffile-prefix-map="


class Aliases:
    """Translates between real paths and their /proc/self/fd aliases."""

    def __init__(self, folders: list[str]) -> None:
        self.folders = folders
        pairs = [(f"{f}/", f"/proc/self/fd/{n}/") for n, f in enumerate(folders, _FIRST_DESCRIPTOR)]
        self._to_alias = sorted(pairs, key=lambda pair: -len(pair[0]))
        self._to_real = [(name, folder) for folder, name in pairs]

    def open(self) -> None:
        """Open the descriptors, which makes the aliases valid for this process and its children."""
        for number, folder in enumerate(self.folders, _FIRST_DESCRIPTOR):
            descriptor = os.open(folder, os.O_PATH)
            os.dup2(descriptor, number)
            os.close(descriptor)

    def to_alias(self, path: str) -> str:
        return _replace_folder(path, self._to_alias)

    def to_real(self, path: str) -> str:
        return _replace_folder(path, self._to_real)

    def alias_command(self, command: Command) -> Command:
        """Return a copy of the command with aliased input paths. Paths in macros are unchanged."""
        command = command.copy()
        for argument in command.find("input", "-include", *INCLUDE_OPTIONS):
            path = self.to_alias(argument.value)
            is_absent = path[:1] == "/" and "," not in path and not os.path.exists(argument.value)
            argument.set_value(
                "/absent" if is_absent and argument.name in INCLUDE_OPTIONS else path
            )
        for argument in command.find("switch", "-Xcompiler"):
            if argument.value.startswith(_MAP):
                argument.set_value(_MAP + "=".join(map(self.to_alias, _mapping(argument.value))))
        return command


def folders_of(command: Command, rules: Rules) -> list[str]:
    """Return the folders to alias: the known ones, then the others that the command searches."""
    known = _known_folders(command, rules)
    return list(dict.fromkeys([*known, *outside_folders(command, rules)]))[:_MOST_FOLDERS]


def _known_folders(command: Command, rules: Rules) -> list[str]:
    """Return the folders of torch, CUDA and, if it has a prefix map, the project.

    Without a prefix map the project's path gets into the object, which then cannot be shared.
    """
    maps = [v for v in command.values("switch", "-Xcompiler") if v.startswith(_MAP)]
    known = [] if rules["editable"] else [_mapping(value)[0] for value in maps]
    known += library_folders(rules)
    return [os.path.normpath(f) for f in known if f[:1] == "/" and os.path.isdir(f) and f != "/"]


def outside_folders(command: Command, rules: Rules) -> list[str]:
    """Return the other include folders. With no prefix map, their paths can get into the object."""
    known = _known_folders(command, rules)
    return [
        folder.rstrip("/")
        for folder in command.values(*INCLUDE_OPTIONS)
        if folder[:1] == "/" and os.path.isdir(folder)
        if not any(is_inside(folder, other) for other in ("/usr", *known))
        if not any(is_inside(os.path.abspath(source), folder) for source in command.sources)
    ]


def library_folders(rules: Rules) -> list[str]:
    """Return the folders of torch, NVIDIA's wheels and the toolkit."""
    folders = [rules["torch_root"], *rules["site_dirs"]]
    if cuda := rules["cuda"]:
        # gcc may list a system header under its symlink's target.
        header = os.path.realpath(f"{cuda['view']}/include/cuda_runtime.h")
        folders += [cuda["view"], os.path.dirname(header)]
    return folders


def _replace_folder(path: str, pairs: list[tuple[str, str]]) -> str:
    path += "/"
    for old, new in pairs:
        if path.startswith(old):
            return new + path[len(old) : -1] if path != old else new[:-1]
    return path[:-1]


def _mapping(flag: str) -> tuple[str, str]:
    """Split a -ffile-prefix-map flag into its old and new prefixes."""
    old, _, new = flag.removeprefix(_MAP).rpartition("=")
    return old, new
