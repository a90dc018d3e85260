"""Names for a compile's folders that are the same in every copy of a project and every venv.

ccache's own base folder covers one tree, and a compile reads from several. So each is opened as a
numbered descriptor, and ccache sees it as /proc/self/fd/NUMBER.
"""

from __future__ import annotations

import os

from .command import Command, is_inside

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .rules import Rules

_FIRST_DESCRIPTOR = 100
_MOST_FOLDERS = 100
SEARCHED = ("-I", "-isystem", "-iquote")
_MAP = "-ffile-prefix-map="


class Aliases:
    def __init__(self, folders: list[str]) -> None:
        self.folders = folders
        pairs = [(f"{f}/", f"/proc/self/fd/{n}/") for n, f in enumerate(folders, _FIRST_DESCRIPTOR)]
        self._hiding = sorted(pairs, key=lambda pair: -len(pair[0]))
        self._revealing = [(name, folder) for folder, name in pairs]

    def open(self) -> None:
        """Make the names valid for this process and its children."""
        for number, folder in enumerate(self.folders, _FIRST_DESCRIPTOR):
            descriptor = os.open(folder, os.O_PATH)
            os.dup2(descriptor, number)
            os.close(descriptor)

    def hide(self, path: str) -> str:
        return _replace_folder(path, self._hiding)

    def reveal(self, path: str) -> str:
        return _replace_folder(path, self._revealing)

    def hide_in(self, command: Command) -> Command:
        """Return the command with aliases for what it reads. A path in a macro is left alone."""
        command = command.copy()
        for argument in command.find("input", "-include", *SEARCHED):
            path = self.hide(argument.value)
            is_absent = path[:1] == "/" and "," not in path and not os.path.exists(argument.value)
            argument.set_value("/absent" if is_absent and argument.name in SEARCHED else path)
        for argument in command.find("switch", "-Xcompiler"):
            if argument.value.startswith(_MAP):
                argument.set_value(_MAP + "=".join(map(self.hide, _mapping(argument.value))))
        return command


def folders_of(command: Command, rules: Rules) -> list[str]:
    """Return the folders to alias: those that we know, and the others that the command searches.

    The project's own count only if their paths are kept out of the object.
    """
    known = _known_folders(command, rules)
    return list(dict.fromkeys([*known, *outside_folders(command, rules)]))[:_MOST_FOLDERS]


def _known_folders(command: Command, rules: Rules) -> list[str]:
    maps = [v for v in command.values("switch", "-Xcompiler") if v.startswith(_MAP)]
    known = [] if rules["editable"] else [_mapping(value)[0] for value in maps]
    known += library_folders(rules)
    return [os.path.normpath(f) for f in known if f[:1] == "/" and os.path.isdir(f) and f != "/"]


def outside_folders(command: Command, rules: Rules) -> list[str]:
    """Return the other folders that a command searches. Their paths can get into the object."""
    known = _known_folders(command, rules)
    return [
        folder.rstrip("/")
        for folder in command.values(*SEARCHED)
        if folder[:1] == "/" and os.path.isdir(folder)
        if not any(is_inside(folder, other) for other in ("/usr", *known))
        if not any(is_inside(os.path.abspath(source), folder) for source in command.sources)
    ]


def library_folders(rules: Rules) -> list[str]:
    folders = [rules["torch_root"], *rules["site_dirs"]]
    if cuda := rules["cuda"]:
        # gcc may list a system header by the target of its link.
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
    old, _, new = flag.removeprefix(_MAP).rpartition("=")
    return old, new
