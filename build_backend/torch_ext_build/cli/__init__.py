"""The torch-ext-build command."""

from .main import main

__all__ = ["main"]
