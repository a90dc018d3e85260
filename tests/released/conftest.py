import os
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from released.releases import PACKAGES, RELEASES, TOOLS, WITHOUT_CACHE_DIR

from backend.standins import StandInTorches
from backend.support import BACKEND, Venv, run
from backend.wheelhouse import link_packages


@dataclass(frozen=True)
class Code:
    """One version of both products: the folder that goes first on the path of each command."""

    path: Path
    prefix: tuple[str, ...] = ()

    def python(self, *arguments, env=None, **how):
        variables = {name: "" for name in os.environ if name.startswith("SHM_TENSOR_")}
        variables |= {"PATH": f"{TOOLS}:{os.environ['PATH']}", "GLOO_SOCKET_IFNAME": "lo"}
        variables |= {"PYTHONPATH": self.path, "OMP_NUM_THREADS": "1", **(env or {})}
        # A shell's background job ignores Ctrl-C, and so would its children.
        command = ("env", "--default-signal=INT", *self.prefix, sys.executable, *arguments)
        return run(*command, env=variables, **{"seconds": 500, **how})

    def backend(self, *arguments, **how):
        return self.python("-m", "torch_ext_build", *arguments, **how)

    def shm_tensor(self, *arguments, **how):
        return self.python("-m", "shm_tensor", *arguments, **how)


@pytest.fixture(scope="session", params=RELEASES, ids=str)
def release(request):
    return request.param


@pytest.fixture(scope="session")
def old(release):
    """The release, checked to be what its commands import, or each comparison would pass."""
    code = Code(release.built() / "site", WITHOUT_CACHE_DIR)
    script = "import importlib.util as u, sys; [print(u.find_spec(n).origin) for n in sys.argv[1:]]"
    for origin in code.python("-c", script, "shm_tensor", "torch_ext_build").stdout.splitlines():
        assert Path(origin).is_relative_to(code.path), f"{origin} hides the release's copy"
    return code


@pytest.fixture(scope="session")
def today():
    """The backend in this checkout, and the shm-tensor that `make install` has built from it."""
    return Code(BACKEND)


@pytest.fixture(scope="session")
def torches(tmp_path_factory):
    return StandInTorches.compile(tmp_path_factory.mktemp("libraries"))


@pytest.fixture
def venv(tmp_path, torches):
    """A target with the build tools and a stand-in for torch 2.8.0."""
    made = Venv.create(tmp_path / "venv")
    link_packages(made, "pip", "scikit-build-core", "packaging", "pathspec", "setuptools")
    torches.install(made.site)
    return made


@pytest.fixture
def real_torch(tmp_path):
    """A target that sees the torch and the build tools of the tests."""
    return Venv.create(tmp_path / "real").see(PACKAGES)
