"""Reports the variables and the outside files that a build's Python code reads, for the cache."""

from __future__ import annotations

import os
import sys
from types import FrameType
from typing import Any

from ...launcher import journal
from ...launcher.main import SOURCE_VARIABLE

_reported: set[tuple[str, str]] = set()
# os.environ.copy() reads every variable, with the same string objects that iteration gave it.
_listed: dict[str, str] = {}


def note_listed(name: str) -> str:
    """Remember a name that iteration has yielded, so that copying os.environ is not a read."""
    _listed[name] = name
    return name


def note_variable(name: str) -> None:
    """Report that a variable was read, if the project's own code has read it."""
    if _listed.get(name) is not name and _is_project_code(sys._getframe(1)):
        _report("variable", name)


def _is_project_code(frame: FrameType | None) -> bool:
    """Whether the caller is the project or its backend.

    torch and the standard library do not count: importing torch reads hundreds of variables.
    """
    while frame:
        module = str(frame.f_globals.get("__name__"))
        package = module.partition(".")[0]
        if package not in (
            "os",
            "posixpath",
            "collections",
            "_collections_abc",
            "_torch_ext_build",
        ):
            is_torch = package == "torch" and module != "torch.utils.cpp_extension"
            return not is_torch and package not in sys.stdlib_module_names
        frame = frame.f_back
    return False


def watch_files() -> None:
    """Report the files that are read outside the project, such as ../VERSION or a shared module."""
    root = os.environ.get(SOURCE_VARIABLE)
    if not root or journal.JOURNAL_VARIABLE not in os.environ:
        return
    skipped = (f"{root}/", sys.base_prefix + "/lib/python", "/proc/", "/sys/", "/dev/", "/etc/")

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_DIRECTORY):
            name = arguments[0]
            if not isinstance(name, int) and "-packages/" not in (text := os.fsdecode(name)):
                path = os.path.abspath(text)
                if not path.startswith(skipped):
                    _report("file", path)

    sys.addaudithook(on_event)


def _report(kind: str, text: str) -> None:
    if (kind, text) not in _reported:
        _reported.add((kind, text))
        journal.record(kind, text)
