"""Calls one PEP 517 hook of another backend, and writes its result to a file.

The hooks cannot use pyproject_hooks: without isolation it would be one more manual install.
"""

import functools
import gc
import importlib
import json
import sys

if __name__ == "__main__":
    backend, hook, arguments, result_path = sys.argv[1:]
    del sys.path[0]  # this folder
    module, _, inner = backend.partition(":")
    names = filter(None, (inner, hook))
    call = functools.reduce(getattr, names, importlib.import_module(module))
    result = call(*json.loads(arguments))  # type: ignore[operator]
    with open(result_path, "w", encoding="utf-8") as file:
        json.dump(result, file)
    gc.freeze()  # so that Python ends without going through torch's objects
