"""Opens a separate connection, for the roll call, to the store at which torch's ranks meet."""

import os
import socket
from datetime import timedelta
from urllib.parse import urlparse

import torch.distributed as dist

from .address import read_address

CONNECT_SECONDS = 2.0


def innermost(store: dist.Store) -> dist.Store:
    """Returns the store under any prefixes."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def open_store(url: str, given: dist.Store | None, size: int) -> dist.Store:
    """Opens the store as a client. Raises OSError or RuntimeError if it is not there yet."""
    if given is not None:
        # A TCPStore serves one call at a time, and torch is waiting in one.
        if not isinstance(store := innermost(given), dist.TCPStore):
            return store
        host, port = store.host, store.port
    elif (parts := urlparse(url)).scheme == "file":
        os.stat(parts.path)  # FileStore would wait for the folder, and create the file.
        return dist.FileStore(parts.path, size)
    else:
        host, port, _ = read_address(os.environ, url)
    # TCPStore would retry by itself, and fill the log meanwhile.
    socket.create_connection((host, port), CONNECT_SECONDS).close()
    # With no world size, so that torch does not count this connection as a rank.
    return dist.TCPStore(host, port, is_master=False, timeout=timedelta(seconds=CONNECT_SECONDS))
