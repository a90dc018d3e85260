"""Under real installers, a build is for the torch that the command ends with, or it stops."""

import re
import shlex
import sys

import pytest

from backend.installing import Application, Index
from backend.support import Venv, edit, only, run, unpack
from backend.wheelhouse import link_packages

PROJECT = """
[project]
name = "app"
version = "1"
requires-python = "=={python}.*"
dependencies = [{dependencies}]
"""
POETRY = """
[tool.poetry]
package-mode = false
[[tool.poetry.source]]
name = "main"
url = "{index}/main"
"""
POETRY_CPU = """
[[tool.poetry.source]]
name = "cpu"
url = "{index}/cpu"
priority = "explicit"
[tool.poetry.dependencies]
torch = { source = "cpu" }
"""
UV_EXTRAS = """
[project.optional-dependencies]
cpu = ["torch"]
cu126 = ["torch"]
[tool.uv]
conflicts = [[{ extra = "cpu" }, { extra = "cu126" }]]
sources.torch = [{ index = "cpu", extra = "cpu" }, { index = "cu126", extra = "cu126" }]
index = [
  { name = "cpu", url = "{index}/cpu", explicit = true },
  { name = "cu126", url = "{index}/cu126", explicit = true },
]
"""
PDM_CPU = """
[[tool.pdm.source]]
name = "cpu"
url = "{index}/cpu"
include_packages = ["torch"]
"""


@pytest.fixture(scope="module")
def index(tmp_path_factory, torches):
    with Index.serve(tmp_path_factory.mktemp("index"), torches) as served:
        yield served


@pytest.fixture
def with_torch(tmp_path, index):
    return lambda *arguments: Application(tmp_path, index, *arguments)


def declare(app, *dependencies, more=""):
    listed = ", ".join(map(repr, [f"probe @ {(app.root / 'ext').as_uri()}", *dependencies]))
    python = "{}.{}".format(*sys.version_info)
    app.write("pyproject.toml", PROJECT.format(python=python, dependencies=listed) + more)


def drop_torch_dependency(app):
    edit(app.root / "ext/pyproject.toml", '["torch"]', "[]")


def refusal(app, line, **env):
    """Return the message of a command that must stop, and leave torch as it was."""
    before = app.torch
    text = " ".join(app.run(line, status=None, **env).text.replace("|", " ").split())
    assert f"would replace torch {before} right after building for it" in text
    assert app.torch == before
    return text


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        "old-pip install --force ./ext",
        "pip install -qU torch ./ext",
        "uv pip install --no-deps torch==2.9.0 ./ext",
        "uv pip install -U ./ext",
        "uv pip install -P torch ./ext",
    ],
)
def test_a_command_that_would_replace_torch_stops(with_torch, line):
    assert "torch==2.9.0" in refusal(with_torch("2.7.0"), line)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("torch", "line"),
    [
        ("2.7.0", "pip install --force-reinstall vision ./ext"),
        ("2.7.0", "uv pip install --reinstall --no-deps ./ext"),
        ("2.7.0", "uv pip install -U vision ./ext"),
        ("2.7.0", "uv pip install --reinstall-package probe ./ext"),
        ("2.10.0.dev1", "uv pip install -U ./ext"),
        ("2.9.0+cpu", "uv pip install -U ./ext"),
        ("2.9.0+cpu", "uv pip install torch==2.9.0 ./ext"),
        ("2.9.0+cpu", "uv pip install --reinstall --default-index {index}/cpu ./ext"),
    ],
)
def test_a_command_that_keeps_torch_builds_for_it_and_fetches_none(with_torch, torch, line):
    app = with_torch(torch)
    app.run(line)
    app.assert_built_for(torch)
    assert (app.fetched, app.probe["notices"]) == ([], ())


def test_an_upgrade_to_a_labelled_build_stops(with_torch):
    line = "uv pip install -U --default-index {index}/cpu ./ext"
    assert "torch==2.9.0+cpu" in refusal(with_torch("2.9.0"), line)


