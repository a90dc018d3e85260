"""Where this rank is on its host and network, for the choice of an RDMA port."""

import os
import socket
from pathlib import Path

from .._checks.launch.environment import read_number


def route_to_master() -> str:
    """Returns our address on the route to MASTER_ADDR, which other ranks can probably reach."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(
            os.environ["MASTER_ADDR"], 1, type=socket.SOCK_DGRAM
        )[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)  # Sends nothing.
            return str(probe.getsockname()[0])
    except (KeyError, OSError, UnicodeError):
        return ""


def local_rank(default: int) -> int:
    """Returns this process's number among its host's ranks, as its launcher gives it."""
    for name in ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"):
        if (number := read_number(os.environ, name)) and number.value >= 0:
            return number.value
    return default


def has_rdma_adapters() -> bool:
    """Whether the kernel has RDMA adapters, even if this container or build cannot use them."""
    return any(Path("/sys/class/infiniband").glob("*"))
