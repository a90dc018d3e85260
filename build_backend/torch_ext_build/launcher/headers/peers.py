"""Finds a source's peers: the sources that the build compiles with the same flags."""

from __future__ import annotations

import os
import re

from .. import journal
from ..command import Command
from ..files import read_text

# The macros that name a module, and so differ between modules whose other flags are the same.
MODULE_MACRO = re.compile(r"TORCH_EXTENSION_NAME\b[^\s'\"]*|\w+_EXPORTS\b")
_EDGE = re.compile(r"^build (?:\$.|[^:\n])+: (\S+) ((?:\$.|[^ \n])+).*\n((?: +.*\n)*)", re.M)
_FLAGS = re.compile(r"^ +(?:FLAGS|DEFINES|INCLUDES|ARGS) = .*", re.M)
_CMAKE_SOURCE = re.compile(r'^ +"([^"]+)" "[^"]+\.o"', re.M)


def peers_of(command: Command) -> list[str]:
    """Return a command's source and its peers, or nothing if the build system lists none."""
    source = os.path.abspath(command.sources[0])
    for lister in (_from_setuptools, _from_ninja, _from_makefiles):
        for group in lister(command):
            if source in (paths := list(map(os.path.abspath, group))):
                return paths
    return []


def _from_setuptools(_: Command) -> list[list[str]]:
    return [entry.split("\t") for entry in journal.read("peers")]


def _from_ninja(_: Command) -> list[list[str]]:
    groups: dict[tuple[str, ...], list[str]] = {}
    for rule, source, variables in _EDGE.findall(read_text("build.ninja")):
        flags = _FLAGS.findall(MODULE_MACRO.sub("", variables))
        # CMake names a rule after its language and its target.
        key = (rule.partition("__")[0], *flags)
        groups.setdefault(key, []).append(re.sub(r"\$(.)", r"\1", source))
    return list(groups.values())


def _from_makefiles(command: Command) -> list[list[str]]:
    target = command.output.partition(".dir/")[0]
    return [_CMAKE_SOURCE.findall(read_text(f"{target}.dir/DependInfo.cmake"))]
