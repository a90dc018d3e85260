"""Makes a nameless file, through which the launcher's processes pass data."""

import os


def open_memory_file(name: str, *, inheritable: bool = False) -> int:
    """Return the descriptor of an empty file that is gone once it is closed.

    conda builds Python against an old C library, so it may lack memfd_create. Importing tempfile
    would slow every compile, so only such a Python does.
    """
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create(name)  # noqa: TID251
    else:
        import tempfile

        with tempfile.TemporaryFile(prefix=name) as file:
            descriptor = os.dup(file.fileno())
    os.set_inheritable(descriptor, inheritable)
    return descriptor
