"""shm-tensor itself, through every front end, each followed by the selftest."""

import pytest

from backend.support import TOOLS, Venv, only, run, runpath_of
from matrix.environments import CPU_TORCH, NEWEST, UV

# A site's pip constraints may cap torch, and pip would then replace the newest one.
KEEP_NEWEST = ("--no-deps", "tqdm")


def selftest(venv):
    """Runs outside the checkout, on a build for this very torch."""
    run(venv.python, "-m", "shm_tensor", "selftest")
    version = venv.execute("import torch; print(torch.__version__)").stdout.strip()
    assert venv.stamp("shm_tensor")["torch"]["version"] == version


@pytest.mark.parametrize(
    ("torch", "python"),
    [("2.4.0", None), ("2.8.0", None), (CPU_TORCH, None), ("2.4.0", "3.10"), (NEWEST, "3.13")],
)
def test_pip_install(row, new_venv, checkout, torch, python):
    venv = new_venv(torch, python)
    row("`pip install .`", venv)
    venv.pip("install", ".", *KEEP_NEWEST * (torch == NEWEST), cwd=checkout)
    selftest(venv)
    assert not list(venv.site.glob("torch*")), "torch was downloaded, or the backend installed"
    module = only(venv.site, "shm_tensor/_C*.so")
    assert all(entry.startswith("$ORIGIN") for entry in runpath_of(module))


def test_pip_install_without_isolation_on_the_oldest_tools(row, new_venv, checkout):
    venv = new_venv("2.8.0")
    row("`pip install --no-build-isolation .` (scikit-build-core 1.1.0, CMake 3.25)", venv)
    venv.pip("install", "scikit-build-core==1.1.0", "cmake==3.25.0")
    log = venv.pip("install", "-v", "--no-build-isolation", ".", cwd=checkout)
    assert "scikit-build-core 1.1.0 using CMake 3.25" in log.text
    selftest(venv)


def test_pip_install_with_venv_isolation(row, new_venv, checkout):
    venv = new_venv(NEWEST, "3.13")
    row("`pip install --use-feature=venv-isolation .`", venv)
    venv.pip("install", "--use-feature=venv-isolation", ".", *KEEP_NEWEST, cwd=checkout)
    selftest(venv)


def test_editable_install(row, new_venv, checkout):
    venv = new_venv(CPU_TORCH)
    row("`pip install -e .`", venv)
    venv.pip("install", "-e", ".", cwd=checkout)
    selftest(venv)
    assert str(checkout) in venv.execute("import shm_tensor as s; print(s.__file__)").stdout


def test_uv_pip_install(row, new_venv, checkout):
    venv = new_venv("2.4.0")
    row("`uv pip install .`", venv)
    # uv does not look through the .pth file that lends this venv its torch.
    install = (UV, "pip", "install", "--no-cache", "--no-deps", ".", "tqdm")
    run(*install, cwd=checkout, env={"VIRTUAL_ENV": venv.root})
    selftest(venv)


def test_a_venv_with_no_torch(row, checkout, tmp_path):
    run(TOOLS / "python", "-m", "venv", tmp_path / "empty")
    venv = Venv(tmp_path / "empty")
    venv.pip("install", "--no-compile", ".", cwd=checkout)
    row("`pip install .` in a venv with no torch", venv)
    selftest(venv)


def test_build_gives_a_wheel_for_another_venv_that_another_torch_refuses(
    row, new_venv, checkout, tmp_path
):
    builder, user, older = new_venv("2.8.0"), new_venv("2.8.0"), new_venv("2.4.0")
    row("`python -m build`, and its wheel installed in another venv", user)
    row("That wheel under an older torch: the guard's `ImportError`", older)
    builder.pip("install", "build")
    run(builder.python, "-m", "build", "--outdir", tmp_path / "dist", checkout)
    wheel = only(tmp_path / "dist", "*.whl")
    user.pip("install", wheel)
    selftest(user)
    older.pip("install", wheel)
    error = older.execute("import shm_tensor", status=1).stderr
    assert "ImportError: shm-tensor was built for torch 2.8.0" in error
    assert "but torch 2.4.0" in error
    assert "--no-cache-dir" in error
    assert "undefined symbol" not in error
