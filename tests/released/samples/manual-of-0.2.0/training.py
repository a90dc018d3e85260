import shm_tensor

shm_tensor.megatron.enable(verify=True)
print(shm_tensor.megatron.channels())  # by the neighbour's rank, once the pipeline has run

import torch
import torch.distributed as dist

import shm_tensor

dist.init_process_group("shm_tensor")
peer = 1 - dist.get_rank()
ours, theirs = torch.ones(4), torch.empty(4)
operations = [dist.P2POp(dist.isend, ours, peer), dist.P2POp(dist.irecv, theirs, peer)]
for work in dist.batch_isend_irecv(operations):
    work.wait()
dist.all_reduce(theirs)  # on gloo; for CUDA tensors, on NCCL

stage = dist.get_rank()
with shm_tensor.pipeline.connect(
    prev_rank=None if stage == 0 else 0, next_rank=1 if stage == 0 else None
) as pipeline:
    for microbatch in range(4):
        if stage == 0:
            pipeline.isend("forward", microbatch, torch.randn(8, 16))
        else:
            pipeline.isend("backward", microbatch, 2 * pipeline.recv("forward", microbatch))
    if stage == 0:
        gradients = [pipeline.recv("backward", microbatch) for microbatch in range(4)]
