"""Stock Megatron on shm-tensor. Importing this does not import Megatron."""

from .checkpointing import patch_checkpointing
from .p2p import channels, enable

__all__ = ["channels", "enable", "patch_checkpointing"]
