"""Both products on an emulated Arm system. The system, its venvs and its caches outlast a run."""

import shutil

import pytest

from arm.system import CUDA_TORCH, HERE, RIG, SECONDS, command, copy_of
from backend.support import run


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.timeout(SECONDS))


@pytest.fixture(scope="session", autouse=True)
def rig():
    run(HERE / "prepare", RIG)
    run(HERE / "kernel", RIG)


@pytest.fixture
def work():
    """A folder that the guest sees too, and from which hard links reach the venvs."""
    shutil.rmtree(folder := RIG / "work", ignore_errors=True)
    folder.mkdir()
    return folder


@pytest.fixture
def venv(work):
    """torch 2.14 with NVIDIA's wheels, and the toolkit fetched for it."""
    made = copy_of(CUDA_TORCH, work / "venv")
    command(made, "toolkit", "--fetch")
    return made
