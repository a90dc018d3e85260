import torch
import torch.distributed as dist

import shm_tensor

dist.init_process_group("gloo")
with shm_tensor.connect(1 - dist.get_rank()) as channel:
    work = channel.isend(torch.ones(4, 8).t(), tag=1)
    leaf = channel.recv(tag=1, out=torch.empty(8, 4, requires_grad=True))
    work.wait()

    result = channel.empty((4, 4), torch.float32)  # in the pool, so it is sent with no copy
    torch.matmul(leaf.detach().t(), leaf.detach(), out=result)
    channel.send(result)
    assert channel.recv(timeout=60).sum() == 128
    print(repr(channel.transport), channel.stats())
