"""Real front ends, with isolation, find the stand-in torch that the wheel will run with."""

import shutil

import pytest

from backend.support import TOOLS, Venv, edit, only, run, unpack
from backend.wheelhouse import link_packages, pack_wheel

UV = TOOLS / "uv"
REPORT = "import plain_module as m; print(m.torch_version, m.abi, m.standard, m.pybind11)"


@pytest.fixture
def decoy(tmp_path, torches):
    """Another venv with another torch, which no build must pick."""
    made = Venv.create(tmp_path / "decoy")
    torches.install(made.site, "2.6.0")
    return made


@pytest.fixture
def index_with_torch(tmp_path, torches, wheelhouse):
    folder = tmp_path / "index"
    for version in ("2.7.0", "2.9.0"):
        torches.install(folder / "site", version)
        pack_wheel(list((folder / "site").iterdir()), folder)
    return wheelhouse.environment(tmp_path, folder)


def activated(venv, env):
    return {**env, "VIRTUAL_ENV": venv.root, "PATH": f"{venv.python.parent}:{env['PATH']}"}


def test_pip_builds_for_its_own_venv_though_another_is_activated(
    venv, decoy, torches, project, offline
):
    torches.install(venv.site, "2.4.0", abi=0)
    log = venv.pip("install", "-v", project, env=activated(decoy, offline))
    assert f"{venv.python} (the interpreter that the installer runs)" in log.text
    assert venv.execute(REPORT).stdout == "2.4.0 0 17 torch_cxxabi1011\n"


def test_pip_with_python_builds_for_that_venv_and_not_for_a_torch_among_build_requirements(
    venv, decoy, torches, project, index_with_torch
):
    torches.install(venv.site, "2.13.0", standard=20)
    link_packages(decoy, "pip")
    edit(project / "pyproject.toml", "\nrequires = [", '\nrequires = ["torch", ')
    log = decoy.pip("--python", venv.python, "install", "-v", project, env=index_with_torch)
    assert "build environment has torch 2.9.0, but the build is for the target's" in log.text
    assert venv.execute(REPORT).stdout.split()[:3] == ["2.13.0", "1", "20"]


def test_pip_finds_a_torch_on_the_users_own_pythonpath(venv, torches, project, offline, tmp_path):
    torches.install(tmp_path / "mine", "2.5.1", abi=0)
    venv.pip("install", project, env={**offline, "PYTHONPATH": "mine"}, cwd=tmp_path)
    assert venv.stamp("plain_module")["torch"]["version"] == "2.5.1"


def test_pip_finds_a_torch_in_the_user_site(venv, torches, project, offline, tmp_path):
    edit(venv.root / "pyvenv.cfg", "site-packages = false", "site-packages = true")
    torches.install(tmp_path / "user" / venv.site.relative_to(venv.root), "2.5.1")
    venv.pip("install", project, env={**offline, "PYTHONUSERBASE": tmp_path / "user"})
    assert venv.stamp("plain_module")["torch"]["version"] == "2.5.1"


@pytest.mark.slow
@pytest.mark.parametrize(("also", "expected"), [([], "2.9.0"), (["torch==2.7.0"], "2.7.0")])
def test_a_venv_without_torch_gets_a_build_for_the_torch_that_pip_installs(
    venv, decoy, project, index_with_torch, also, expected
):
    venv.pip("install", *also, project, env=activated(decoy, index_with_torch))
    assert venv.execute(REPORT).stdout.split()[0] == expected


def test_an_install_that_would_replace_torch_stops_before_compiling(
    venv, torches, project, index_with_torch
):
    torches.install(venv.site, "2.8.0")
    log = venv.pip("install", "torch==2.9.0", project, env=index_with_torch, status=None)
    assert "would replace torch 2.8.0 right after building for it" in log.text
    assert f"First run: {venv.python} -m pip install torch==2.9.0" in log.text


@pytest.mark.slow
def test_build_makes_an_sdist_and_from_it_a_wheel_for_its_own_venv(
    venv, decoy, torches, project, offline, tmp_path
):
    torches.install(venv.site, "2.4.0", abi=0)
    link_packages(venv, "build", "pyproject_hooks", "packaging")
    run(venv.python, "-m", "build", project, env=activated(decoy, offline))
    unpack(only(project / "dist", "*.whl"), venv.site)
    assert venv.execute(REPORT).stdout.split()[:2] == ["2.4.0", "0"]


def test_uv_builds_for_the_activated_venv(venv, decoy, torches, project, offline):
    torches.install(venv.site, "2.4.0", abi=0)
    (project / ".venv").symlink_to(decoy.root)
    run(UV, "pip", "install", ".", env=activated(venv, offline), cwd=project)
    assert venv.execute(REPORT).stdout.split()[:2] == ["2.4.0", "0"]


def test_uv_builds_for_the_venv_that_its_python_option_names(
    venv, decoy, torches, project, offline, tmp_path
):
    torches.install(venv.site, "2.5.1")
    run(UV, "pip", "install", "-p", "venv", project, env=activated(decoy, offline), cwd=tmp_path)
    assert venv.execute(REPORT).stdout.split()[0] == "2.5.1"


def test_uv_builds_for_a_venv_above_the_working_directory(torches, project, offline, tmp_path):
    venv = Venv.create(tmp_path / ".venv")
    torches.install(venv.site, "2.5.1")
    run(UV, "pip", "install", "-e", ".", env=offline, cwd=project)
    assert venv.execute(REPORT).stdout.split()[0] == "2.5.1"


def test_uv_sync_builds_for_the_locked_torch_and_not_for_the_one_it_replaces(
    decoy, torches, project, index_with_torch, tmp_path
):
    application = tmp_path / "application"
    shutil.move(project, application / "extension")
    (application / "pyproject.toml").write_text(
        '[project]\nname = "application"\nversion = "1"\nrequires-python = ">=3.10"\n'
        'dependencies = ["plain-module", "torch==2.7.0"]\n'
        '[tool.uv.sources]\nplain-module = { path = "extension" }\n'
    )
    venv = Venv.create(application / ".venv")
    torches.install(venv.site, "2.5.1")
    run(UV, "sync", env=activated(decoy, index_with_torch), cwd=application)
    assert venv.execute(REPORT).stdout.split()[0] == "2.7.0"
