"""Code that is copied out or run as a script. It needs only the standard library."""

import os

GUARD_NAME = "_torch_guard.py"
HOOK_NAME = "_torch_hook.py"
LOADER_PREFIX = "_torch_variants_"  # of a merged wheel's loader and manifest


def guard_source() -> bytes:
    """Return the guard as wheels hold it: ending in the call that runs the check."""
    return _ending_in("guard.py", "_check_torch()")


def merged_guard_source(loader: str, folder: str) -> bytes:
    """Return the guard of a merged wheel, which gets its stamp from the loader."""
    stamp = f"_stamp = functools.partial(importlib.import_module({loader!a})._stamp_of, {folder!a})"
    return _ending_in("guard.py", f"{stamp}\n_check_torch()")


def hook_source(modules: list[str]) -> bytes:
    return _ending_in("import_hook.py", f"_install({modules!a})")


def loader_source(names: list[str], *, some_lack: bool) -> bytes:
    return _ending_in("variant_loader.py", f"_install({names!a}, {some_lack=})")


def _ending_in(name: str, call: str) -> bytes:
    """Return a file with the rules in place of their import, and with a last statement."""
    head, line, rest = _read(name).partition(b"from .fit import ")
    if line:
        rules = _read("fit.py").partition(b"from __future__ import annotations\n")[2]
        rest = rules.lstrip() + rest.partition(b"\n")[2]
    return head + rest + f"\n\n{call}\n".encode()


def _read(name: str) -> bytes:
    with open(os.path.join(os.path.dirname(__file__), name), "rb") as file:
        return file.read()
