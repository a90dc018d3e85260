"""Stamps, receipts, merged wheels and unfinished installations."""

import json
import re
import shutil
import sysconfig
import zipfile
from pathlib import Path

import pytest
from packaging.tags import sys_tags

from backend.stacks import rows
from backend.standins import compile_library
from backend.support import cli, only, unpack

SAMPLES = Path(__file__).with_name("samples")


@pytest.fixture
def stack(stack, torches):
    torches.install(stack.target.site, "2.8.0")
    shutil.make_archive(stack.index / "ops-1.0", "gztar", SAMPLES, "ops-1.0")
    return stack


def test_stamp_1_is_read_by_check_and_repair(stack, torches):
    stack.install("ops==1.0")
    shutil.copy(SAMPLES / "stamp-1.json", stack.target.site / "ops/_torch_stamp.json")
    cli("check", "--installed", stack.target.setting)
    # This torch has the same symbols, so only the stamp can tell.
    torches.install(stack.target.site, "2.9.0")
    assert "2.8.0, not 2.9.0" in cli("check", "--installed", stack.target.setting, status=1).stdout
    stack.command("repair", "--yes")
    old = json.loads((SAMPLES / "stamp-1.json").read_bytes())
    new = stack.target.stamp("ops")
    assert new["format"] == 1 and all(
        old[key].keys() <= new[key].keys() for key in ("torch", "cuda")
    )


@pytest.mark.parametrize(("number", "again"), [(1, {}), (2, {"TINY_VALUE": "3"})])
def test_a_receipt_keeps_its_package_and_repairs_it_as_it_was(stack, torches, number, again):
    stack.install("ops==1.0")
    receipt = only(stack.target.site, "ops-*/torch_ext_build.json")
    shutil.copy(SAMPLES / f"receipt-{number}.json", receipt)
    assert rows(stack.install("ops==1.0")) == {"ops": "kept"}
    assert "TINY_VALUE" in stack.install("ops==1.0", "--dry-run", env={"TINY_VALUE": "4"}).stdout
    torches.install(stack.target.site, "2.9.0")
    stack.command("repair", "--yes", env=again)
    assert stack.value("ops") == 3 and not (stack.target.site / "ops/_torch_hook.py").exists()


def test_journal_1_is_finished(stack):
    (folder := stack.target.site / ".torch-ext-build-unfinished").mkdir()
    shutil.move(stack.pure_wheel("lib"), folder)
    shutil.copy(SAMPLES / "journal-1.json", folder / "journal.json")
    stack.command("repair", "--yes")
    assert stack.versions()["lib"] == "1.0" and not folder.exists()


def merged_wheel(stack):
    """Return the sample, whose builds for torch 2.8 and 2.9 have the values 8 and 9."""
    root = shutil.copytree(SAMPLES / "merged-wheel-1", stack.root / "tree")
    torch, tag = (
        stack.target.site / "torch",
        next(t for t in sys_tags() if "many" not in t.platform),
    )
    flags = [f"-I{torch}/include", f"-I{sysconfig.get_path('include')}", f"-L{torch}/lib", "-lc10"]
    code = (SAMPLES / "ops-1.0/m.cpp").read_text()
    for number in (1, 2):
        compile_library(root / f"ops/_C.abi3.0{number}", code, f"-DVALUE={7 + number}", *flags)
    info = root / "ops-1.0.dist-info"
    (info / "WHEEL").write_text(re.sub("Tag: .*", f"Tag: {tag}", (info / "WHEEL").read_text()))
    (info / "RECORD").touch()
    with zipfile.ZipFile(wheel := stack.root / f"ops-1.0-{tag}.whl", "w") as archive:
        for path in filter(Path.is_file, root.rglob("*")):
            archive.write(path, path.relative_to(root))
    return wheel


def test_merged_wheel_1_loads_is_checked_and_takes_another_build(stack, torches):
    old = merged_wheel(stack)
    torches.install(stack.target.site, "2.10.0")
    cli("check", old, stack.target.setting, status=1)
    project = stack.project("ops", setup="ext.py_limited_api = True")
    stack.command("wheel", project, "-o", "10", env={"TINY_VALUE": "10"})
    cli("merge", old, only(stack.root, "10/*.whl"), "-o", stack.root / "new")
    for wheel, minors in ((old, (8, 9)), (only(stack.root, "new/*.whl"), (8, 9, 10))):
        unpack(wheel, stack.target.site)
        for minor in minors:
            torches.install(stack.target.site, f"2.{minor}.0")
            assert stack.value("ops") == minor
            cli("check", "--installed", stack.target.setting)
