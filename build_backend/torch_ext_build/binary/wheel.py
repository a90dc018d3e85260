"""A wheel, unpacked as it would be installed, changed, and packed again with a right RECORD."""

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
from .._util.files import DISK_FULL

_INTO_SITE_PACKAGES = re.compile(r"[^/]+\.data/(purelib|platlib)/")
_BLOCK = 1 << 20


@contextlib.contextmanager
def reading_wheel(wheel: Path, cure: str = "Fetch it again.") -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(wheel) as archive:
            yield archive
    # RuntimeError stands for encryption, and for a compression that Python lacks.
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        if isinstance(error, OSError) and error.errno in DISK_FULL:
            raise
        raise BuildError(f"{wheel} is not a readable wheel ({error}). {cure}") from None


def read_metadata(path: Path) -> Message:
    return email.parser.HeaderParser().parsestr(path.read_text(encoding="utf-8", errors="replace"))


class UnpackedWheel:
    """Files are named by their path under site-packages, which `root` stands for."""

    def __init__(self, wheel: Path, root: Path) -> None:
        self.root = root
        self.is_changed = False
        self._entries: dict[str, zipfile.ZipInfo] = {}
        with reading_wheel(wheel, "Build it again.") as archive:
            for entry in archive.infolist():
                prefix = _INTO_SITE_PACKAGES.match(entry.filename)
                name = entry.filename[prefix.end() if prefix else 0 :]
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

    def __contains__(self, name: object) -> bool:
        return str(name) in self._entries

    @property
    def _dist_info(self) -> str | None:
        folders = (name.partition("/")[0] for name in self._entries)
        return next((folder for folder in folders if folder.endswith(".dist-info")), None)

    @property
    def metadata_file(self) -> Path:
        return self.root / f"{self._dist_info}/METADATA"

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
        record, rows = f"{self._dist_info}/RECORD", io.StringIO()
        writer = csv.writer(rows, lineterminator="\n")
        # The metadata goes last, as the format recommends.
        names = sorted(self._entries, key=lambda name: name.startswith(f"{self._dist_info}/"))
        with zipfile.ZipFile(wheel, "w") as archive:
            for name in (name for name in names if name != record):
                writer.writerow(self._add(archive, name))
            if record in self:
                writer.writerow([record, "", ""])
                archive.writestr(_deflated(self._entries[record]), rows.getvalue())

    def _add(self, archive: zipfile.ZipFile, name: str) -> list[object]:
        """Store one file, and return its row of the RECORD."""
        entry, digest = _deflated(self._entries[name]), hashlib.sha256()
        entry.file_size = size = os.path.getsize(self.root / name)
        with (self.root / name).open("rb") as source, archive.open(entry, "w") as stored:
            while block := source.read(_BLOCK):
                digest.update(block)
                stored.write(block)
        text = base64.urlsafe_b64encode(digest.digest()).rstrip(b"=").decode()
        return [entry.filename, f"sha256={text}", size]


def _deflated(entry: zipfile.ZipInfo) -> zipfile.ZipInfo:
    entry = copy.copy(entry)
    entry.compress_type, entry.extra = zipfile.ZIP_DEFLATED, b""
    return entry
