"""`install` under the oldest pip that it accepts and the installed one, whose insides differ."""

import sys
import sysconfig

import pytest

from backend.stacks import rows, write
from backend.support import Venv
from support.megatron_versions import installed

IN_TREE_BACKEND = {
    "pyproject.toml": """
        [build-system]
        requires = ["setuptools"]
        build-backend = "own"
        backend-path = ["tools"]
        """,
    "tools/own.py": "from setuptools.build_meta import *",
}


@pytest.fixture(params=["oldest", "installed"])
def python(request, tmp_path):
    """A Python that runs the command with that pip."""
    if request.param == "installed":
        return sys.executable
    venv = Venv.create(tmp_path / "command").see(installed("pip==23.1"))
    assert venv.see(sysconfig.get_path("platlib")).pip("--version").stdout.startswith("pip 23.1 ")
    return venv.python


@pytest.mark.slow
def test_a_dependency_with_an_in_tree_backend_is_built(stack, python):
    write(stack.root / "src/base-1.0", IN_TREE_BACKEND)
    stack.sdist("base")
    top = stack.project("top", "base")
    assert rows(stack.install(top, python=python)) == {"base": "built", "top": "built"}
    assert stack.value("base") == 0
    assert rows(stack.install(top, python=python)) == {"top": "built"}


def test_pips_own_diagnosis_is_given_in_words(stack, python):
    write(stack.root / "src/base-1.0", {"pyproject.toml": "[build-system]\nrequires = 1"})
    stack.sdist("base")
    table = stack.install(stack.project("top", "base"), python=python, status=2).stdout
    assert "base-1.0.tar.gz: This package has an invalid `build-system.requires`" in table
    assert "It is not a list of strings" in table


def test_a_failure_names_its_package_and_its_cause(stack, python):
    needy = stack.pure_wheel("needy", "torch>=9")
    assert "needy 1.0 depends on torch>=9" in stack.install(needy, python=python, status=2).text
    table = stack.install(stack.pure_wheel("user", "absent"), python=python, status=2).stdout
    assert "no index has absent, which user needs" in table


@pytest.mark.slow
def test_files_routes_and_overrides_work(stack, python):
    private = stack.root / "private"
    private.mkdir()
    stack.pure_wheel("ops", "absent").rename(private / "ops-1.0-py3-none-any.whl")
    stack.pure_wheel("ops", version="9")
    index = "[[tool.uv.index]]\nname = 'a'\nurl = 'private'\nformat = 'flat'\nexplicit = true"
    write(
        stack.root,
        {"r.txt": "ops", "pyproject.toml": f"[tool.uv.sources]\nops.index = 'a'\n{index}"},
    )
    stack.install("-r", "r.txt", "--override", "absent; os_name == 'never'", python=python)
    assert stack.versions()["ops"] == "1.0"
