"""Small packages in folders, repositories and an index, and the commands that install them."""

from __future__ import annotations

import base64
import contextlib
import functools
import http.server
import json
import re
import tarfile
import textwrap
import threading
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from backend.projects import module
from backend.support import Result, Venv, cli, only, run

_SETUP = """
import os, subprocess, sys
import torch
from setuptools import Extension, setup

TORCH = torch.__path__[0]
ext = Extension("@MODULE@._C", ["m.cpp"], libraries=["c10"], library_dirs=[TORCH + "/lib"],
    include_dirs=[TORCH + "/include"], define_macros=[("VALUE", os.environ.get("TINY_VALUE", "0"))])
options = dict(name="@NAME@", version="@VERSION@", packages=["@MODULE@"], ext_modules=[ext],
    install_requires=@REQUIRES@)
@BODY@
if "bdist_wheel" in sys.argv:
    with open("@BUILDS@", "a") as builds:
        builds.write("@NAME@\\n")
setup(**options)
"""
GIT = {
    **{f"GIT_{who}_NAME": "test" for who in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{who}_EMAIL": "test@example.org" for who in ("AUTHOR", "COMMITTER")},
    "GIT_CONFIG_COUNT": "1",
    "GIT_CONFIG_KEY_0": "protocol.file.allow",  # for submodules that are folders
    "GIT_CONFIG_VALUE_0": "always",
}


def git(folder: Path, *arguments: str | Path) -> str:
    return run("git", *arguments, cwd=folder, env=GIT).stdout.strip()


def commit(folder: Path) -> str:
    git(folder, "init", "--quiet", "--initial-branch=main")
    git(folder, "add", "--all")
    git(folder, "commit", "--quiet", "--message=change")
    return git(folder, "rev-parse", "HEAD")


def write(folder: Path, files: Mapping[str, str]) -> Path:
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text), encoding="utf-8")
    return folder


@dataclass
class Stack:
    """A folder in which commands run, with its own index and cache, and a target."""

    root: Path
    target: Venv
    env: dict[str, str | Path]

    def __post_init__(self) -> None:
        self.index.mkdir(parents=True)
        self.env = {**self.env, **GIT, "CFLAGS": "-O0", "CXXFLAGS": "-O0"}
        self.env["PIP_FIND_LINKS"] = f"{self.env['PIP_FIND_LINKS']} {self.index}"
        self.env["TORCH_EXT_BUILD_CACHE_DIR"] = self.cache

    @property
    def index(self) -> Path:
        return self.root / "index"

    @property
    def cache(self) -> Path:
        return self.root / "cache"

    def project(
        self, name: str, *requires: str, version: str = "1.0", setup: str = "", folder: str = ""
    ) -> Path:
        """Write a project whose module has TINY_VALUE, as it was at the build, as `value`."""
        package = name.replace("-", "_")
        script = _SETUP.replace("@BODY@", textwrap.dedent(setup))
        values = {"NAME": name, "MODULE": package, "VERSION": version, "REQUIRES": [*requires]}
        for key, value in {**values, "BUILDS": self.root / "builds"}.items():
            script = script.replace(f"@{key}@", str(value))
        code = module(statements='PyModule_AddIntConstant(module, "value", VALUE);')
        files = {"setup.py": script, "m.cpp": code, f"{package}/__init__.py": ""}
        return write(self.root / (folder or f"src/{name}"), files)

    def sdist(self, name: str, *requires: str, version: str = "1.0", setup: str = "") -> Path:
        """Put an sdist on the index. As is usual, its PKG-INFO promises no requirements."""
        stem = f"{name.replace('-', '_')}-{version}"
        folder = self.project(name, *requires, version=version, setup=setup, folder=f"src/{stem}")
        write(folder, {"PKG-INFO": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"})
        with tarfile.open(path := self.index / f"{stem}.tar.gz", "w:gz") as archive:
            archive.add(folder, stem)
        return path

    def pure_wheel(self, name: str, *requires: str, version: str = "1.0", files: Any = ()) -> Path:
        stem = f"{name.replace('-', '_')}-{version}"
        needs = "".join(f"Requires-Dist: {text}\n" for text in requires)
        extras = sorted(set(re.findall(r"extra == '(\w+)'", needs)))
        needs += "".join(f"Provides-Extra: {extra}\n" for extra in extras)
        with zipfile.ZipFile(path := self.index / f"{stem}-py3-none-any.whl", "w") as wheel:
            for file in files or [f"{name.replace('-', '_')}.py"]:
                wheel.writestr(file, f"version = {version!r}")
            metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}"
            wheel.writestr(f"{stem}.dist-info/METADATA", metadata)
            wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{stem}.dist-info/RECORD", "")
        return path

    def command(self, name: str, *arguments: str | Path, env: Any = None, **how: Any) -> Result:
        """Run a command with the target's build tools, which is quicker, unless `isolated`."""
        isolation = [] if how.pop("isolated", False) else ["--no-isolation"]
        words = [name, *arguments, self.target.setting, *isolation]
        result = cli(*words, env={**self.env, **(env or {})}, **{"cwd": self.root, **how})
        assert "Traceback" not in result.text
        return result

    def install(self, *arguments: str | Path, **how: Any) -> Result:
        return self.command("install", *arguments, **how)

    def builds(self) -> list[str]:
        """Return the projects that have been built since the last call."""
        path = self.root / "builds"
        names = path.read_text().split() if path.exists() else []
        path.unlink(missing_ok=True)
        return names

    def value(self, name: str) -> int:
        return int(self.target.execute(f"import {name}._C as m; print(m.value)").stdout)

    def versions(self) -> dict[str, str]:
        stems = (path.stem.split("-") for path in self.target.site.glob("*.dist-info"))
        return {name: v for name, v in stems if name not in ("pip", "setuptools", "packaging")}

    def origin(self, name: str) -> Any:
        path = only(self.target.site, f"{name}-*.dist-info") / "direct_url.json"
        return json.loads(path.read_bytes()) if path.exists() else None


def rows(result: Result) -> dict[str, str]:
    """Return the table's third column, by package."""
    lines = [line.split() for line in result.stdout.partition("\n\n")[0].splitlines()]
    lines = lines[[line[0] for line in lines].index("package") + 1 :]
    return {
        line[0]: line[1] if line[1].isalpha() else line[2] for line in lines if line[0] != "and"
    }


@contextlib.contextmanager
def serving(folder: Path, login: str) -> Iterator[str]:
    """Serve a folder on loopback to those who give `login`, and yield the host and port."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self) -> None:
            if (
                self.headers["Authorization"]
                == f"Basic {base64.b64encode(login.encode()).decode()}"
            ):
                return super().do_GET()
            self.send_response(401)
            self.send_header("WWW-Authenticate", 'Basic realm="test"')
            return self.end_headers()

        def log_message(self, *_: Any) -> None:
            pass

    handler = functools.partial(Handler, directory=str(folder))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