def test_the_cure_for_another_build_of_the_same_version_works(with_torch):
    app = with_torch("2.9.0+cpu")
    line = "uv pip install --reinstall ./ext"
    app.run(re.search(r"First run: (.+?) \(or", refusal(app, line))[1])
    app.run(line)
    app.assert_built_for("2.9.0")


def test_a_dry_run_uses_the_index_in_a_requirement_file(with_torch):
    app = with_torch("2.9.0+cpu")
    app.write("all.txt", "--extra-index-url {index}/cpu\n./ext\n")
    app.run("old-pip install --force-reinstall -r all.txt")
    app.assert_built_for("2.9.0+cpu")


def test_a_dry_run_that_fails_is_a_notice(with_torch):
    app = with_torch("2.7.0")
    app.run("uv pip install -U --no-index ./ext", UV_DEFAULT_INDEX="")
    app.assert_built_for("2.7.0")
    assert "a dry run of uv did not tell" in app.probe["notices"][0]


def test_a_constraint_counts_only_if_something_needs_torch(with_torch):
    app = with_torch("2.9.0")
    drop_torch_dependency(app)
    app.write("pins.txt", "torch==2.7.0")
    assert "torch==2.7.0" in refusal(app, "uv pip install vision ./ext", UV_CONSTRAINT="pins.txt")
    app.run("uv pip install ./ext", UV_CONSTRAINT="pins.txt")
    app.assert_built_for("2.9.0")


def test_an_override_outranks_the_projects_requirement(with_torch):
    app = with_torch("2.7.0")
    edit(app.root / "ext/pyproject.toml", '"torch"', '"torch>=2.9"')
    app.write("pins.txt", "torch==2.7.0")
    app.run("uv pip install ./ext", UV_OVERRIDE="pins.txt")
    app.assert_built_for("2.7.0")


def test_pips_constraint_variable_chooses_the_torch_that_is_fetched(with_torch):
    app = with_torch(None)
    app.write("pins.txt", "torch==2.7.0")
    app.run("pip install ./ext", PIP_CONSTRAINT=app.root / "pins.txt")
    app.assert_built_for("2.7.0")


def test_a_torch_wheel_on_the_command_line_is_built_for(with_torch, index):
    app = with_torch(None)
    app.run(f"uv pip install {shlex.quote(str(index.wheel('2.9.0+cpu')))} ./ext")
    app.assert_built_for("2.9.0+cpu")


def test_a_torch_url_stops_the_build_and_its_credentials_are_not_shown(with_torch, index):
    url = f"{index.url.replace('//', '//me:secret@')}/main/torch/{index.wheel('2.9.0').name}"
    text = refusal(with_torch("2.7.0"), f"uv pip install 'torch @ {url}' ./ext")
    assert "needs torch==2.9.0" in text
    assert "secret" not in text


def test_uv_pip_sync_builds_for_the_listed_torch(with_torch):
    app = with_torch("2.9.0")
    app.write("all.txt", "torch==2.7.0\n./ext\n")
    app.run("uv pip sync all.txt")
    app.assert_built_for("2.7.0")


@pytest.mark.parametrize(
    "line", ["uv pip sync pylock.toml", "pip install --no-require-hashes -r pylock.toml"]
)
def test_a_pylock_file_gives_the_torch_though_no_index_has_it(with_torch, line):
    app = with_torch("2.7.0")
    app.write("all.in", "--extra-index-url {index}/cpu\n./ext\n")
    app.run("uv pip compile all.in -o pylock.toml --generate-hashes")
    app.run(line)
    app.assert_built_for("2.9.0+cpu")


@pytest.mark.parametrize(("torch", "extra"), [(None, "cpu"), ("2.9.0+cpu", "cu126")])
def test_uv_sync_builds_for_the_explicit_index_that_an_extra_selects(with_torch, torch, extra):
    app = with_torch(torch)
    declare(app, more=UV_EXTRAS)
    app.run(f"uv sync --extra {extra}")
    app.assert_built_for(f"2.9.0+{extra}")


