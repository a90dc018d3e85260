"""A backend that chooses torch as ours does, and writes that choice down instead of compiling."""

import os
import sys
import zipfile
from pathlib import Path

sys.path += os.environ["PROBE_PATH"].split(os.pathsep)

from torch_ext_build.builder.request import Request
from torch_ext_build.hooks import handle_build_errors
from torch_ext_build.probe.isolation import is_isolated
from torch_ext_build.probe.torch import read_torch

INFO = "probe-1.0.dist-info"


def _metadata():
    needs = Request.from_hook(None).project.dependencies
    lines = ["Metadata-Version: 2.1", "Name: probe", "Version: 1.0"]
    return "\n".join([*lines, *(f"Requires-Dist: {text}" for text in needs), ""])


@handle_build_errors
def get_requires_for_build_wheel(config_settings=None):
    missing = Request.from_hook(config_settings).locator.missing_torch()
    with open(os.environ["PROBE_LOG"], "a") as log:
        log.writelines(f"{requirement}\n" for requirement in missing)
    return missing


def _checked_torch(config_settings):
    locator = Request.from_hook(config_settings).locator
    target, root = locator.locate_torch()
    torch = read_torch(root)
    return torch, locator.check_version(target, torch)


@handle_build_errors
def prepare_metadata_for_build_wheel(metadata_directory, config_settings=None):
    if "dynamic" in Request.from_hook(None).project.table("project"):  # as for a setup.py
        _checked_torch(config_settings)
    Path(metadata_directory, INFO).mkdir()
    Path(metadata_directory, INFO, "METADATA").write_text(_metadata())
    return INFO


@handle_build_errors
def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    torch, notices = _checked_torch(config_settings)
    files = {
        "probe.py": f"torch, isolated, notices = {torch.version, is_isolated(), notices}\n",
        f"{INFO}/METADATA": _metadata(),
        f"{INFO}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{INFO}/RECORD"] = "".join(f"{name},,\n" for name in [*files, f"{INFO}/RECORD"])
    with zipfile.ZipFile(Path(wheel_directory, "probe-1.0-py3-none-any.whl"), "w") as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)
    return Path(wheel.filename).name
