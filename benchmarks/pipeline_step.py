"""Times a whole 1F1B step of torch.distributed.pipelining over two stages, on gloo and on us.

torchrun --nproc-per-node 2 benchmarks/pipeline_step.py
"""

import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import shm_tensor  # noqa: F401 (registers the backend)

MICROBATCHES = 8
ROUNDS = 15


class Shift(torch.nn.Module):
    """About the least that a stage can compute."""

    def __init__(self) -> None:
        super().__init__()
        self.offset = torch.nn.Parameter(torch.ones(()))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.offset


def perceptron() -> torch.nn.Module:
    return torch.nn.Sequential(
        torch.nn.Linear(512, 2048), torch.nn.GELU(), torch.nn.Linear(2048, 512)
    )


# Each with the shape of one microbatch.
MODELS: dict[str, tuple[Callable[[], torch.nn.Module], tuple[int, int]]] = {
    "transfer-heavy": (Shift, (1024, 1024)),
    "compute-heavy": (perceptron, (256, 512)),
}


def make_step(
    module: torch.nn.Module, shape: tuple[int, int], backend: str
) -> Callable[[], object]:
    rank = dist.get_rank()
    stage = PipelineStage(
        module, rank, 2, torch.device("cpu"), group=dist.new_group(backend=backend)
    )
    schedule = Schedule1F1B(stage, MICROBATCHES, loss_fn=lambda output, _: output[0].sum())
    if rank == 0:
        inputs = torch.randn(MICROBATCHES * shape[0], shape[1])
        return lambda: schedule.step(inputs)
    return lambda: schedule.step(target=torch.zeros(MICROBATCHES), return_outputs=False)


def main() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    for name, (make, shape) in MODELS.items():
        steps = {backend: make_step(make(), shape, backend) for backend in ("gloo", "shm_tensor")}
        samples: dict[str, list[float]] = {backend: [] for backend in steps}
        for _ in range(ROUNDS):
            for backend, step in steps.items():
                dist.barrier()
                began = time.perf_counter()
                step()
                samples[backend].append(time.perf_counter() - began)
        gloo, ours = (1e3 * statistics.median(times[2:]) for times in samples.values())
        if dist.get_rank() == 0:
            print(f"{name:<16}gloo {gloo:7.1f} ms   shm_tensor {ours:7.1f} ms   {gloo / ours:.2f}x")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
