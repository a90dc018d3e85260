"""Package settings: the variables and options that particular packages need in order to build.

Ours are in packages.toml, and the user's in pyproject.toml.
"""

from __future__ import annotations

import codecs
import difflib
import functools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from .._util.errors import BuildError
from .._util.files import decode
from .archs import Arch
from .kernels import KernelRule, parse_kernels
from .pyproject import Project, parse_toml, requirements_among
from .settings import PACKAGES_KEY, TABLE


@dataclass(frozen=True)
class PackageSettings:
    """One package's entry. Each field is a key of the table, which docs/reference.md explains."""

    variables: Mapping[str, str] = field(default_factory=dict)
    cuda_variables: Mapping[str, str] = field(default_factory=dict)
    build_options: Sequence[str] = ()
    cuda_build_options: Sequence[str] = ()
    requires: Sequence[str] = ()  # what it needs and does not declare
    imports: Sequence[str] = ()  # modules of its dependencies without which it cannot load
    includes: Sequence[str] = ()  # packages that a build from its repository makes needless
    source: str = ""  # its repository, if its name on an index is someone else's
    block_download: bool = False
    exact_cuda: bool = False
    compiled: bool = True
    patches: Mapping[str, str] = field(default_factory=dict)  # their texts, by name and in order
    kernels: str = ""
    kernel_rule: Mapping[str, Any] = field(default_factory=dict)
    is_extension: bool = False  # no key: whether an entry has more than patches

    def variables_for(self, *, cuda: bool) -> dict[str, str]:
        return {**self.variables, **(self.cuda_variables if cuda else {})}

    def options_for(self, *, cuda: bool) -> list[str]:
        return [*self.build_options, *(self.cuda_build_options if cuda else ())]


def with_archs(
    variables: Mapping[str, str], archs: Sequence[Arch], jobs: int = 0
) -> dict[str, str]:
    """Return variables with their lists and job counts filled in, or left out if not known."""
    lists = {
        "{jobs}": str(jobs or ""),
        "{archs}": ";".join(map(str, archs)),
        "{arch-numbers}": ";".join(dict.fromkeys(str(arch.number) for arch in archs)),
    }
    pattern = re.compile("|".join(map(re.escape, lists)))
    return {
        name: pattern.sub(lambda found: lists[found[0]], value)
        for name, value in variables.items()
        if all(lists[found] for found in pattern.findall(value))
    }


_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_DEFAULTS = {
    each.name.replace("_", "-"): getattr(PackageSettings(), each.name)
    for each in fields(PackageSettings)
    if each.name != "is_extension"
}


def load_package_settings(*projects: Project) -> dict[str, PackageSettings]:
    """Return the settings by package. A project's keys override ours, and add variables."""
    table = dict(builtin_package_settings())
    for project in projects:
        for name, given in project.table("tool", "uv", "extra-build-variables").items():
            old, where = table.get(canonicalize_name(name)), "[tool.uv.extra-build-variables]"
            settings = _extended(
                old or PackageSettings(), {"variables": given}, where, project.root
            )
            table[canonicalize_name(name)] = settings
        _add_entries(table, project.table("tool", TABLE, PACKAGES_KEY), project.root)
    return table


@functools.cache
def builtin_package_settings() -> Mapping[str, PackageSettings]:
    """Return the settings in packages.toml, by package."""
    table: dict[str, PackageSettings] = {}
    path = Path(__file__).with_name("packages.toml")
    _add_entries(table, parse_toml(path.read_text("utf-8")), path.parent)
    return table


def _add_entries(
    table: dict[str, PackageSettings], entries: Mapping[str, Any], folder: Path
) -> None:
    for typed, entry in entries.items():
        name, where = canonicalize_name(typed), f"[tool.{TABLE}.{PACKAGES_KEY}.{typed}]"
        if not isinstance(entry, dict):
            raise BuildError(f"{typed} in pyproject.toml must be a table. Write it as {where}.")
        table[name] = _extended(table.get(name, PackageSettings()), entry, where, folder)
        if entry.keys() != {"patches"}:
            table[name] = replace(table[name], is_extension=True)


def _extended(
    settings: PackageSettings, entry: dict[str, Any], where: str, folder: Path
) -> PackageSettings:
    """Return `settings` updated by one TOML entry. `where` names the entry in errors.

    Patches are relative to `folder`.
    """
    for typed, value in entry.items():
        key = typed.lower().replace("_", "-")
        if key not in _DEFAULTS:
            close = difflib.get_close_matches(key, _DEFAULTS, n=1)
            hint = f"Did you mean {close[0]}? " if close else ""
            keys = ", ".join(_DEFAULTS)
            raise BuildError(f"unknown key {typed} in {where}. {hint}The keys are: {keys}.")
        name = key.replace("-", "_")
        try:
            new: Any = _value_of(name, getattr(settings, name), value, folder)
            settings = replace(settings, **{name: new})
        except ValueError as error:
            raise BuildError(f"bad value for {typed} in {where}. {error}.") from None
    if len(requirements_among(requirements_of(settings, "1"))) < len(settings.requires):
        raise BuildError(f'bad value for requires in {where}. Write it as ["name>=1.0"].')
    try:
        parse_kernels(settings.kernels, settings.kernel_rule)
    except ValueError as error:
        raise BuildError(f"bad value for kernels in {where}. {error}.") from None
    return settings


def _value_of(name: str, old: Any, given: object, folder: Path) -> object:
    """Return a field's new value. Raises ValueError."""
    if name == "patches":
        return {path: _read_patch(folder / path) for path in _merged((), given)}
    if name != "kernel_rule":
        return _merged(old, given)
    if not isinstance(given, dict):
        raise ValueError("Write it as a table")
    rule = {**old, **{key.replace("_", "-"): value for key, value in given.items()}}
    KernelRule.parse(rule)
    return rule


def _read_patch(path: Path) -> str:
    """Return a patch as git wrote it, though it may have been saved on Windows since."""
    try:
        data = Path(os.path.expanduser(path)).read_bytes()
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}") from None
    text = decode(data) if data.startswith(_BYTE_ORDER_MARKS) else os.fsdecode(data)
    # git ends its own lines with LF, even among those of a CRLF source.
    text = (
        text.replace("\r\n", "\n") if re.search(r"(?m)^@@ .* @@\r$|^\+\+\+ .*\r$", text) else text
    )
    return text if text.endswith("\n") else f"{text}\n"


def _merged(old: object, new: object) -> Any:
    """Return a field's new value. Raises ValueError if its type is not that of the old one."""
    if isinstance(old, dict):
        if not isinstance(new, dict) or not all(map(_is_variable, new.items())):
            raise ValueError('Write it as { NAME = "text" }')
        return {**old, **{name: str(value) for name, value in new.items()}}
    if isinstance(old, tuple):
        if not isinstance(new, list) or not all(isinstance(text, str) for text in new):
            raise ValueError('Write it as ["text", "text"]')
        return tuple(new)
    if type(new) is not type(old):
        raise ValueError("Use true or false" if isinstance(old, bool) else "Put it in quotes")
    return new


def _is_variable(pair: tuple[str, object]) -> bool:
    # Booleans are refused: whether true means 1, TRUE or ON depends on the package.
    return pair[0].isidentifier() and type(pair[1]) in (str, int) and "\0" not in str(pair[1])


def requirements_of(settings: PackageSettings, version: str) -> list[str]:
    """Return a package's undeclared requirements, with `{version}` filled in."""
    return [text.replace("{version}", version.partition("+")[0]) for text in settings.requires]
