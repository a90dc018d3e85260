import pytest
import torch.distributed as dist

from support.ranks import run_ranks


@pytest.fixture
def beside_gloo():
    """Runs `body(rank)` in a world on gloo and in one on ours, and returns what both gave."""

    def run(body, world=2, *, timeout=60, **options):
        def on(backend):
            def in_a_group(rank):
                rank.init_process_group(backend, timeout)
                result = body(rank)
                if dist.is_initialized() and not options.get("may_die"):
                    rank.meet("end")
                return result

            return run_ranks(in_a_group, world, **options)

        reference = on("gloo")
        assert on("shm_tensor") == reference
        return reference

    return run


@pytest.fixture(params=["shm", "distributed"])
def transport(request, monkeypatch):
    monkeypatch.setenv("SHM_TENSOR_TRANSPORT", request.param)
    return request.param
