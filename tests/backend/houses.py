"""Runs `wheelhouse` on an index of stand-in torches, and reads and installs its folders."""

import json
import os
import shutil
import sys

from packaging.pylock import Pylock

from backend.support import BACKEND, TOOLS, Venv, cli, only, run
from backend.wheelhouse import link_packages, pack_wheel
from torch_ext_build.spec.pyproject import load_toml

SUFFIX = f"cp3{sys.version_info.minor}-linux_{os.uname().machine}"
UV = shutil.which("uv", path=TOOLS)


def with_torches(stack, torches):
    """Return a stack whose index has two torches. Each pins `pinned`, and needs `loose` below 3."""
    for version, abi in (("2.6.0", 0), ("2.8.0", 1)):
        root = torches.install(site := stack.root / f"torch-{version}", version, abi=abi)
        info = only(site, "*.dist-info")
        with (info / "METADATA").open("a") as file:
            file.write("Requires-Dist: pinned==1\nRequires-Dist: loose<3\n")
            file.write("Provides-Extra: more\nRequires-Dist: tree; extra == 'more'\n")
        pack_wheel([root, info], stack.index)
    link_packages(tools := Venv.create(stack.root / "tools"), "setuptools")
    stack.env["PYTHONPATH"] = f"{BACKEND}:{tools.site}"  # for builds with no isolation
    for name, version in (("pinned", "1"), ("pinned", "2"), ("loose", "2"), ("loose", "3")):
        stack.pure_wheel(name, version=version)
    return stack


def house(stack, *words, torches=("2.8.0",), env=None, output="house", **how):
    options = [f"--torch={version}" for version in torches] or [stack.target.setting]
    options += [] if how.pop("isolated", False) else ["--no-isolation"]
    variables = {**stack.env, **(env or {})}
    result = cli("wheelhouse", *words, *options, "-o", output, env=variables, cwd=stack.root, **how)
    assert "Traceback" not in result.text
    return result


def folder_of(stack, torch="2.8.0", output="house"):
    return stack.root / output / f"torch{torch}-{SUFFIX}"


def wheels_in(folder):
    return sorted("-".join(path.name.split("-")[:2]) for path in folder.glob("*.whl"))


def states(result):
    [target] = json.loads(result.stdout)["targets"]
    return {each["name"]: each["state"] for each in target["packages"]}


def records(folder):
    lock = load_toml((folder / "pylock.toml").read_text(), folder)
    return {p.name: p.tool["torch-ext-build"] for p in Pylock.from_dict(lock).packages}


def image(stack, torch, name="image"):
    link_packages(venv := Venv.create(stack.root / name), "pip")
    venv.pip("install", f"torch=={torch}", env=stack.env)
    return venv


def install(venv, folder, *more, tool="pip", listing="requirements.txt"):
    """Install as the manual says, with no index and no compiler."""
    env = {
        "PATH": "/nowhere",
        "PIP_CONFIG_FILE": os.devnull,
        "UV_NO_CONFIG": "1",
        "UV_NO_CACHE": "1",
    }
    words = ["install", "--no-index", "--find-links", folder, "-r", folder / listing, *more]
    if tool == "pip":
        return venv.pip(*words, env=env)
    return run(
        UV, "pip", *words, "--python", venv.python, env=env | {"UV_PYTHON_DOWNLOADS": "never"}
    )
