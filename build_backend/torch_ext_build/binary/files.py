"""Finds the shared objects in a wheel, a folder or an environment, and imports none of them."""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

from .._util.files import scratch_folder
from ..model.facts import Interpreter
from ..runtime.guard import STAMP_NAME
from .wheel import reading_wheel

SHARED_OBJECT = re.compile(r".*\.so(\.\d+)*")


@contextlib.contextmanager
def wheel_binaries(wheel: Path) -> Iterator[dict[str, Path]]:
    with scratch_folder() as folder:
        with reading_wheel(wheel) as archive:
            for name in archive.namelist():
                if SHARED_OBJECT.fullmatch(name) or name.endswith(STAMP_NAME):
                    archive.extract(name, folder)
        yield folder_binaries(folder)


def folder_binaries(root: Path, *, importable_only: bool = False) -> dict[str, Path]:
    found = {}
    for folder, children, files in os.walk(root):
        if importable_only:
            children[:] = [name for name in children if _is_importable(Path(folder), name, root)]
        for path in (Path(folder, name) for name in files if SHARED_OBJECT.fullmatch(name)):
            # Linker scripts and placeholders are named .so too.
            if starts_as_elf(path):
                found[str(path.relative_to(root))] = path
    return dict(sorted(found.items()))


def installed_binaries(interpreter: Interpreter) -> dict[str, Path]:
    """Walks the search path, since eggs and editable installs list no binaries in a RECORD."""
    found: dict[Path, str] = {}
    for root in [*interpreter.sys_path, *_editable_folders(interpreter)]:
        for name, path in folder_binaries(root, importable_only=True).items():
            of_torch = interpreter.torch_dir and path.is_relative_to(interpreter.torch_dir)
            if not of_torch and path not in found:
                found[path] = str(path) if name in found.values() else name
    return {name: path for path, name in found.items()}


def _is_importable(parent: Path, name: str, root: Path) -> bool:
    leftover = parent == root and name in ("build", "site-packages", "dist-packages")
    return not (leftover or name == ".git" or os.path.exists(parent / name / "pyvenv.cfg"))


def _editable_folders(interpreter: Interpreter) -> Iterator[Path]:
    for package in importlib.metadata.distributions(path=list(map(str, interpreter.sys_path))):
        with contextlib.suppress(ValueError, KeyError):
            origin = json.loads(package.read_text("direct_url.json") or "{}")
            has_own_copies = ".so," in (package.read_text("RECORD") or "")
            if origin["dir_info"]["editable"] and not has_own_copies:
                yield Path(unquote(urlsplit(origin["url"]).path))


def starts_as_elf(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(4) == b"\x7fELF"
    except OSError:
        return False
