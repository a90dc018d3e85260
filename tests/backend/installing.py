"""Runs real installers against a loopback index of stand-in torches."""

from __future__ import annotations

import contextlib
import functools
import http.server
import os
import runpy
import shlex
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from backend.standins import StandInTorches
from backend.support import (
    BACKEND,
    PACKAGES,
    TOOLS,
    Result,
    Venv,
    copy_project,
    edit,
    only,
    run,
    unpack,
)
from backend.wheelhouse import pack_wheel, top_level_paths
from support.megatron_versions import cache_folder

# pdm does not start with hishel 2, though it allows it.
INSTALLERS = ("pip==26.3.1", "poetry==2.5.3", "pdm==2.29.4", "hishel<2")
# Each index's torches. `main` stands for the default index, and `unlisted` is never searched.
TORCHES = {
    "main": ("2.7.0", "2.9.0"),
    "cpu": ("2.9.0+cpu",),
    "cu126": ("2.9.0+cu126",),
    "unlisted": ("2.10.0.dev1",),
}


def installers() -> Path:
    """Return the bin folder of a cached venv with INSTALLERS, which is made on first use."""
    root = cache_folder() / f"installers-{sys.implementation.cache_tag}"
    done, wanted = root / "installed.txt", "\n".join(INSTALLERS)
    if not done.is_file() or done.read_text() != wanted:
        run(sys.executable, "-m", "venv", "--clear", root)
        run(root / "bin/pip", "install", "--quiet", *INSTALLERS, seconds=500)
        done.write_text(wanted)
    return root / "bin"


class _Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *arguments: object) -> None:
        pass


@dataclass(frozen=True)
class Index:
    folder: Path
    url: str

    @classmethod
    @contextlib.contextmanager
    def serve(cls, folder: Path, torches: StandInTorches) -> Iterator[Index]:
        for name, versions in TORCHES.items():
            (folder / name / "torch").mkdir(parents=True)
            for version in versions:
                torches.install(folder / "site", version)
                if name == "main":  # as there, only version.py has the label
                    edit(folder / "site/torch/version.py", version, f"{version}+cu128")
                pack_wheel(list((folder / "site").iterdir()), folder / name / "torch")
        info = folder / "main/vision/vision-1.0.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(
            "Metadata-Version: 2.1\nName: vision\nVersion: 1.0\nRequires-Dist: torch==2.7.0\n"
        )
        pack_wheel([info], info.parent)
        (folder / "imports").mkdir()
        for name in ("packaging", *(["tomli"] if sys.version_info < (3, 11) else [])):
            for path in top_level_paths(name):
                (folder / "imports" / path.name).symlink_to(path)
        handler = functools.partial(_Quiet, directory=str(folder))
        with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            yield cls(folder, f"http://127.0.0.1:{server.server_port}")
            server.shutdown()

    def wheel(self, version: str) -> Path:
        return only(self.folder, f"*/torch/torch-{version}-*.whl")


class Application:
    """A folder with a venv that is not activated, and the probe package in `ext`."""

    def __init__(self, root: Path, index: Index, torch: str | None, venv: str = ".venv") -> None:
        self.root, self.index = root / "app", index
        copy_project(PACKAGES / "torch_probe", self.root / "ext")
        self.venv = Venv.create(self.root / venv)
        if torch:
            unpack(index.wheel(torch), self.venv.site)
        self._log = root / "fetched"
        self.env = {
            **{name: "" for name in os.environ if name.startswith("PIP_")},
            **{f"XDG_{kind}_HOME": root / kind for kind in ("CACHE", "CONFIG", "DATA", "STATE")},
            "PROBE_PATH": f"{BACKEND}:{index.folder / 'imports'}",
            "PROBE_LOG": self._log,
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_INDEX_URL": f"{index.url}/main",
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "UV_DEFAULT_INDEX": f"{index.url}/main",
            "UV_CACHE_DIR": root / "uv",
            "UV_PYTHON_DOWNLOADS": "never",
            "POETRY_KEYRING_ENABLED": "false",
            "PDM_PYPI_URL": f"{index.url}/main",
            "PDM_CHECK_UPDATE": "false",
        }

    def write(self, name: str, text: str) -> None:
        (self.root / name).write_text(text.replace("{index}", self.index.url))

    def run(self, line: str, status: int | None = 0, **env: str | Path) -> Result:
        """Run a command line. `pip` is a recent one, and `old-pip` the tests' own."""
        name, *arguments = shlex.split(line.replace("{index}", self.index.url))
        folder = TOOLS if name in ("uv", "old-pip") else installers()
        command = [folder / name]
        if name.endswith("pip"):
            pip = only(folder.parent, "lib/python*/site-packages/pip/__pip-runner__.py")
            command = [self.venv.python, pip]
        variables = {**self.env, **env}
        return run(*command, *arguments, env=variables, cwd=self.root, status=status, seconds=120)

    @property
    def torch(self) -> str:
        return runpy.run_path(str(self.venv.site / "torch/version.py"))["__version__"]

    @property
    def probe(self) -> dict[str, object]:
        return runpy.run_path(str(self.venv.site / "probe.py"))

    @property
    def fetched(self) -> list[str]:
        """What the backend had the installer put into build environments. It must have run."""
        return self._log.read_text().splitlines()

    def assert_built_for(self, version: str) -> None:
        assert self.probe["torch"] == self.torch
        assert self.torch.removesuffix("+cu128") == version
        assert self.probe["isolated"]
