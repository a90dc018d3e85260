"""Stock Megatron on shm-tensor. Importing this does not import Megatron."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._hops import channels
    from .checkpointing import patch_checkpointing
    from .p2p import enable

__all__ = ["channels", "enable", "patch_checkpointing"]

# Loaded on first use, so that patch_checkpointing works without the compiled module.
_LAZY_NAMES = {"channels": "._hops", "enable": ".p2p", "patch_checkpointing": ".checkpointing"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("checkpointing", "p2p"):
            return importlib.import_module(f".{name}", __name__)
        if name not in _LAZY_NAMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(_LAZY_NAMES[name], __name__), name)
        return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