def test_uv_sync_tells_a_locked_torch_from_a_labelled_build_of_it(with_torch):
    app = with_torch("2.9.0+cpu")
    declare(app)
    app.run("uv sync")
    app.assert_built_for("2.9.0")


def test_uv_sync_builds_for_a_torch_that_it_is_told_to_leave(with_torch):
    app = with_torch("2.7.0")
    declare(app)
    app.run("uv sync --inexact --no-install-package torch")
    app.assert_built_for("2.7.0")


def test_uv_sync_without_isolation_is_not_stopped_while_it_locks(with_torch):
    app = with_torch("2.7.0")
    declare(app, "torch")
    edit(app.root / "ext/pyproject.toml", 'dependencies = ["torch"]', 'dynamic = ["dependencies"]')
    app.run("uv lock")
    app.run("uv sync --no-cache --no-build-isolation-package probe")
    assert app.probe["torch"] == app.torch == "2.9.0+cu128"


def test_uv_add_builds_for_the_torch_that_it_has_just_locked(with_torch):
    app = with_torch("2.9.0")
    declare(app)
    app.run("uv add vision")
    app.assert_built_for("2.7.0")


def test_uv_lock_fetches_no_torch_for_metadata(with_torch):
    app = with_torch("2.7.0")
    declare(app)
    edit(app.root / "ext/pyproject.toml", 'version = "1.0"', 'dynamic = ["version"]')
    app.run("uv lock")
    assert app.fetched == []


def test_poetry_builds_for_an_environment_in_its_cache(with_torch, index):
    app = with_torch(None, "unused")
    declare(app, more=POETRY)
    drop_torch_dependency(app)
    app.run(f"poetry env use {sys.executable}")
    app.venv = Venv(only(app.env["XDG_CACHE_HOME"], "pypoetry/virtualenvs/app-*"))
    unpack(index.wheel("2.7.0"), app.venv.site)
    app.run("poetry install")
    app.assert_built_for("2.7.0")


def test_poetry_builds_for_a_locked_torch_from_an_explicit_source(with_torch):
    app = with_torch("2.7.0")
    declare(app, "torch", more=POETRY + POETRY_CPU)
    app.run("poetry lock")
    app.run("poetry install", POETRY_INSTALLER_MAX_WORKERS="1")  # by name, so torch comes last
    app.assert_built_for("2.9.0+cpu")
    assert app.fetched


def test_pdm_builds_for_the_locked_torch_while_it_installs_that(with_torch):
    app = with_torch("2.7.0")
    declare(app, "torch", more=PDM_CPU)
    app.run("pdm install --no-self")
    app.assert_built_for("2.9.0+cpu")


def test_pdm_keeps_a_labelled_build_of_the_locked_torch(with_torch):
    app = with_torch("2.9.0+cpu")
    declare(app)
    app.run("pdm install --no-self")
    app.assert_built_for("2.9.0+cpu")


@pytest.mark.parametrize(
    ("venv", "option"),
    [("build-env-cu128", ""), ("build-env-torch270", "--use-feature venv-isolation")],
)
def test_a_venv_named_like_a_build_environment_is_the_target(with_torch, venv, option):
    app = with_torch("2.7.0", venv)
    app.run(f"pip install {option} ./ext")
    app.assert_built_for("2.7.0")


def test_builds_environment_is_isolated_wherever_it_lies(with_torch):
    app = with_torch("2.7.0")
    link_packages(app.venv, "build", "pyproject_hooks", "packaging", "pip")
    command = [app.venv.python, "-m", "build", "--wheel", "--env-dir", "elsewhere", "ext"]
    run(*command, env=app.env, cwd=app.root)
    unpack(only(app.root, "ext/dist/*.whl"), app.venv.site)
    app.assert_built_for("2.7.0")
