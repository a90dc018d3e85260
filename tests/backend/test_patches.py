"""The package setting `patches`."""

import re
import shutil

import pytest

from backend.stacks import commit, git, rows, write
from backend.support import edit, only


def make_patch(stack, value, name="a.patch", encode=str.encode):
    """Write a patch that sets the module's value, and name it in the settings."""
    shutil.rmtree(stack.root / "for-patch", ignore_errors=True)
    commit(folder := stack.project("ops", folder="for-patch"))
    edit(folder / "m.cpp", '"value", VALUE', f'"value", {value}')
    (stack.root / name).write_bytes(encode(git(folder, "diff") + "\n\n"))
    write(
        stack.root, {"pyproject.toml": f"[tool.torch-ext-build.packages.ops]\npatches = [{name!r}]"}
    )


@pytest.mark.slow
def test_a_patch_counts_in_the_cache_and_the_receipt_and_repair_applies_it_again(stack, torches):
    stack.sdist("ops")
    stack.install("ops==1.0")
    for value, result in ((5, "built"), (5, "kept"), (6, "built"), (5, "reused")):
        make_patch(stack, value)
        assert (rows(stack.install("ops==1.0")), stack.value("ops")) == ({"ops": result}, value)
    (stack.root / "a.patch").unlink(), (stack.root / "pyproject.toml").unlink()
    torches.install(stack.target.site, "2.9.0", abi=1)
    stack.command("repair", "--yes")
    assert stack.value("ops") == 5
    assert "this build has not" in stack.install("ops==1.0").stderr and stack.value("ops") == 0


@pytest.mark.slow
def test_a_published_wheel_never_stands_in_for_a_patched_build(stack):
    stack.command("wheel", stack.sdist("ops"), "-o", stack.index)
    make_patch(stack, 5)
    assert "which a wheel cannot get" in stack.install(only(stack.index, "*.whl"), status=2).text
    stack.install(stack.pure_wheel("user", "ops"))
    assert stack.value("ops") == 5


@pytest.mark.parametrize("encode", [str.encode, lambda t: t.replace("\n", "\r\n").encode("utf-16")])
def test_a_folder_is_patched_in_a_copy_even_below_the_top_of_a_repository(stack, encode):
    make_patch(stack, 5, encode=encode)
    before = ((folder := stack.project("ops")) / "m.cpp").read_text()
    commit(folder.parent)
    stack.install(folder, env={"TMPDIR": folder.parent})
    assert stack.value("ops") == 5 and (folder / "m.cpp").read_text() == before


def test_wheel_applies_patches_and_what_cannot_says_so(stack):
    make_patch(stack, 5)
    folder = stack.project("ops")
    assert "cannot be editable" in stack.install("-e", folder, status=2).text
    stack.target.pip("install", stack.root / stack.command("wheel", folder).stdout.strip())
    assert stack.value("ops") == 5


def test_a_patch_that_does_not_apply_names_its_file_and_hunk(stack):
    make_patch(stack, 5)
    edit((folder := stack.project("ops")) / "m.cpp", '"value", VALUE', '"value", 9')
    message = stack.install(folder, status=2).stdout
    assert "the patch a.patch does not apply to ops: hunk 1 of m.cpp, at line" in message
    edit(folder / "m.cpp", '"value", 9', '"value", 5')
    assert "the source has it already" in stack.install(folder, status=2).stdout
    assert stack.builds() == []


def test_a_patched_folder_reaches_its_neighbours_and_a_patch_needs_no_prefixes(stack):
    make_patch(stack, 5, encode=lambda text: re.sub(" [ab]/", " ", text).encode())
    stack.install(stack.project("ops", setup="assert open('../../a.patch').read()"))
    assert stack.value("ops") == 5


def test_a_line_that_a_hunk_does_not_count_is_not_skipped(stack):
    make_patch(
        stack, 5, encode=lambda text: f"{text.rstrip()}\n@@ ... @@\n+#error added\n".encode()
    )
    assert "beyond what any @@ line counts" in stack.install(stack.project("ops"), status=2).text
    make_patch(stack, 5, encode=lambda text: f"- a\n---\n{text.rstrip()}\n-- \n2.39.5\n".encode())
    stack.install(stack.project("ops"))
