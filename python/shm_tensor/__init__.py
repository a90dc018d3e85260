"""Moves tensors between ranks through shared memory, CUDA IPC and RDMA."""

from ._startup import started_as_command
from .errors import IntegrityError, PeerLost, ShmTensorError, Timeout

__all__ = [
    "Channel",
    "IntegrityError",
    "PeerLost",
    "ShmTensorError",
    "Timeout",
    "Work",
    "connect",
]

# The command loads this itself, so that it can report on a build that does not fit this torch.
if not started_as_command():
    from . import _torch_guard as _torch_guard

    # isort: split
    from ._work import Work
    from .channel import Channel, connect
