"""The guides in backend-architecture.md, followed on a copy of the backend."""

import shutil
import sys

import pytest

from backend.stacks import write
from backend.support import BACKEND, Venv, append, edit, run
from backend.wheelhouse import link_packages
from support.manual import blocks, manual_block

# A front end that runs a hook's first step in a build environment of its own.
ACME = """
    import subprocess, sys
    code = "from torch_ext_build.builder.request import Request as R; "
    code += "print(R.from_hook({}).locator.target.interpreter.executable)"
    sys.exit(subprocess.call(["acme-build-x1/bin/python", "-c", code]))
    """


@pytest.fixture
def package(tmp_path):
    return shutil.copytree(BACKEND / "torch_ext_build", tmp_path / "copy/torch_ext_build")


def test_a_packages_settings_can_be_added(package, stack):
    append(package / "spec/packages.toml", manual_block("backend-architecture.md", "[fast-ops]"))
    stack.sdist("fast-ops", setup="os.getenv('FAST_OPS_BUILD') or options.pop('ext_modules')")
    words = ["install", "fast-ops", "--no-isolation", stack.target.setting]
    env = {**stack.env, "PYTHONPATH": package.parent}
    run(sys.executable, "-m", "torch_ext_build", *words, env=env, cwd=stack.root)
    assert stack.value("fast_ops") == 0


def test_an_installer_can_be_added(package, tiny, tmp_path):
    link_packages(builder := Venv.create(tmp_path / "acme-build-x1"), "packaging")
    if sys.version_info < (3, 11):
        link_packages(builder, "tomli")
    write(tmp_path, {"acme": ACME})

    def target():
        words = [sys.executable, "acme", "add", "--env", tiny.target.python.parents[1]]
        return run(*words, env={"PYTHONPATH": package.parent}, cwd=tmp_path).stdout.strip()

    assert target() != str(tiny.target.python)
    installers = package / "probe/installers"
    [code] = blocks("backend-architecture.md", "python")
    write(installers, {"acme.py": code})
    edit(installers / "__init__.py", "from .base", "from .acme import Acme\nfrom .base")
    edit(installers / "__init__.py", '"pdm": Pdm', '"pdm": Pdm, "acme": Acme')
    edit(package / "probe/isolation.py", "(pip-build-env-", r"(acme-build-\w+|pip-build-env-")
    assert target() == str(tiny.target.python)
