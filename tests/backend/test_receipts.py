"""A receipt holds no secret, and `repair` never builds with a variable silently missing."""

import hashlib
import json

import pytest

from backend.stacks import rows, write
from backend.support import only


def receipt_of(stack):
    return json.loads(only(stack.target.site, "ops-*/torch_ext_build.json").read_bytes())


def test_no_undeclared_value_is_stored_nor_a_hash_of_it(stack):
    stack.sdist("ops", setup="os.getenv('SIGNING_B64'), os.getenv('DOCKER_ID')")
    env = {"SIGNING_B64": "hush1", "DOCKER_ID": "hush2", "OTHER": "hush3", "LDFLAGS": "-DKEY=hush4"}
    stack.install("ops==1.0", env=env)
    digests = [hashlib.sha256(value.encode()).hexdigest()[:12].encode() for value in env.values()]
    for path in (*stack.cache.rglob("*"), *stack.target.site.glob("ops*/*")):
        if path.is_file() and path.suffix != ".log":
            assert not [sign for sign in (b"hush", *digests) if sign in path.read_bytes()], path
    # A hash of any kind would differ with the value.
    first = receipt_of(stack)
    stack.install("ops==1.0", "--rebuild", env={name: f"{value}0" for name, value in env.items()})
    assert receipt_of(stack) == first


@pytest.mark.slow
def test_repair_stops_for_a_variable_whose_value_it_lacks(stack, torches):
    stack.install(stack.project("ops"), env={"TINY_VALUE": "3"})
    torches.install(stack.target.site, "2.9.0", abi=1)
    assert "built with TINY_VALUE" in stack.command("repair", "--yes", status=1).stdout
    stack.command("repair", "--yes", env={"TINY_VALUE": "3"})
    assert stack.value("ops") == 3
    torches.install(stack.target.site, "2.10.0", abi=1)
    stack.command("repair", "--yes", env={"TINY_VALUE": ""})
    assert stack.value("ops") == 0


@pytest.mark.slow
def test_repair_repeats_a_declared_variable_from_any_folder(stack, torches):
    table = "[tool.torch-ext-build.packages.ops]\nvariables = { TINY_VALUE = 4 }"
    write(stack.root, {"pyproject.toml": table})
    stack.install(stack.project("ops"))
    torches.install(stack.target.site, "2.9.0", abi=1)
    stack.command("repair", "--yes", cwd=stack.index)
    assert stack.value("ops") == 4


@pytest.mark.slow
def test_an_installed_sdist_stays_until_something_else_is_asked_of_it(stack):
    stack.sdist("ops")
    stack.install("ops==1.0", env={"TINY_VALUE": "1"})
    for env in ({}, {"TINY_VALUE": "1"}, {"UNRELATED": "1"}):
        result = stack.install("ops==1.0", env=env)
        assert rows(result) == {"ops": "kept"} and "resolving" not in result.stderr
    assert "another TINY_VALUE" in stack.install("ops==1.0", env={"TINY_VALUE": "2"}).stdout
    assert stack.value("ops") == 2


@pytest.mark.slow
def test_a_published_wheel_never_stands_in_for_what_only_a_build_gives(stack):
    stack.sdist("ops")
    stack.command("wheel", "src/ops-1.0", "-o", stack.index, env={"TINY_VALUE": "7"})
    assert rows(stack.install("ops==1.0", "--rebuild", "--dry-run")) == {"ops": "build"}
    table = "[tool.torch-ext-build.packages.ops]\nvariables = { TINY_VALUE = 4 }"
    write(stack.root, {"pyproject.toml": table})
    stack.install("ops==1.0")
    assert stack.value("ops") == 4
    only(stack.target.site, "ops/*.so").unlink()
    stack.command("repair", "--yes", cwd=stack.index)
    assert stack.value("ops") == 4
