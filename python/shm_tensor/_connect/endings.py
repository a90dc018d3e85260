"""Closes channels where no caller can be told of a lost send, and makes the exit status say so."""

import atexit
import contextlib
import multiprocessing.util
import os
import sys
import weakref
from collections.abc import Iterator

from .._native.extension import _C
from .._settings import log
from ..errors import ShmTensorError
from .connector import Connector

_connectors: "weakref.WeakSet[Connector]" = weakref.WeakSet()
_children: set[int] = set()


@contextlib.contextmanager
def report_lost_sends(*, is_known: bool = False) -> Iterator[None]:
    """Logs a close's error. Unless the program knows of a failure, it will not exit with 0."""
    try:
        yield
    except (ShmTensorError, ValueError) as error:
        if not is_known:
            log.error("shm_tensor: %s", error)
            _C.fail_at_exit()


def close_at_exit(connector: Connector) -> None:
    _connectors.add(connector)
    if multiprocessing.parent_process() is not None and os.getpid() not in _children:
        _children.add(os.getpid())
        multiprocessing.util.Finalize(None, _end_child, exitpriority=-100)


@atexit.register
def _close_all() -> None:
    for connector in list(_connectors):
        with report_lost_sends():
            connector.close(_C.LAST_CHANCE_SECONDS, is_exit=True)
    _C.dump(_C.EXIT)


def _end_child() -> None:
    """Does the same in a child of multiprocessing, which may end by os._exit()."""
    _close_all()
    error = sys.exc_info()[1]
    if _C.is_failing_at_exit() and (error is None or not getattr(error, "code", True)):
        sys.stdout.flush()
        os._exit(1)
