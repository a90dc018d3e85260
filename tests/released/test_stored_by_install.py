"""The receipts and merged wheels of the first release that had `install` and `merge` still work."""

import json

import pytest
from released.releases import Release

from backend.stacks import Stack, rows
from backend.support import cli, only, unpack

RELEASE = Release("with receipt 1", "1c66cfdfbe30f919d243b9f82391d65022cabc33")


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """The variables under which a command is the release's."""
    return {"PYTHONPATH": RELEASE.extract(tmp_path_factory.mktemp("old"), "build_backend")}


@pytest.fixture
def stack(venv, tmp_path):
    return Stack(tmp_path / "work", venv, {"PIP_FIND_LINKS": "", "PIP_NO_INDEX": "1"})


def receipt_format(stack):
    return json.loads(only(stack.target.site, "ops-*/torch_ext_build.json").read_bytes())["format"]


def test_what_it_installed_is_kept_and_is_repaired_with_its_variables(old, stack, torches):
    stack.sdist("base"), stack.sdist("ops", "base")
    stack.install("ops==1.0", "-Ctorch.guard=false", env={**old, "TINY_VALUE": "3"})
    assert receipt_format(stack) == 1
    for env in ({}, {"TINY_VALUE": "3"}):
        assert rows(stack.install("ops==1.0", env=env)) == {"ops": "kept"}
    changed = stack.install("ops==1.0", "--dry-run", env={"TINY_VALUE": "4"})
    assert "another TINY_VALUE" in changed.stdout
    torches.install(stack.target.site, "2.9.0")
    stack.command("repair", "--yes")
    assert (receipt_format(stack), stack.value("ops"), stack.value("base")) == (2, 3, 3)
    assert not (stack.target.site / "ops/_torch_hook.py").exists()


def test_its_merged_wheel_loads_is_checked_and_takes_another_build(old, stack, torches):
    project = stack.project("ops")
    for minor, code in ((8, old), (9, old), (10, {})):
        torches.install(stack.target.site, f"2.{minor}.0")
        stack.command("wheel", project, "-o", str(minor), env={**code, "TINY_VALUE": minor})
    wheels = [only(stack.root, f"{minor}/*.whl") for minor in (8, 9, 10)]
    cli("merge", *wheels[:2], "-o", stack.root / "old", env=old)
    cli("merge", merged := only(stack.root, "old/*.whl"), wheels[2], "-o", stack.root / "new")
    cli("check", merged, stack.target.setting, status=1)
    for wheel, minors in ((merged, (8, 9)), (only(stack.root, "new/*.whl"), (8, 9, 10))):
        unpack(wheel, stack.target.site)
        for minor in minors:
            torches.install(stack.target.site, f"2.{minor}.0")
            assert stack.value("ops") == minor
            cli("check", "--installed", stack.target.setting)
