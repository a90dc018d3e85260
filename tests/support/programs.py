"""Marks tests that need a program which pip cannot install."""

import shutil

import pytest


def needs(program):
    """Returns a mark that skips the test, and names the program, unless that is on PATH."""
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")
