"""Calls one PEP 517 hook for `torch-ext-build wheel`, and writes its result to a file."""

import importlib
import json
import sys

if __name__ == "__main__":
    backend_folder, module, hook, arguments, result_path = sys.argv[1:]
    sys.path[0] = backend_folder
    result = getattr(importlib.import_module(module), hook)(*json.loads(arguments))
    with open(result_path, "w", encoding="utf-8") as file:
        json.dump(result, file)
