"""The project being built, as its pyproject.toml describes it."""

from __future__ import annotations

import codecs
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement

from .._util.errors import BuildError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


@dataclass(frozen=True)
class Project:
    root: Path
    pyproject: dict[str, Any]

    def table(self, *keys: str) -> dict[str, Any]:
        found = self.pyproject
        for depth, key in enumerate(keys, 1):
            found = found.get(key, {})
            if not isinstance(found, dict):
                name = ".".join(keys[:depth])
                raise BuildError(f"{name} in pyproject.toml must be a table. Write it as [{name}].")
        return found

    @property
    def name(self) -> str:
        return str(self.table("project").get("name", self.root.name))

    @property
    def torch_requirements(self) -> list[Requirement]:
        return torch_requirements_among(self.table("project").get("dependencies", []))


def torch_requirements_among(texts: Iterable[str]) -> list[Requirement]:
    found = []
    for text in texts:
        try:
            requirement = Requirement(text)
        except InvalidRequirement:
            continue
        applies = requirement.marker is None or requirement.marker.evaluate()
        if requirement.name.lower() == "torch" and applies:
            found.append(requirement)
    return found


def load_project(root: Path) -> Project:
    path = root / "pyproject.toml"
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        return Project(root, {})
    except OSError as error:
        raise BuildError(f"cannot read {path}: {error.strerror}.") from None
    # pip and scikit-build-core read the file too, and accept nothing but plain UTF-8.
    cure = "Save it as UTF-8 without a byte order mark."
    if data.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise BuildError(f"{path} starts with a byte order mark, which TOML forbids. {cure}")
    try:
        return Project(root, tomllib.loads(data.decode()))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BuildError(f"{path} is not UTF-8 (line {line}). {cure}") from None
    except tomllib.TOMLDecodeError as error:
        raise BuildError(f"{path} is not valid TOML: {error}. Correct that line.") from None
