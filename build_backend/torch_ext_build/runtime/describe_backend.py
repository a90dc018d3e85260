"""Takes the place of every build backend while pip resolves, and asks the command for metadata.

pip's own isolation would fetch another torch for each sdist, and without it the project's build
requirements are missing. This file is copied into the venv in which pip runs.
"""

from __future__ import annotations

import json
import os
import re
import sys
import time

QUESTION, ANSWER = "question.json", "answer"
_SECONDS = 2 * 3600


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: object = None
) -> str:
    question, answer = (os.path.join(sys.prefix, name) for name in (QUESTION, ANSWER))
    with open(f"{question}.new", "w", encoding="utf-8") as file:
        json.dump({"folder": os.getcwd(), "config": config_settings or {}}, file)
    os.replace(f"{question}.new", question)
    deadline = time.monotonic() + _SECONDS
    while not os.path.exists(answer) and time.monotonic() < deadline:
        time.sleep(0.01)
    with open(answer, encoding="utf-8") as file:
        name = re.search(r"(?m)^Name: *(\S+)", file.read())
    folder = f"{re.sub('[-.]', '_', name[1]) if name else 'unknown'}.dist-info"
    os.mkdir(os.path.join(metadata_directory, folder))
    os.replace(answer, os.path.join(metadata_directory, folder, "METADATA"))
    return folder if name else sys.exit("the project's metadata could not be made")
