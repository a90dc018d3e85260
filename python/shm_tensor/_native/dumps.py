"""Sets up and triggers the native thread that writes records into SHM_TENSOR_TRACE_DIR."""

import functools
import json
import os
import re
import socket
import sys
import threading
import time
import traceback
from pathlib import Path

import torch.distributed as dist

from .._settings import log, read_variable
from ..errors import PeerLost, Timeout
from .extension import _C
from .process import seconds_from_boot_to_start

_STACK_DEPTH = 40
_stack_reader: threading.Thread | None = None


def set_up_dumps() -> bool:
    """Passes SHM_TENSOR_TRACE_DIR to the native writer. Returns whether a folder is set."""
    try:
        if (folder := read_variable("SHM_TENSOR_TRACE_DIR", _absolute_path)) is not None:
            _configure(folder)
    except (OSError, RuntimeError) as error:  # The working folder is gone, or no thread starts.
        log.warning("shm_tensor: no records: %s. Check SHM_TENSOR_TRACE_DIR", error)
        return False
    return folder is not None


def _configure(folder: str) -> None:
    global _stack_reader
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - seconds_from_boot_to_start()
    host = socket.gethostname()
    header = {
        "world_size": dist.get_world_size() if dist.is_initialized() else None,
        "host": host,
        "pid": os.getpid(),
        "started": time.time_ns() - round(age * 1e9),
    }
    suffix = f".{re.sub(r'[^A-Za-z0-9.-]', '_', host)}.{os.getpid()}.json"
    if _stack_reader is None or not _stack_reader.is_alive():  # A forked child has no such thread.
        _stack_reader = threading.Thread(target=_serve_stacks, name="shm_tensor dump", daemon=True)
        _stack_reader.start()
    _C.configure_tracer(os.fsencode(folder), suffix, json.dumps(header)[1:-1])


def dump() -> Path | None:
    """Writes this rank's records into SHM_TENSOR_TRACE_DIR, and asks its neighbours for theirs.

    Returns the file, or None if there is none after a second. It never raises for that.
    """
    if not set_up_dumps():
        log.warning("shm_tensor: dump() has nowhere to write. Set SHM_TENSOR_TRACE_DIR")
        return None
    file = _C.dump(_C.DUMP)
    return Path(os.fsdecode(file)) if file else None


def dump_for(error: BaseException) -> None:
    """Writes the records if `error` is a timeout or a lost peer. Native errors already have."""
    if isinstance(error, (Timeout, PeerLost)):
        _C.dump(_C.TIMEOUT if isinstance(error, Timeout) else _C.PEER_LOST)


@functools.cache  # So that a later chdir() does not move the folder.
def _absolute_path(text: str) -> str:
    return os.path.abspath(os.path.expanduser(text))


def _serve_stacks() -> None:
    """Gives the writer the main thread's stack on request. It needs the GIL, so it may be late."""
    while True:
        _C.await_stack_request()
        _C.give_stack(json.dumps(_main_stack()))


def _main_stack() -> list[str]:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    calls = [
        f"{each.f_code.co_filename}:{line} in {each.f_code.co_name}"
        for each, line in (traceback.walk_stack(frame) if frame else ())
    ]
    return calls[:_STACK_DEPTH][::-1]
