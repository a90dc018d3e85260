"""Unpacks an sdist."""

from __future__ import annotations

import shutil
import tarfile
import zipfile
import zlib
from pathlib import Path

from ..._util.errors import BuildError
from ..._util.files import DISK_FULL


def unpack_sdist(sdist: Path, folder: Path) -> Path:
    """Unpack an sdist into `folder`, and return the project's root there."""
    if not sdist.exists():
        raise BuildError(f"{sdist} does not exist. Name a project's folder or its sdist file.")
    try:
        if zipfile.is_zipfile(sdist):
            shutil.unpack_archive(sdist, folder, "zip")
        elif not hasattr(tarfile, "data_filter"):
            raise BuildError(f"this Python cannot unpack {sdist} safely. Unpack it yourself.")
        else:
            with tarfile.open(sdist) as archive:
                archive.extractall(folder, filter="data")
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, OSError) as error:
        if isinstance(error, OSError) and error.errno in DISK_FULL:
            raise
        reason = str(error).splitlines()[0].rstrip(":")
        raise BuildError(f"{sdist} is not a readable sdist ({reason}). Fetch it again.") from None
    contents = list(folder.glob("*"))
    return contents[0] if len(contents) == 1 and contents[0].is_dir() else folder
