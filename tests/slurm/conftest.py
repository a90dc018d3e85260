import pytest
from slurm.cluster import Cluster

from backend.conftest import offline, own_cache, stack, tiny, torches, venv, wheelhouse

__all__ = ["offline", "own_cache", "stack", "tiny", "torches", "venv", "wheelhouse"]


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    made = Cluster(tmp_path_factory.mktemp("cluster"))
    try:
        made.start()
        yield made
    finally:
        made.stop()
