"""What releases have stored must still open.

`samples` has each format as its first release wrote it, less the names of a machine.
Binaries are not kept, and are compiled here.
"""

from backend.conftest import offline, stack, tiny, torches, venv, wheelhouse

__all__ = ["offline", "stack", "tiny", "torches", "venv", "wheelhouse"]
