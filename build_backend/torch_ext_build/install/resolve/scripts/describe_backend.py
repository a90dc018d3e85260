"""A stub build backend that gets a project's metadata from the running torch-ext-build command.

It is copied into the venv in which pip resolves, and replaces every project's backend there. pip's
own isolation would fetch another torch for each sdist, and without isolation the project's build
requirements would be missing. The other end is in `pip.py`.
"""

from __future__ import annotations

import json
import os
import re
import sys
import time
import types

REQUEST_FILE, REPLY_FILE = "question.json", "answer"
_SECONDS = 2 * 3600


def stand_in() -> None:
    """Take the place of the backend that pip has named to this process, if it has named one."""
    # pip's releases differ in the variables' names.
    for prefix in ("PEP517", "_PYPROJECT_HOOKS"):
        if backend := os.environ.get(f"{prefix}_BUILD_BACKEND"):
            name, _, inner = backend.partition(":")
            module = sys.modules[name] = types.ModuleType(name)
            folder = os.environ.get(f"{prefix}_BACKEND_PATH", "").partition(os.pathsep)[0]
            module.__file__ = os.path.join(folder, "backend.py")  # pip checks an in-tree one's
            vars(module).update(dict.fromkeys(inner.split("."), module))
            vars(module)["prepare_metadata_for_build_wheel"] = prepare_metadata_for_build_wheel


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: object = None
) -> str:
    """Write a request file, wait for the reply, and hand that to pip as the METADATA."""
    request, reply = (os.path.join(sys.prefix, name) for name in (REQUEST_FILE, REPLY_FILE))
    with open(f"{request}.new", "w", encoding="utf-8") as file:
        json.dump({"folder": os.getcwd(), "config": config_settings or {}}, file)
    os.replace(f"{request}.new", request)
    deadline = time.monotonic() + _SECONDS
    while not os.path.exists(reply) and time.monotonic() < deadline:
        time.sleep(0.01)
    with open(reply, encoding="utf-8") as file:
        name = re.search(r"(?m)^Name: *(\S+)", file.read())
    folder = f"{re.sub('[-.]', '_', name[1]) if name else 'unknown'}.dist-info"
    os.mkdir(os.path.join(metadata_directory, folder))
    os.replace(reply, os.path.join(metadata_directory, folder, "METADATA"))
    return folder if name else sys.exit("the project's metadata could not be made")
