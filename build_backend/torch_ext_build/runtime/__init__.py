"""Code that is copied out or run as a script. It needs only the standard library."""

import os

GUARD_NAME = "_torch_guard.py"


def guard_source() -> bytes:
    """Return the guard as wheels hold it: ending in the call that runs the check."""
    with open(os.path.join(os.path.dirname(__file__), "guard.py"), "rb") as file:
        return file.read() + b"\n\n_check_torch()\n"
