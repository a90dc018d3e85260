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
from ..elf.reader import ELF_MAGIC
from ..payload import LOADER_PREFIX
from ..payload.guard import STAMP_NAME
from ..spec.facts import Interpreter
from .archive import installed_name, reading_wheel
from .merged import manifest_of

SHARED_OBJECT = re.compile(r".*\.so(\.\d+)*")
# Python code, a merged wheel's manifest and its builds, a stamp, and the metadata.
_ALSO_READ = re.compile(
    rf".*\.py|{LOADER_PREFIX}.*|.*\.\d\d(\.\d+)*|.*{STAMP_NAME}|[^/]*/(METADATA|RECORD)"
)
_FOREIGN_MAGICS = (
    b"\x7fELF\x01",
    b"\x7fELF\x02\x02",
    b"MZ",
    b"\xcf\xfa\xed\xfe",
    b"\xca\xfe\xba\xbe",
)


@contextlib.contextmanager
def unpacked_code(wheel: Path) -> Iterator[Path]:
    """Yield a folder with what an audit reads of a wheel, laid out as in site-packages."""
    with scratch_folder() as folder:
        with reading_wheel(wheel) as archive:
            for entry in archive.infolist():
                entry.filename = name = installed_name(entry.filename)
                if SHARED_OBJECT.fullmatch(name) or _ALSO_READ.fullmatch(name):
                    archive.extract(entry, folder)
        yield folder


def folder_binaries(
    root: Path, *, importable_only: bool = False, with_damaged: bool = False
) -> dict[str, Path]:
    """Return the shared objects under a folder, by relative path.

    `importable_only` skips build folders and venvs. `with_damaged` adds broken files that were
    meant to be binaries.
    """
    found = {}
    for folder, children, files in os.walk(root):
        if importable_only:
            children[:] = [name for name in children if _is_importable(Path(folder), name, root)]
        names = filter(SHARED_OBJECT.fullmatch, (name for name in files if ".so" in name))
        for path in (Path(folder, name) for name in names):
            if is_binary(path) or (with_damaged and _is_damaged(path)):
                found[str(path.relative_to(root))] = path
    return dict(sorted(found.items()))


def installed_binaries(interpreter: Interpreter, *, with_damaged: bool = False) -> dict[str, Path]:
    """Return the shared objects in an environment, apart from torch's own.

    It walks sys.path, because eggs and editable installs list no binaries in a RECORD.
    """
    found: dict[Path, str] = {}
    for root in [*interpreter.sys_path, *_editable_folders(interpreter)]:
        files = folder_binaries(root, importable_only=True, with_damaged=with_damaged)
        for name, path in files.items():
            of_torch = interpreter.torch_dir and path.is_relative_to(interpreter.torch_dir)
            if not of_torch and path not in found:
                found[path] = str(path) if name in found.values() else name
    return {name: path for path, name in found.items()}


def _is_importable(parent: Path, name: str, root: Path) -> bool:
    leftover = parent == root and name in ("build", "site-packages", "dist-packages")
    is_other = leftover or name in (".git", "__pycache__")
    return not (is_other or os.path.exists(f"{parent}/{name}/pyvenv.cfg"))


def _editable_folders(interpreter: Interpreter) -> Iterator[Path]:
    """Yield the source folders of editable installs that keep their binaries there."""
    for package in importlib.metadata.distributions(path=list(map(str, interpreter.sys_path))):
        with contextlib.suppress(ValueError, KeyError):
            origin = json.loads(package.read_text("direct_url.json") or "{}")
            has_own_copies = ".so," in (package.read_text("RECORD") or "")
            if origin["dir_info"]["editable"] and not has_own_copies:
                yield Path(unquote(urlsplit(origin["url"]).path))


def is_binary(path: Path) -> bool:
    """Whether it is an ELF file or a merged wheel's placeholder. A .so may be a linker script."""
    return _start_of(path).startswith(ELF_MAGIC) or manifest_of(path) is not None


def is_foreign(path: Path) -> bool:
    """Whether it is a 32-bit, big-endian, Windows or macOS binary. Debuggers ship such files."""
    return _start_of(path).startswith(_FOREIGN_MAGICS)


def _is_damaged(path: Path) -> bool:
    """Whether a file that is not valid ELF was meant to be a binary for this system."""
    start = _start_of(path)
    is_module = re.search(r"\.(cpython-[^.]+-linux-[^.]+|abi3)\.so$", path.name)
    is_text = bool(start) and b"\0" not in start
    return path.is_file() and not is_foreign(path) and (bool(is_module) or not is_text)


def _start_of(path: Path) -> bytes:
    with contextlib.suppress(OSError):
        if path.is_file():  # opening a pipe would wait
            with path.open("rb") as file:
                return file.read(256)
    return b""
