"""A script like Megatron-LM's pretrain_gpt.py: megatron.training does all but the data and loss.

It takes Megatron's own arguments, knows nothing of shm_tensor, and runs on the CPU.
"""

import megatron_on_cpu  # noqa: F401
import torch
from megatron.core.enums import ModelType
from megatron.training import get_args, pretrain
from megatron.training.argument_utils import gpt_config_from_args, pretrain_cfg_container_from_args
from megatron.training.arguments import parse_and_validate_args
from megatron.training.global_vars import set_run_config


def datasets(sizes, vp_stage=None):
    """Returns the training, validation and test sets: texts that count up from a random start."""
    args, generator = get_args(), torch.Generator().manual_seed(0)
    starts = [torch.randint(1000, (size, 1), generator=generator) for size in sizes]
    return [(start + torch.arange(args.seq_length + 1)) % 32 for start in starts]


def loss(per_token):
    total, count = per_token.float().sum(), torch.tensor(per_token.numel(), dtype=torch.int)
    return total, count, {"lm loss": torch.stack([total.detach(), count])}


def forward_step(texts, model):
    text = next(texts)
    tokens, labels = text[:, :-1].contiguous(), text[:, 1:].contiguous()
    length = tokens.shape[1]
    future = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    return model(tokens, torch.arange(length).expand_as(tokens), future, labels=labels), loss


if __name__ == "__main__":
    datasets.is_distributed = True
    arguments = parse_and_validate_args()
    config = pretrain_cfg_container_from_args(arguments, gpt_config_from_args(arguments))
    set_run_config(config)
    pretrain(config, datasets, ModelType.encoder_or_decoder, forward_step)
