"""The README's commands, as written, in a fresh clone. tests/stack has those for the stack."""

import pytest

from backend.support import only, run
from backend.usage import USE_CLIPPED, USE_RUNNING_MEAN
from matrix.environments import activated
from support.manual import manual_block


@pytest.fixture
def clone(checkout, tmp_path):
    run("git", "clone", "--quiet", checkout, tmp_path / "clone")
    return tmp_path / "clone"


@pytest.fixture
def shell(clone, users_venv):
    def run_in_clone(commands, **variables):
        return run("bash", "-ec", commands, cwd=clone, env=activated(users_venv) | variables)

    return run_in_clone


def test_the_demo_and_the_tests(row, users_venv, clone):
    row("`make demo`, and two files of `make test`", users_venv)
    commands = manual_block("README.md", "make demo")
    some_tests = {"ARGS": "-k 'test_layers.py or test_archs.py'"}
    result = run("bash", "-ec", commands, cwd=clone, env=some_tests)
    for text in ("No module named 'torch'", "tensor([2., 3., 5.])", "selftest passed"):
        assert text in result.stdout
    assert run("git", "status", "--porcelain", cwd=clone).stdout == ""


def test_a_plain_project_builds_as_it_is(row, users_venv, clone, shell):
    row("README: a wheel of an unmodified project", users_venv)
    users_venv.pip("install", clone / "build_backend")
    shell(manual_block("README.md", "wheel examples/plain_project"))
    users_venv.pip("install", only(clone, "dist/*.whl"))
    users_venv.execute(USE_RUNNING_MEAN)


def test_plain_pip_builds_a_project_that_names_the_backend(row, users_venv, clone, shell):
    row("README: plain pip, with the backend installed or at a git URL", users_venv)
    shell(manual_block("README.md", "--no-build-isolation ./examples"))
    users_venv.execute(USE_CLIPPED)
    project = clone / "examples/plain_project"
    table = manual_block("README.md", "[build-system]").replace("URL", f"file://localhost{clone}")
    (project / "pyproject.toml").write_text(table)
    users_venv.pip("install", project)
    users_venv.execute(USE_RUNNING_MEAN)


def test_shm_tensor_is_installed(row, users_venv, shell):
    row("README: `pip install .` and the selftest", users_venv)
    assert "selftest passed" in shell(manual_block("README.md", "shm-tensor selftest")).stdout
