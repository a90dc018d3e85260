"""What the build recorded. It can be read even when the guard refuses the import."""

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
    stamp: dict[str, Any] = json.loads(
        Path(guard.origin).with_name("_torch_stamp.json").read_text(encoding="utf-8")
    )
    return stamp
