import pytest
import torch

import shm_tensor
from support.ranks import run_ranks


@pytest.mark.parametrize(("stages", "ring"), [(2, True), (3, False), (4, True)])
def test_tensors_find_their_neighbour_by_direction_and_microbatch(stages, ring):
    def body(rank):
        rank.init_process_group()
        before, after = (rank.number - 1) % stages, (rank.number + 1) % stages
        before = before if ring or rank.number > 0 else None
        after = after if ring or rank.number < stages - 1 else None
        ways = [("forward", 1, after, before), ("backward", -1, before, after)]
        with shm_tensor.pipeline.connect(before, after, pool_bytes=1 << 20) as pipeline:
            assert set(pipeline.channels) == {before, after} - {None}
            for direction, sign, to, _ in ways:
                for microbatch in range(3 * (to is not None)):
                    pipeline.send(
                        direction, microbatch, torch.tensor([rank.number, microbatch, sign])
                    )
            for direction, sign, _, source in reversed(ways):
                if source is None:
                    with pytest.raises(ValueError, match=f"cannot receive {direction}"):
                        pipeline.recv(direction, 0)
                    continue
                assert pipeline.recv(direction, 2).tolist() == [source, 2, sign]
                assert pipeline.try_recv(direction, 0).tolist() == [source, 0, sign]
                assert pipeline.irecv(direction, 1).wait().tolist() == [source, 1, sign]
                assert pipeline.try_recv(direction, 0) is None
            with pytest.raises(ValueError, match="'forward' or 'backward'"):
                pipeline.isend("up", 0, torch.ones(1))
            with pytest.raises(ValueError, match="microbatch"):
                pipeline.recv("forward" if rank.number else "backward", -1)
            rank.meet()

    run_ranks(body, stages)


def test_an_absent_neighbour_is_named():
    def body(rank):
        with pytest.raises(shm_tensor.Timeout, match="rank 1 has not called"):
            shm_tensor.pipeline.connect(None, 1, store=rank.store, rank=0, timeout=0.3)

    run_ranks(body, 1)
