"""Both distributions, installed as users install them, run their main jobs outside the checkout."""

import shutil
import sys

import pytest

from backend.support import EXAMPLES, Venv, copy_project, only, run
from backend.usage import USE_RUNNING_MEAN
from matrix.environments import UV, activated, find_python

FORMS = ["wheel", "sdist", "git URL"]


@pytest.fixture(scope="module")
def published(checkout, only_torch, tmp_path_factory):
    """Returns what to give pip for a project's folder in one of the forms."""
    dist = tmp_path_factory.mktemp("dist")

    def source(folder, form):
        if form == "git URL":
            return f"git+{checkout.as_uri()}" + (f"#subdirectory={folder}" if folder else "")
        out = dist / (folder or "root")
        if not out.exists():
            setting = {"TORCH_EXT_BUILD_PYTHON": only_torch.python}
            run(sys.executable, "-m", "build", "--outdir", out, checkout / folder, env=setting)
        return only(out, "*.whl" if form == "wheel" else "*.tar.gz")

    return source


@pytest.fixture
def install_a_project(users_venv, tmp_path):
    """Runs a torch-ext-build command line, with the user's venv activated."""

    def install(*command, env=None):
        how = {"cwd": tmp_path, "env": activated(users_venv) | (env or {})}
        copy_project(EXAMPLES / "plain_project", tmp_path / "project")
        run(*command, "install", "./project", **how)
        shutil.rmtree(tmp_path / "project")
        users_venv.execute(USE_RUNNING_MEAN)
        assert only(users_venv.site, "running_mean-*.dist-info")
        assert "running" in run(*command, "check", "--installed", "--json", **how).stdout

    return install


@pytest.mark.parametrize("form", FORMS)
def test_torch_ext_build(row, published, users_venv, install_a_project, form):
    row(f"torch-ext-build from its {form} installs an unmodified project", users_venv)
    users_venv.pip("install", published("build_backend", form))
    install_a_project("torch-ext-build")
    assert "Apache" in only(users_venv.site, "torch_ext_build-*/licenses/LICENSE").read_text()


@pytest.mark.parametrize("form", FORMS)
def test_shm_tensor(row, published, users_venv, form):
    row(f"shm-tensor from its {form} passes its selftest", users_venv)
    users_venv.pip("install", published("", form))
    assert "selftest passed" in run("shm-tensor", "selftest", env=activated(users_venv)).stdout


@pytest.mark.parametrize("python", [None, "3.13"], ids=["the same Python", "another Python"])
def test_uvx(row, published, users_venv, install_a_project, tmp_path, python):
    row(f"`uvx` on Python {python or 'of the venv'} installs into the activated venv", users_venv)
    options = ["--python", find_python(python) if python else sys.executable]
    options += ["--from", published("build_backend", "wheel")]
    uvx = UV.with_name("uvx")
    install_a_project(uvx, *options, "torch-ext-build", env={"UV_CACHE_DIR": tmp_path / "uv"})


@pytest.mark.parametrize("way", ["run", "install"])
def test_pipx(row, published, users_venv, install_a_project, tmp_path, way):
    row(f"The command from `pipx {way}` installs into the activated venv", users_venv)
    tools, wheel = Venv.create(tmp_path / "tools"), published("build_backend", "wheel")
    run(sys.executable, "-m", "pip", "--python", tools.python, "install", "pipx")
    pipx = tools.root / "bin/pipx"
    env = {name: tmp_path / name for name in ("PIPX_HOME", "PIPX_BIN_DIR", "PIPX_MAN_DIR")}
    if way == "run":
        install_a_project(pipx, "run", "--spec", wheel, "torch-ext-build", env=env)
    else:
        run(pipx, "install", wheel, env=env)
        install_a_project(env["PIPX_BIN_DIR"] / "torch-ext-build")
