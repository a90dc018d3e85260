# torchrun --nproc-per-node 2 example.py
import torch, torch.distributed as dist, shm_tensor

dist.init_process_group("gloo")
with shm_tensor.connect(peer=1 - dist.get_rank()) as channel:
    if dist.get_rank() == 0:
        channel.send(torch.ones(2, 3, dtype=torch.bfloat16), tag=3)
    else:
        print(channel.recv(tag=3), "came by", channel.transport)
