"""Dependency files (-MD), in which a compiler lists the headers that it has read."""

from __future__ import annotations

import os

from .command import Command

DEPFILE_FLAGS = (
    *("-MD", "--generate-dependencies-with-compile"),
    *("-MMD", "--generate-nonsystem-dependencies-with-compile"),
)


def named_by(command: Command) -> str | None:
    """Return a compile's dependency file: "" if it asks for none, and None if that is unclear."""
    for switch in command.values("switch", "-Xcompiler", "other"):
        if (switch.startswith("-M") or ",-M" in switch) and switch not in (*DEPFILE_FLAGS, "-MP"):
            return None
    paths = command.values("-MF")
    if len(paths) > 1 or bool(paths) != command.has(*DEPFILE_FLAGS) or "-" in paths:
        return None
    return None if "DEPENDENCIES_OUTPUT" in os.environ else "".join(paths)


class Depfile:
    def __init__(self, path: str) -> None:
        with open(path, "rb") as file:
            rule, _, rest = os.fsdecode(file.read()).replace("\\\n", " ").partition("\n")
        self._targets, _, listed = rule.partition(": ")
        self._has_empty_rules = bool(rest.strip())  # -MP
        words = listed.replace("\\ ", "\0").replace("\\#", "#").replace("$$", "$").split()
        self.files = [word.replace("\0", " ") for word in words]

    def write(self, path: str) -> None:
        words = [f.replace("$", "$$").replace("#", "\\#").replace(" ", "\\ ") for f in self.files]
        empty_rules = [f"{word}:" for word in words[1:] if self._has_empty_rules]
        lines = [" \\\n ".join([f"{self._targets}:", *words]), *empty_rules, ""]
        with open(path, "wb") as file:
            file.write(os.fsencode("\n".join(lines)))
