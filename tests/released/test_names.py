"""Each public name of a release is still there, and takes every call that it took."""

import ast
import importlib.metadata
import json
import os
import re
import sys
from pathlib import Path

import pytest

from shm_tensor._connect.options import resolve_settings
from support.commands import ROOT

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

DESCRIBE = Path(__file__).with_name("describe.py")
# Importing a package does not bring these into its `__all__`.
SUBMODULES = ["torch_ext_build.setuptools", "shm_tensor._torch_guard"]
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


def connects_defaults():
    """Returns the values that `connect` uses for None, where no variable is set."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("SHM_TENSOR_")]:
            patch.delenv(name)
        return resolve_settings({})


def same_default(function, old, new):
    if function == "shm_tensor.connect" and new["default"] == "None" != old["default"]:
        return connects_defaults().get(old["name"]) == ast.literal_eval(old["default"])
    return old["default"] in ("required", new["default"])


def broken_calls(function, old, new):
    """Yields a sentence for each way in which a call with the old parameters would now differ."""
    by_name = {each["name"]: each for each in new}
    for place, was in enumerate(old):
        name, now = was["name"], by_name.pop(was["name"], None)
        if was["kind"] in VARIADIC:
            if was["kind"] not in [each["kind"] for each in new]:
                yield f"no longer takes any {name}"
        elif now is None:
            yield f"has lost {name}"
        elif now["kind"] not in (was["kind"], "POSITIONAL_OR_KEYWORD"):
            yield f"takes {name} as {now['kind']}, and took it as {was['kind']}"
        elif was["kind"] in POSITIONAL and new.index(now) != place:
            yield f"has moved {name}"
        elif not same_default(function, was, now):
            yield f"has changed the default of {name} from {was['default']}"
    for added in by_name.values():
        if added["default"] == "required" and added["kind"] not in VARIADIC:
            yield f"now requires {added['name']}"


def breaks(name, was, now):
    if now is None or now["kind"] != was["kind"]:
        return [f"is no longer a {was['kind']}"]
    if was["kind"] == "class":
        return [f"is no longer a {base}" for base in was["bases"] if base not in now["bases"]]
    return broken_calls(name, was.get("parameters", []), now.get("parameters", []))


def test_every_name_and_parameter_is_still_there(old, today):
    packages = [init.parent.name for init in old.path.glob("[!_]*/__init__.py")]
    before, after = (
        json.loads(code.python(DESCRIBE, "names", *packages, *SUBMODULES).stdout)
        for code in (old, today)
    )
    assert {"shm_tensor.Channel.recv", "torch_ext_build.build_wheel"} <= before.keys()
    found = [f"{n} {how}" for n, was in before.items() for how in breaks(n, was, after.get(n))]
    assert found == []


def test_every_script_and_extra_is_still_there(old):
    projects = {"shm-tensor": ROOT, "torch-ext-build": ROOT / "build_backend"}
    released = list(importlib.metadata.distributions(path=[str(old.path)]))
    assert {each.name for each in released} == projects.keys()
    for each in released:
        project = tomllib.loads((projects[each.name] / "pyproject.toml").read_text())["project"]
        assert {script.name for script in each.entry_points} <= project["scripts"].keys()
        # check-export needs nothing any more, and an installer only warns of an unknown extra.
        extras = set(each.metadata.get_all("Provides-Extra", [])) - {"export"}
        assert extras <= project.get("optional-dependencies", {}).keys()


def quoted_words(root):
    """Returns the upper-case strings in the sources of both products."""
    files = [
        path for top in ("python", "csrc", "build_backend") for path in (root / top).rglob("*")
    ]
    text = "".join(path.read_text() for path in files if path.suffix in (".py", ".h", ".cpp"))
    return set(re.findall(r'"([A-Z][A-Z0-9_]+)"', text))


def test_every_variable_in_the_manual_is_still_in_the_code(release, tmp_path):
    """This is all that can be checked of RDMA's variables without an adapter."""
    documented = set(re.findall(r"`([A-Z][A-Z0-9_]+)[`=]", release.manual()))
    variables = documented & quoted_words(release.extract(tmp_path))
    assert {"NCCL_IB_SL", "SLURM_PROCID", "MAX_JOBS"} <= variables
    assert variables - quoted_words(ROOT) == set()
