"""The project being built, as its pyproject.toml describes it."""

from __future__ import annotations

import codecs
import contextlib
import re
import sys
from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.markers import Marker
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
        """Return the table under these keys, which is empty if it is absent."""
        found = self.pyproject
        for depth, key in enumerate(keys, 1):
            found = found.get(key, {})
            if not isinstance(found, dict):
                name = ".".join(keys[:depth])
                raise BuildError(f"{name} in pyproject.toml must be a table. Write it as [{name}].")
        return found

    @property
    def name(self) -> str:
        return str(self.table("project").get("name", folder_name(self.root)))

    @property
    def dependencies(self) -> list[str]:
        found = self.table("project").get("dependencies", [])
        if not isinstance(found, list) or not all(isinstance(text, str) for text in found):
            raise BuildError(
                "project.dependencies in pyproject.toml must be a list of strings. "
                'Write it as dependencies = ["torch>=2.4"].'
            )
        return found

    @property
    def torch_requirements(self) -> list[Requirement]:
        return torch_requirements_among(self.dependencies)


def folder_name(root: Path) -> str:
    """Return a project folder's name, without the random suffix that pip adds when it unpacks."""
    return re.sub(r"_[0-9a-f]{32}$", "", root.name)


def requirements_among(texts: Iterable[str]) -> list[Requirement]:
    """Return the texts that are valid requirements, parsed, whatever their markers say."""
    found = []
    for text in texts:
        with contextlib.suppress(InvalidRequirement):
            found.append(Requirement(text))
    return found


def torch_requirements_among(texts: Iterable[str]) -> list[Requirement]:
    """Return the requirements on torch that apply to this interpreter."""
    return [
        requirement
        for requirement in requirements_among(texts)
        if requirement.name.lower() == "torch" and marker_holds(str(requirement.marker or ""))
    ]


# The target's Python version, which a command sets once, as it may itself run under another.
TARGET_VERSION = ContextVar("TARGET_VERSION", default="")


def marker_holds(marker: str, extra: str = "") -> bool:
    """Evaluate a marker for the target. One that is empty or invalid counts as true."""
    variables = {"extra": extra}
    if version := TARGET_VERSION.get():
        variables |= dict.fromkeys(("python_full_version", "implementation_version"), version)
        variables["python_version"] = version.rpartition(".")[0]
    try:
        return not marker or Marker(marker).evaluate(variables)
    except (ValueError, KeyError):
        return True


def parse_toml(text: str) -> dict[str, Any]:
    """Parse another tool's TOML file. A bad one counts as empty, as that tool will report it."""
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError):
        return {}


def load_project(root: Path) -> Project:
    """Read a project's pyproject.toml, which may be absent. Raises BuildError if it is bad."""
    root = root.resolve()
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
        return Project(root, load_toml(data.decode(), path))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BuildError(f"{path} is not UTF-8 (line {line}). {cure}") from None


def load_toml(text: str, path: Path) -> dict[str, Any]:
    """Parse the text of a TOML file. Raises BuildError if it is bad."""
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise BuildError(f"{path} is not valid TOML: {error}. Correct that line.") from None
    except RecursionError:
        raise BuildError(f"{path} nests arrays or tables too deeply. Flatten them.") from None
