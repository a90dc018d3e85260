"""Real packages from the index under real torches. The venvs and the cache outlast a run."""

import pytest

from stack.targets import TORCHES, target


@pytest.fixture(params=TORCHES)
def torch(request):
    return request.param


@pytest.fixture
def venv(torch):
    return target(torch)
