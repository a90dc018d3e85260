"""Code that ships inside wheels. Standard library only."""

import os

GUARD_NAME = "_torch_guard.py"
HOOK_NAME = "_torch_hook.py"
LOADER_PREFIX = "_torch_variants_"  # of a merged wheel's loader and manifest


def guard_source() -> bytes:
    """Return the source of `_torch_guard.py`, which ends with the call that runs the check."""
    return _standalone("guard.py", "_check_torch()")


def merged_guard_source(loader: str, folder: str) -> bytes:
    """Return the source of a merged wheel's guard, which gets its stamp from the loader."""
    stamp = f"_stamp = functools.partial(importlib.import_module({loader!a})._stamp_of, {folder!a})"
    return _standalone("guard.py", f"{stamp}\n_check_torch()")


def hook_source(modules: list[str]) -> bytes:
    """Return the source of `_torch_hook.py`, which runs the guard before these modules load."""
    return _standalone("import_hook.py", f"_install({modules!a})")


def editable_hook_source(paths: list[str]) -> bytes:
    """Return the source of the hook for an editable install, whose modules lie at these paths."""
    return _standalone("import_hook.py", f"_install_for_editable({paths!a})")


def loader_source(names: list[str], *, some_lack: bool) -> bytes:
    """Return the source of a merged wheel's loader, for the placeholders in `names`."""
    return _standalone("variant_loader.py", f"_install({names!a}, {some_lack=})")


def _standalone(name: str, call: str) -> bytes:
    """Return a file of this folder as a standalone module: fit.py inlined, and `call` appended."""
    head, line, rest = _read(name).partition(b"from .fit import ")
    if line:
        rules = _read("fit.py").partition(b"from __future__ import annotations\n")[2]
        rest = rules.lstrip() + rest.partition(b"\n")[2]
    return head + rest + f"\n\n{call}\n".encode()


def _read(name: str) -> bytes:
    with open(os.path.join(os.path.dirname(__file__), name), "rb") as file:
        return file.read()
