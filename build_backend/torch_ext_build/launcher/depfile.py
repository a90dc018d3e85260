"""Dependency files (-MD), in which a compiler lists the headers that it has read."""

from __future__ import annotations

import os

from .command import Argument, Command
from .files import read_text, write_atomically

_FLAGS = (
    *("-MD", "--generate-dependencies-with-compile"),
    *("-MMD", "--generate-nonsystem-dependencies-with-compile"),
)


def named_by(command: Command) -> str | None:
    """Return a compile's dependency file: "" if it asks for none, and None if that is unclear."""
    for switch in command.values("switch", "-Xcompiler", "other"):
        if (switch.startswith("-M") or ",-M" in switch) and switch not in (*_FLAGS, "-MP"):
            return None
    paths = command.values("-MF")
    if len(paths) > 1 or bool(paths) != command.has(*_FLAGS) or "-" in paths:
        return None
    return None if "DEPENDENCIES_OUTPUT" in os.environ else "".join(paths)


def options_in(command: Command) -> list[Argument]:
    return [*command.find("-MF", "-MT"), *command.switches("-MP", *_FLAGS)]


def read(path: str) -> list[str]:
    listed = read_text(path).replace("\\\n", " ").partition("\n")[0].partition(": ")[2]
    words = listed.replace("\\ ", "\0").replace("\\#", "#").replace("$$", "$").split()
    return [word.replace("\0", " ") for word in words]


def write_for(command: Command, files: list[str]) -> None:
    """Write the dependency file that a compile asks for, if any. The first file is its source."""
    if path := named_by(command):
        output, *words = (
            name.replace("$", "$$").replace("#", "\\#").replace(" ", "\\ ")
            for name in (command.output, *dict.fromkeys(files))
        )
        rule = " \\\n ".join([" ".join(command.values("-MT") or [output]) + ":", *words])
        empty_rules = [f"{word}:" for word in words[1:]] if command.has("-MP") else []
        write_atomically(path, "\n".join([rule, *empty_rules, ""]))
