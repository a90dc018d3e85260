from __future__ import annotations

import sysconfig
from pathlib import Path
from typing import Any

import pytest

from backend.projects import Tiny
from backend.stacks import Stack
from backend.standins import StandInTorches
from backend.support import CACHE, PACKAGES, Venv, copy_project
from backend.wheelhouse import Wheelhouse, link_packages


@pytest.fixture(autouse=True)
def own_cache(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("TORCH_EXT_BUILD_CACHE_DIR", CACHE.name)


@pytest.fixture(scope="session")
def torches(tmp_path_factory: pytest.TempPathFactory) -> StandInTorches:
    return StandInTorches.compile(tmp_path_factory.mktemp("libraries"))


@pytest.fixture(scope="session")
def wheelhouse(tmp_path_factory: pytest.TempPathFactory) -> Wheelhouse:
    return Wheelhouse.fill(tmp_path_factory.mktemp("wheelhouse"))


@pytest.fixture
def offline(wheelhouse: Wheelhouse, tmp_path: Path) -> dict[str, str | Path]:
    """Variables under which pip and uv see only the wheelhouse, which has no torch."""
    return wheelhouse.environment(tmp_path)


@pytest.fixture
def venv(tmp_path: Path) -> Venv:
    """A venv with pip and no torch."""
    made = Venv.create(tmp_path / "venv")
    link_packages(made, "pip")
    return made


@pytest.fixture
def real_torch(tmp_path: Path) -> Venv:
    """A venv that sees the torch and the build tools of the interpreter that runs the tests."""
    return Venv.create(tmp_path / "real").see(Path(sysconfig.get_path("platlib")))


@pytest.fixture
def project(tmp_path: Path, wheelhouse: Wheelhouse) -> Path:
    return copy_project(PACKAGES / "plain_module", tmp_path / "project", wheelhouse.backend)


@pytest.fixture
def tiny(venv: Venv, torches: StandInTorches, offline: Any, tmp_path: Path) -> Tiny:
    """A project and a target with a stand-in torch of the old ABI, which no compiler assumes."""
    torches.install(venv.site, abi=0, standard=20)
    link_packages(venv, "setuptools", "packaging")
    return Tiny(tmp_path / "tiny", venv, offline)


@pytest.fixture
def stack(tiny: Tiny, tmp_path: Path) -> Stack:
    return Stack(tmp_path / "work", tiny.target, dict(tiny.env))
