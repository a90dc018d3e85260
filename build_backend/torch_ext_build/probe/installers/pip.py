"""pip. It installs into the interpreter that runs it."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from packaging.version import Version

from ..pins import Pins, parse_version
from .arguments import Grammar
from .base import DRY_RUN_SECONDS, DryRunError, Installer, is_true
from .pip_config import pip_defaults
from .requirements import Requirements, torch_pins

_OPTIONS = """
    --requirement,-r= --constraint,-c= --editable,-e= --group= --no-deps,--no-dependencies
    --upgrade,-U --upgrade-strategy= --force-reinstall --ignore-installed,-I --dry-run --isolated
    --target,-t= --prefix= --root= --quiet,-q --verbose,-v --require-hashes --pre --report=
    --index-url,--pypi-url,-i= --extra-index-url= --find-links,-f= --config-settings,-C=
    --abi= --all-releases= --build-constraint= --build-option= --cache-dir= --cert= --client-cert=
    --dest,-d= --exists-action= --global-option= --implementation= --keyring-provider=
    --log,--log-file,--local-log= --no-binary= --only-binary= --only-final= --platform=
    --progress-bar= --proxy= --python= --python-version= --refresh-package=
    --requirements-from-script= --resume-retries= --retries= --root-user-action= --src=
    --timeout,--default-timeout= --trusted-host= --uploaded-prior-to= --use-deprecated=
    --use-feature= --wheel-dir,-w=
"""
_NOT_FOR_A_DRY_RUN = """
    --requirement --constraint --editable --group --requirements-from-script --only-deps --python
    --quiet --verbose --log --report --require-hashes --no-binary --only-binary
"""


class Pip(Installer):
    name = "pip"
    grammar = Grammar(_OPTIONS, abbreviations=True)

    @property
    def installs(self) -> bool:
        return self.command == "install" and not self._flag("--dry-run")

    @property
    def with_dependencies(self) -> bool:
        return not (self._flag("--no-deps") or self._flag("--no-dependencies"))

    @cached_property
    def requirements(self) -> Requirements:
        found = Requirements(self.frontend)
        for text in (*self.arguments.words[1:], *self._values("--editable")):
            found.add(text)
        for name in self._values("--requirement"):
            found.read(name)
        for name in self._values("--constraint"):
            found.read(name, constraint=True)
        for group in self._values("--group"):
            found.read_group(group)
        return found

    @cached_property
    def pins(self) -> Pins:
        found = self.requirements
        locked = found.locked if self.installs else ()
        return Pins(torch_pins(found.named), torch_pins(found.constraints), locked=locked)

    @property
    def reinstall_option(self) -> str | None:
        if any(map(self._values, ("--target", "--prefix", "--root"))):
            return None  # the new torch goes elsewhere
        for option in ("--force-reinstall", "--ignore-installed"):
            if self._flag(option):
                return option
        eager = self._values("--upgrade-strategy")[-1:] == ["eager"]
        return "--upgrade" if self._flag("--upgrade") and (eager or self.pins.named) else None

    def dry_run(self, requirements: Sequence[str], with_dependencies: bool) -> Version | None:
        options = self.arguments.without(_NOT_FOR_A_DRY_RUN.split())
        options += ["--dry-run", "--quiet", "--report=-", "--only-binary=:all:", "--no-input"]
        options += ["--disable-pip-version-check", *([] if with_dependencies else ["--no-deps"])]
        with self.requirements.replaced_by(requirements) as files:
            output = self.frontend.run("install", *options, *files, seconds=DRY_RUN_SECONDS)
        try:
            report = json.loads(output[0] if output else "")
            chosen = {x["metadata"]["name"]: x["metadata"]["version"] for x in report["install"]}
        except (ValueError, KeyError):
            raise DryRunError from None
        return parse_version(chosen.get("torch"))

    @cached_property
    def _defaults(self) -> dict[str, str]:
        prefix = (self.frontend.interpreter or Path(sys.executable)).parent.parent
        return pip_defaults(self.frontend, self.command, prefix, self.arguments.has("--isolated"))

    def _flag(self, option: str) -> bool:
        return self.arguments.has(option) or is_true(self._defaults.get(option))

    def _values(self, option: str) -> list[str]:
        return [*self._defaults.get(option, "").split(), *self.arguments.values(option)]
