"""Reads, edits and writes wheels, with a correct RECORD."""

from __future__ import annotations

import base64
import contextlib
import copy
import csv
import email.parser
import hashlib
import io
import os
import re
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from email.message import Message
from pathlib import Path, PurePosixPath

from .._util.errors import BuildError
from .._util.files import DISK_FULL, read_text

_INTO_SITE_PACKAGES = re.compile(r"^[^/]+\.data/(purelib|platlib)/")
_BLOCK = 1 << 20


@contextlib.contextmanager
def reading_wheel(wheel: Path, cure: str = "Fetch it again.") -> Iterator[zipfile.ZipFile]:
    """Open a wheel, and turn any error in reading it into a BuildError that ends with `cure`."""
    try:
        with zipfile.ZipFile(wheel) as archive:
            yield archive
    # RuntimeError stands for encryption, and for a compression that Python lacks.
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        if isinstance(error, OSError) and error.errno in DISK_FULL:
            raise
        raise BuildError(f"{wheel} is not a readable wheel ({error}). {cure}") from None


def installed_name(name: str) -> str:
    """Return the path under site-packages of a wheel's entry."""
    return _INTO_SITE_PACKAGES.sub("", name)


def read_metadata(path: Path) -> Message:
    return email.parser.HeaderParser().parsestr(path.read_text(encoding="utf-8", errors="replace"))


class UnpackedWheel:
    """A wheel unpacked into `root`, as it would be installed into site-packages."""

    def __init__(self, wheel: Path, root: Path) -> None:
        self.root = root
        self.is_changed = False
        self._entries: dict[str, zipfile.ZipInfo] = {}
        with reading_wheel(wheel, "Build it again.") as archive:
            for entry in archive.infolist():
                name = installed_name(entry.filename)
                if name.startswith("/") or ".." in name.split("/"):
                    raise ValueError(f"it holds {name}, which lies outside it")
                if not entry.is_dir():
                    self._entries[name] = entry
                    (root / name).parent.mkdir(parents=True, exist_ok=True)
                    with archive.open(entry) as source, (root / name).open("wb") as file:
                        shutil.copyfileobj(source, file, _BLOCK)

    @property
    def names(self) -> list[str]:
        return list(self._entries)

    @property
    def executables(self) -> list[str]:
        return [name for name, entry in self._entries.items() if entry.external_attr >> 16 & 0o100]

    def __contains__(self, name: object) -> bool:
        return str(name) in self._entries

    @property
    def dist_info(self) -> str | None:
        folders = (name.partition("/")[0] for name in self._entries)
        return next((folder for folder in folders if folder.endswith(".dist-info")), None)

    @property
    def metadata_file(self) -> Path:
        return self.root / f"{self.dist_info}/METADATA"

    @property
    def metadata(self) -> Message:
        return read_metadata(self.metadata_file) if self.metadata_file.is_file() else Message()

    def write(self, name: PurePosixPath, data: bytes, *, like: str) -> None:
        """Add or replace a file. A new one gets the date and the install scheme of `like`."""
        if name not in self:
            model = self._entries[like]
            entry = zipfile.ZipInfo(model.filename.removesuffix(like) + str(name), model.date_time)
            entry.external_attr = 0o100644 << 16
            self._entries[str(name)] = entry
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_bytes(data)
        self.is_changed = True

    def pack(self, wheel: Path) -> None:
        files = [(entry, self.root / name) for name, entry in self._entries.items()]
        _pack(wheel, files, str(self.dist_info))

    def pack_for(self, platform: str, wheel: Path) -> Path:
        """Replace `wheel` with one that has this platform tag, and return its path."""
        name = f"{self.dist_info}/WHEEL"
        text = re.sub(r"(?m)^(Tag: .*-)\S+", rf"\g<1>{platform}", read_text(self.root / name))
        self.write(PurePosixPath(name), text.encode(), like=name)
        wheel.unlink()
        self.pack(tagged := wheel.with_name(f"{wheel.name.rpartition('-')[0]}-{platform}.whl"))
        return tagged


class NewWheel:
    """A reproducible wheel: its files are sorted, and all have the same date."""

    def __init__(self, scratch: Path, prefix: str) -> None:
        self.prefix, self._scratch = prefix, scratch  # the prefix is NAME-VERSION
        self._files: dict[str, tuple[zipfile.ZipInfo, Path]] = {}
        self.add(f"{prefix}.dist-info/RECORD", b"")

    def add(self, name: str, content: bytes | Path, *, executable: bool = False) -> None:
        path = content if isinstance(content, Path) else self._scratch / name
        if isinstance(content, bytes):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        entry = zipfile.ZipInfo(name)
        entry.external_attr = (0o100755 if executable else 0o100644) << 16
        self._files[name] = entry, path

    def pack(self, wheel: Path) -> None:
        _pack(
            wheel, [self._files[name] for name in sorted(self._files)], f"{self.prefix}.dist-info"
        )


def _pack(wheel: Path, files: list[tuple[zipfile.ZipInfo, Path]], dist_info: str) -> None:
    """Write an archive, and the RECORD of its files if it has one."""
    record, rows = f"{dist_info}/RECORD", io.StringIO()
    writer = csv.writer(rows, lineterminator="\n")
    # The metadata goes last, as the format recommends.
    files = sorted(files, key=lambda file: file[0].filename.startswith(f"{dist_info}/"))
    with zipfile.ZipFile(wheel, "w") as archive:
        writer.writerows(_add(archive, *file) for file in files if file[0].filename != record)
        for entry in (entry for entry, _ in files if entry.filename == record):
            writer.writerow([record, "", ""])
            archive.writestr(_deflated(entry), rows.getvalue())


def _add(archive: zipfile.ZipFile, entry: zipfile.ZipInfo, path: Path) -> list[object]:
    """Store one file, and return its row of the RECORD."""
    entry, digest = _deflated(entry), hashlib.sha256()
    entry.file_size = size = os.path.getsize(path)
    with path.open("rb") as source, archive.open(entry, "w") as stored:
        while block := source.read(_BLOCK):
            digest.update(block)
            stored.write(block)
    text = base64.urlsafe_b64encode(digest.digest()).rstrip(b"=").decode()
    return [entry.filename, f"sha256={text}", size]


def _deflated(entry: zipfile.ZipInfo) -> zipfile.ZipInfo:
    entry = copy.copy(entry)
    entry.compress_type, entry.extra = zipfile.ZIP_DEFLATED, b""
    # Installers heed only whether a file is a program. The rest is the builder's umask.
    entry.external_attr = (0o100755 if entry.external_attr >> 16 & 0o111 else 0o100644) << 16
    return entry
