"""Code that is copied out or run as a script. It needs only the standard library."""

import os

GUARD_NAME = "_torch_guard.py"
HOOK_NAME = "_torch_hook.py"


def guard_source() -> bytes:
    """Return the guard as wheels hold it: ending in the call that runs the check."""
    return _ending_in("guard.py", "_check_torch()")


def hook_source(modules: list[str]) -> bytes:
    return _ending_in("import_hook.py", f"_install({modules!a})")


def _ending_in(name: str, call: str) -> bytes:
    with open(os.path.join(os.path.dirname(__file__), name), "rb") as file:
        return file.read() + f"\n\n{call}\n".encode()
