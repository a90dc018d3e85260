"""Marks tests that need a program which pip cannot install."""

import shutil
from pathlib import Path

import pytest


def needs(program):
    """Returns a mark that skips the test, and names the program, unless that is on PATH."""
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


def without_program(path, program, folder):
    """Returns a folder with links to all the programs on a search path but one."""
    folder.mkdir()
    for found in (file for entry in path.split(":") for file in Path(entry).glob("*")):
        if found.name != program and not (folder / found.name).is_symlink():
            (folder / found.name).symlink_to(found)
    return folder
