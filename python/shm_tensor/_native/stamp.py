"""Reads the stamp, which says what the build was made for, even if it does not fit this torch."""

import functools
import importlib.util
import json
from pathlib import Path
from typing import Any

from ..errors import ShmTensorError


@functools.cache
def read_stamp() -> dict[str, Any]:
    # An editable install keeps the built files apart from these sources.
    guard = importlib.util.find_spec("shm_tensor._torch_guard")
    if guard is None or guard.origin is None:
        raise ShmTensorError("shm_tensor has not been built", "Run `pip install .` in its checkout")
    path = Path(guard.origin).with_name("_torch_stamp.json")
    return dict(json.loads(path.read_bytes()) if path.exists() else _stamp_of_chosen_build())


def _stamp_of_chosen_build() -> Any:
    """Returns the stamp in a merged wheel, where only the guard knows which build is loaded."""
    try:
        return importlib.import_module("shm_tensor._torch_guard")._stamp()
    except ImportError as error:
        cause, _, remedy = str(error).rpartition("\n")
        raise ShmTensorError(cause or remedy, remedy if cause else "Reinstall it") from None
