"""`uv pip install` and `uv pip sync`."""

from __future__ import annotations

import re
import sys
import tempfile
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from packaging.version import Version

from ...spec.pyproject import requirements_among
from ..pins import Pin, Pins, parse_version
from .base import DRY_RUN_SECONDS, DryRunError, is_true, nearest
from .files import read_toml
from .requirements import Requirements, torch_pins
from .uv import Uv
from .uv_options import PIP_GRAMMAR

_NOT_FOR_A_DRY_RUN = """
    --requirements --constraints --editable --group --extra --all-extras --no-deps --python
    --directory --quiet --verbose --color --output-format --require-hashes --no-build --no-binary
    --only-binary --strict --allow-empty-requirements
"""


class UvPip(Uv):
    grammar = PIP_GRAMMAR

    @property
    def syncs(self) -> bool:
        return self.arguments.words[1:2] == ["sync"]

    @property
    def installs(self) -> bool:
        changes = self.syncs or self.arguments.words[1:2] == ["install"]
        return changes and not self.arguments.has("--dry-run", "--check")

    @property
    def with_dependencies(self) -> bool:
        return not (self.syncs or self._flag("no-deps"))

    @cached_property
    def requirements(self) -> Requirements:
        found = Requirements(self.frontend)
        for word in self.arguments.words[2:]:
            (found.add if self.arguments.words[1] == "install" else found.read)(word)
        for name in self.arguments.values("--requirements"):
            found.read(name)
        for group in self.arguments.values("--group"):
            found.read_group(group)
        found.constraints += self._listed("constraint")
        return found

    @cached_property
    def pins(self) -> Pins:
        found = self.requirements
        constraints = torch_pins([*found.constraints, *self._packages("upgrade-package")])
        overrides: tuple[Pin, ...] | None = None
        if _names_torch(self._listed("exclude")):
            overrides = ()
        elif _names_torch(texts := self._listed("override")):
            overrides = torch_pins(texts)
        locked = found.locked if self.installs else ()
        return Pins(torch_pins(found.named), constraints, overrides, locked)

    @property
    def reinstall_option(self) -> str | None:
        if self.arguments.has("--target", "--prefix"):
            return None  # the new torch goes elsewhere
        for name in ("reinstall", "upgrade"):
            if self._flag(name) or _names_torch(self._packages(f"{name}-package")):
                return f"--{name}"
        return None

    def dry_run(self, requirements: Sequence[str], with_dependencies: bool) -> Version | None:
        options = self.arguments.without(_NOT_FOR_A_DRY_RUN.split())
        options += ["--dry-run", "--color=never", "--no-build", f"--python={sys.executable}"]
        options += [] if with_dependencies else ["--no-deps"]
        # The running uv holds the environment's lock, so the dry run is for an empty folder.
        with (
            self.requirements.replaced_by(requirements) as files,
            tempfile.TemporaryDirectory(prefix="torch-ext-build-") as empty,
        ):
            command = ["pip", "install", *options, *files, "--target", empty]
            output = self.frontend.run(*command, seconds=DRY_RUN_SECONDS)
        if output is None:
            raise DryRunError
        chosen = re.search(r"^ \+ torch==(\S+)", output[1], re.MULTILINE)
        return parse_version(chosen[1]) if chosen else None

    @cached_property
    def _config(self) -> dict[str, Any]:
        """The project's uv settings, with those under `pip` overriding the rest."""
        environ = self.frontend.environ
        config = {}
        if not (self.arguments.has("--no-config") or is_true(environ.get("UV_NO_CONFIG"))):
            config = read_toml(nearest(self.project_folder, "pyproject.toml"), "tool", "uv")
            config |= read_toml(nearest(self.project_folder, "uv.toml"))
        if named := self.arguments.value("--config-file") or environ.get("UV_CONFIG_FILE"):
            config = read_toml(self.frontend.cwd / named)
        return {**config, **config.get("pip", {})}

    def _flag(self, name: str) -> bool:
        configured = self._config.get(name) and not self.arguments.has(f"--no-{name}")
        return self.arguments.has(f"--{name}") or bool(configured)

    def _packages(self, name: str) -> list[str]:
        return [*self.arguments.values(f"--{name}"), *self._config.get(name, [])]

    def _listed(self, kind: str) -> list[str]:
        """Return the constraints, overrides or excludes, from files and from the settings."""
        found = Requirements(self.frontend)
        variable = self.frontend.environ.get(f"UV_{kind.upper()}", "")
        for name in self.arguments.values(f"--{kind}s") or variable.split():
            found.read(name)
        configured = self._config.get(f"{kind}-dependencies", [])
        return [*found.named, *found.constraints, *(x for x in configured if isinstance(x, str))]


def _names_torch(texts: Sequence[str]) -> bool:
    return any(requirement.name.lower() == "torch" for requirement in requirements_among(texts))
