"""torch-ext-build gives a release's exit statuses and JSON keys, and obeys its settings."""

import json
import re

import pytest
from released.json_keys import lost_keys

from backend.standins import compile_library, write_driver, write_script, write_toolkit

# A value for each setting. Together they give a plan that needs every one of them.
VALUES = {
    "python": "venv/bin/python",
    "cuda": "on",
    "cuda-home": "toolkit",
    "archs": "7.5 8.6 9.0a+PTX",
    "min-arch": "8.0",
    "allow-cuda-mismatch": "true",
    "jobs": "37",
}


def plan(code, *arguments, **how):
    return json.loads(code.backend("plan", "--json", *arguments, **how).stdout)


def decisions(report):
    cuda = {key: report["cuda"][key] for key in ("enabled", "archs", "home")}
    return {"python": report["python"], "jobs": report["jobs"], **cuda}


@pytest.mark.parametrize("cuda", [None, "13.0"])
def test_plan_has_its_keys(old, today, venv, torches, tmp_path, cuda):
    torches.install(venv.site, cuda=cuda)
    env = {"CUDA_HOME": write_toolkit(tmp_path / "toolkit"), "CUDA_VISIBLE_DEVICES": ""}
    before, after = (plan(code, venv.setting, env=env) for code in (old, today))
    assert before["cuda"]["enabled"] == bool(cuda)
    assert lost_keys(before, after) == []


def test_check_has_its_keys_and_its_status_for_a_binary_that_does_not_fit(
    old, today, venv, tmp_path
):
    code = "namespace at { void newer(); } void use() { at::newer(); }"
    binary = compile_library(tmp_path / "_C.so", code, venv.site / "torch/lib/libc10.so")
    before, after = (
        json.loads(code.backend("check", "--json", venv.setting, binary, status=1).stdout)
        for code in (old, today)
    )
    assert before["binaries"][0]["findings"][0]["details"]
    assert lost_keys(before, after) == []


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("--help", 0),
        ("check .", 0),
        ("", 2),
        ("plan --no-such-flag", 2),
        ("plan -Ctorch.no-such-setting=1", 2),
        ("plan -Ctorch.cuda=on", 2),
        ("check", 2),
        ("check gone.whl", 2),
        ("wheel", 2),
        ("wheel gone", 2),
        ("plan -Ctorch.python=./interrupt", 130),
    ],
)
def test_the_exit_status_is_the_same(old, today, venv, tmp_path, arguments, status):
    write_script(tmp_path / "interrupt", "kill -INT $PPID; exec sleep 5")
    env = {"TORCH_EXT_BUILD_PYTHON": venv.python}
    for code in (old, today):
        code.backend(*arguments.split(), env=env, cwd=tmp_path, status=status)


def settings_of(code):
    """Returns the settings that a version lists when it is given an unknown one."""
    error = code.backend("plan", "-Ctorch.no-such-setting=1", status=2).stderr
    return re.search(r"The settings are: ([-a-z, ]+)", error)[1].split(", ")


@pytest.mark.parametrize("source", ["flags", "variables", "pyproject"])
def test_every_setting_is_obeyed_from_each_source(old, today, venv, tmp_path, source):
    values = {key: VALUES[key] for key in settings_of(old)}
    toolkit = write_toolkit(tmp_path / "toolkit")
    flags, env = [], {}
    if source == "flags":
        flags = [f"--config-settings=torch.{key}={value}" for key, value in values.items()]
    elif source == "variables":
        env = {f"TORCH_EXT_BUILD_{k.upper().replace('-', '_')}": v for k, v in values.items()}
    else:
        lines = ["[tool.torch-ext-build]", *(f'{k} = "{v}"' for k, v in values.items())]
        (tmp_path / "pyproject.toml").write_text("\n".join(lines))
    expected = {"python": str(venv.python), "jobs": 37, "enabled": True, "home": str(toolkit)}
    expected["archs"] = ["8.6", "9.0a+PTX"]
    for code in (old, today):
        assert decisions(plan(code, *flags, env=env, cwd=tmp_path)) == expected


@pytest.mark.parametrize(
    "variables",
    [
        {"CUDA_HOME": "toolkit", "MAX_JOBS": "37", "TORCH_CUDA_ARCH_LIST": "8.6;Hopper"},
        {"CUDA_PATH": "toolkit", "CMAKE_BUILD_PARALLEL_LEVEL": "37"},
    ],
    ids=" ".join,
)
def test_other_tools_variables_give_the_same_plan(old, today, venv, torches, tmp_path, variables):
    torches.install(venv.site, cuda="13.0")
    toolkit = write_toolkit(tmp_path / "toolkit")
    how = {"env": {**variables, "CUDA_VISIBLE_DEVICES": ""}, "cwd": tmp_path}
    before, after = (decisions(plan(code, venv.setting, **how)) for code in (old, today))
    assert (before["jobs"], before["home"]) == (37, str(toolkit))
    assert after == before


@pytest.mark.slow
def test_each_spelling_of_an_architecture_means_the_same(
    release, old, today, venv, torches, tmp_path
):
    table = release.manual().partition("| Spelling | Means |\n")[2].partition("\n\n")[0]
    spellings = re.findall(r"`(.+?)`", "".join(row.split("|")[1] for row in table.splitlines()))
    assert "sm_80" in spellings
    torches.install(venv.site, cuda="13.0")
    env = {"CUDA_HOME": write_toolkit(tmp_path / "toolkit")}
    env["LD_LIBRARY_PATH"] = write_driver(tmp_path / "driver", 89)
    for spelling in spellings:
        flags = [venv.setting, f"-Ctorch.archs={spelling}"]
        before, after = (plan(code, *flags, env=env)["cuda"]["archs"] for code in (old, today))
        assert after == before != [], spelling
