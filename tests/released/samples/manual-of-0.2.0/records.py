import torch
import torch.distributed as dist

import shm_tensor

dist.init_process_group("gloo")
stage = dist.get_rank()
neighbours = (None, 1) if stage == 0 else (0, None)
with shm_tensor.pipeline.connect(*neighbours, stage=stage) as pipeline:
    with torch.profiler.profile() as profile:
        if stage == 0:
            pipeline.send("forward", 3, torch.ones(4, 8))
        else:
            pipeline.recv("forward", 3, out=torch.empty(4, 8))
    (record,) = pipeline.channels[1 - stage].history()
    assert (record["label"], record["bytes"]) == ("forward microbatch 3", 128)
    print([event.name for event in profile.events() if "shm_tensor" in event.name])
