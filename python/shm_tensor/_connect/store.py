"""Our keys in a torch.distributed store."""

import contextlib
import errno
import os
import secrets
from collections.abc import Iterator
from datetime import timedelta

import torch.distributed as dist

from ..errors import PeerLost, ShmTensorError

_LONGEST_SECONDS = 2e6  # poll() takes milliseconds in 32 bits.


@contextlib.contextmanager
def _store_errors() -> Iterator[None]:
    try:
        yield
    except ShmTensorError:
        raise
    except RuntimeError as error:
        if os.strerror(errno.EMFILE) in str(error):
            raise ShmTensorError(
                "cannot use the store: too many open files", "Raise the limit with `ulimit -n`"
            ) from None
        raise PeerLost(
            f"the store does not answer ({str(error).splitlines()[0]})",
            "The process that hosts it, usually rank 0 or torchrun, has probably ended",
        ) from None


class KeySpace:
    """Reads and writes our keys. It never waits for a key, which would lock the store."""

    def __init__(self, store: dist.Store) -> None:
        # Use the innermost store, which use_own_connection() can reconnect to. The caller's prefix
        # cannot be read, so a random one, agreed through the caller's store, replaces it.
        with _store_errors():
            space = store.compare_set("shm_tensor", "", secrets.token_hex(8))
        self.prefix = f"shm_tensor/{space.decode()}/"
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        self._store = store

    def use_own_connection(self, seconds: float) -> None:
        """Opens a separate connection, because any wait of the caller's locks the shared one."""
        if isinstance(self._store, dist.TCPStore):
            with _store_errors():
                limit = timedelta(seconds=min(max(seconds, 1), _LONGEST_SECONDS))
                self._store = dist.TCPStore(self._store.host, self._store.port, timeout=limit)

    def put(self, key: str, value: bytes) -> None:
        with _store_errors():
            self._store.set(self.prefix + key, value)  # type: ignore[arg-type]

    def get(self, key: str) -> bytes:
        """Returns the value, or b"" if the key does not exist."""
        with _store_errors():
            key = self.prefix + key
            return self._store.get(key) if self._store.check([key]) else b""

    def clear_if(self, key: str, value: bytes) -> None:
        with _store_errors():
            self._store.compare_set(self.prefix + key, value.decode(), "")

    def delete(self, key: str) -> None:
        with contextlib.suppress(RuntimeError):  # Not every store can, and its host may have ended.
            self._store.delete_key(self.prefix + key)
