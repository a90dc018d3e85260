"""The receipt: the record of how `install` built a distribution, kept in its dist-info folder."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from ..._util.cache import keyed_digest
from ..._util.files import digest_of, file_digest, mark_used, restore_files

RECEIPT_NAME = "torch_ext_build.json"
RECEIPT_FORMAT = 2


@dataclass(frozen=True)
class Recipe:
    """What the user gave for a build, which `repair` repeats. It holds no secret, nor its hash."""

    settings: Mapping[str, str] = field(default_factory=dict)
    backend_settings: Mapping[str, str | list[str]] = field(default_factory=dict)
    variables: Mapping[str, str] = field(default_factory=dict)  # the declared ones
    # Of these three only the names are kept.
    withheld_settings: Sequence[str] = ()  # backend settings that may be secrets
    withheld_variables: Sequence[str] = ()  # those that the build files name
    other_variables: Sequence[str] = ()
    patches: Mapping[str, str] = field(default_factory=dict)  # their texts, by name and in order
    overrides: Sequence[str] = ()  # of its own requirements, and of torch's libraries
    kernels: str = ""  # if it has only some
    kernel_rule: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_custom(self) -> bool:
        """Whether it asks for more than GPUs, which is all that a published wheel can be asked."""
        names = {*self.settings, *self.variables, *self.withheld_variables}
        names -= {"archs", "TORCH_CUDA_ARCH_LIST"}
        edits = self.patches or self.kernels
        return bool(names or self.backend_settings or self.withheld_settings or edits)


@dataclass(frozen=True)
class Receipt:
    source: str  # a digest of its files, or "" for a folder
    build: str  # a digest of the wheel's files
    torch: Mapping[str, Any]  # its identity
    torch_build: str  # tells two builds of one commit apart
    archs: str  # as they were asked for, or of the GPUs that were visible
    settings: Mapping[str, str]  # in effect, whether from the user, the project or a default
    recipe: Recipe
    named: Sequence[str]  # the variables that its build files name, set or not
    against: Mapping[str, str]  # the builds of its dependencies that `install` has made
    modules: Sequence[str]  # that an editable install has in its folder

    def as_text(self) -> str:
        return json.dumps({"format": RECEIPT_FORMAT, **asdict(self)}, indent=1)

    @classmethod
    def parse(cls, text: str) -> Receipt | None:
        with contextlib.suppress(ValueError, KeyError, TypeError):
            found = json.loads(text)
            if found["format"] == 1:
                found = _from_format_1(found)
            if found["format"] == RECEIPT_FORMAT:
                found["recipe"] = Recipe(**found["recipe"])
                return cls(*(found[each.name] for each in fields(cls)))
        return None

    def is_of_source(self, digest: str, root: Path) -> bool:
        """Whether it was built from the unpacked sdist that has this digest."""
        is_migrated = self.build == self.source
        return self.source == (_digest_in_format_1(root) if is_migrated else digest)

    def remember(self, cache: Path, variables: Mapping[str, str]) -> None:
        """Note in the user's cache which values the withheld variables had, but not the values."""
        names = (self._mark(cache, n, variables[n]) for n in self.recipe.withheld_variables)
        with contextlib.suppress(OSError):
            restore_files(cache / "variables", dict.fromkeys(names, b""))

    def was_built_with(self, cache: Path, name: str, value: str) -> bool:
        """Whether a variable is known to have had this value."""
        if name in self.recipe.variables:
            return self.recipe.variables[name] == value
        mark_used(path := cache / "variables" / self._mark(cache, name, value))
        return name in self.recipe.withheld_variables and path.exists()

    def _mark(self, cache: Path, name: str, value: str) -> str:
        return keyed_digest(cache, self.build, name, value)


def _from_format_1(found: dict[str, Any]) -> dict[str, Any]:
    """Migrate a receipt that had the variables that were read, and knew a build by its source."""
    recipe, inputs = found["recipe"], found["inputs"]
    withheld = [name for name in inputs["values"] if name not in recipe["variables"]]
    return {
        **found,
        "format": 2,
        "build": found["source"],
        "recipe": {**recipe, "withheld_variables": withheld},
        "named": inputs["names"],
        "against": found["neighbours"],
    }


def _digest_in_format_1(sdist: Path) -> str:
    skipped = re.compile(r"(^|/)(\.git|__pycache__|CMakeFiles|\.eggs|[^/]*\.egg-info|\.\w+_cache)/")
    files = {str(path.relative_to(sdist)): path for path in sdist.rglob("*") if path.is_file()}
    marks = sorted(
        (name, f"{file_digest(path)} {bool(path.stat().st_mode & 0o100)}")
        for name, path in files.items()
        if not skipped.search(name)
    )
    return digest_of(digest_of(digest_of(marks), ""), ".")
