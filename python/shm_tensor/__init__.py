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
    "init_distributed",
    "megatron",
    "pipeline",
]

# The command loads this itself, so that it can report on a build that does not fit this torch.
if not started_as_command():
    from . import _torch_guard as _torch_guard

    # isort: split
    from . import megatron, pipeline
    from ._work import Work
    from .channel import Channel, connect
    from .launch import init_distributed
    from .process_group import register_backend as _register_backend

    _register_backend()
