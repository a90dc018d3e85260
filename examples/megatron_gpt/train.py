"""Teaches a small GPT to count, over two pipeline stages, on the CPU or on GPUs.

    torchrun --nproc-per-node 2 -m shm_tensor.megatron examples/megatron_gpt/train.py

Nothing here mentions shm_tensor: the launcher puts the pipeline on it.
"""

import os

import small_gpt
import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel

STEPS = 40


def main() -> None:
    # Gloo, because NCCL refuses two ranks on one GPU. The pipeline's tensors do not use it.
    dist.init_process_group("gloo")
    parallel_state.initialize_model_parallel(pipeline_model_parallel_size=dist.get_world_size())
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
        tensor_parallel.model_parallel_cuda_manual_seed(0)
    else:
        device = torch.device("cpu")
        small_gpt.run_on_cpu()

    torch.manual_seed(0)
    chunks = small_gpt.make_chunks(small_gpt.make_config(), device)
    optimizer = torch.optim.Adam(chunks[0].parameters(), lr=0.01)
    same_on_every_stage = torch.Generator().manual_seed(0)
    for step in range(STEPS + 1):
        starts = torch.randint(small_gpt.VOCABULARY, (4, 2, 1), generator=same_on_every_stage)
        batches = ((starts + torch.arange(17)) % small_gpt.VOCABULARY).to(device).unbind()
        optimizer.zero_grad()
        losses = small_gpt.run_step(chunks, batches)
        optimizer.step()
        if losses and step % 10 == 0:
            print(f"step {step:2d}  loss {sum(losses) / len(losses):.3f}", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
