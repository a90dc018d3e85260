import shm_tensor.megatron

print(shm_tensor.megatron.patch_checkpointing())  # on every rank, before the first save

import shm_tensor

shm_tensor.init_distributed("gloo")  # takes init_process_group's keyword arguments
