"""A project that is built for several stand-in torches, and `torch-ext-build merge` for it."""

from __future__ import annotations

import shutil
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from backend.projects import Tiny, module
from backend.standins import StandInTorches
from backend.support import cli, only

# The ABI differs too, so that the wrong build could not even be loaded.
TORCHES = {"2.4.0": 0, "2.8.0": 1, "2.9.0": 1}


def telling(name: str = "_C", declarations: str = "", value: str = "STAND_IN_VERSION") -> str:
    """Return a module whose `torch` is the version that it was compiled for."""
    return module(name, declarations, f'PyModule_AddStringConstant(module, "torch", {value});')


@dataclass
class Merging:
    tiny: Tiny
    torches: StandInTorches

    def use(self, version: str, **more: Any) -> None:
        self.torches.install(self.tiny.target.site, version, abi=TORCHES.get(version, 1), **more)

    def build(self, version: str, *options: str) -> Path:
        self.use(version)
        self.tiny.build(*options)
        folder = self.tiny.root.with_name(f"for-{version}")
        shutil.rmtree(folder, ignore_errors=True)
        return only(self.tiny.out.rename(folder), "*.whl")

    def merge(self, *wheels: Path, name: str = "merged") -> Path:
        return Path(cli("merge", *wheels, "-o", self.tiny.root.with_name(name)).stdout.strip())

    def refusal(self, *wheels: Path) -> str:
        output = self.tiny.root.with_name("refused")
        text = cli("merge", *wheels, "-o", output, status=2).stderr
        assert "Traceback" not in text and not list(output.glob("*"))
        return text

    def install(self, *options: str) -> Path:
        """Build for two torches, merge, and install with pip."""
        wheel = self.merge(self.build("2.4.0", *options), self.build("2.8.0", *options))
        self.tiny.target.pip("install", "--no-deps", wheel, env=self.tiny.env)
        return wheel

    def assert_serves_both(self, code: str) -> None:
        for version in ("2.4.0", "2.8.0"):
            self.use(version)
            assert self.tiny.target.execute(code).stdout.strip() == version
            assert "FAIL" not in cli("check", "--installed", self.tiny.target.setting).stdout


def edited(wheel: Path, folder: Path, changes: Mapping[str, Any]) -> Path:
    """Copy a wheel. A change is a new file's text, or a pair of old and new text, by name's end."""
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(wheel) as old, zipfile.ZipFile(folder / wheel.name, "w") as new:
        files = {name: old.read(name) for name in old.namelist()}
        for end, change in changes.items():
            if isinstance(change, str):
                files[end] = change.encode()
                continue
            (name,) = (name for name in files if name.endswith(end))
            assert change[0].encode() in files[name]
            files[name] = files[name].replace(*map(str.encode, change))
        for name, data in files.items():
            new.writestr(name, data)
    return folder / wheel.name
