"""A small GPTModel in pipeline stages, and one training step of it. Plain Megatron throughout."""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.enums import ModelType
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
from megatron.core.transformer import TransformerConfig

VOCABULARY = 64
MAX_LENGTH = 64


def run_on_cpu() -> None:
    """Megatron takes a GPU for granted in these few places."""
    zeros = torch.zeros

    def zeros_on_cpu(*args: Any, **kwargs: Any) -> torch.Tensor:
        kwargs["device"] = "cpu"
        return zeros(*args, **kwargs)

    patches: list[tuple[Any, str, Any]] = [
        (torch, "zeros", zeros_on_cpu),
        (torch.cuda, "current_device", lambda: "cpu"),
        (torch.cuda, "synchronize", lambda *_: None),
        (torch.cuda, "is_current_stream_capturing", lambda: False),
        (torch.Tensor, "cuda", lambda tensor, *_, **__: tensor),
        (CudaRNGStatesTracker, "fork", lambda *_: contextlib.nullcontext()),
    ]
    for owner, name, replacement in patches:
        setattr(owner, name, replacement)


def make_config(**settings: Any) -> Any:
    """For the parallel sizes that initialize_model_parallel was given."""
    small = {
        "num_layers": 4,
        "hidden_size": 32,
        "num_attention_heads": 4,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "use_cpu_initialization": True,
        "pipeline_dtype": torch.float32,
        "tensor_model_parallel_size": parallel_state.get_tensor_model_parallel_world_size(),
        "pipeline_model_parallel_size": parallel_state.get_pipeline_model_parallel_world_size(),
    }
    return TransformerConfig(**small | settings)


def make_chunks(config: Any, device: torch.device) -> list[Any]:
    """This rank's part of the model: one chunk, or several for the interleaved schedule."""
    stage, stages = (
        parallel_state.get_pipeline_model_parallel_rank(),
        config.pipeline_model_parallel_size,
    )
    count = config.virtual_pipeline_model_parallel_size or 1
    chunks = []
    for index in range(count):
        which = {}
        if count > 1 and "vp_stage" in inspect.signature(GPTModel).parameters:
            which = {"vp_stage": index}
        elif count > 1:
            parallel_state.set_virtual_pipeline_model_parallel_rank(index)
        chunk = GPTModel(
            config,
            get_gpt_layer_local_spec(),
            vocab_size=VOCABULARY,
            max_sequence_length=MAX_LENGTH,
            pre_process=stage == 0 and index == 0,
            post_process=stage == stages - 1 and index == count - 1,
            **which,
        )
        chunk.model_type = ModelType.encoder_or_decoder
        chunks.append(chunk.to(device, config.params_dtype))
    return chunks


def _forward_step(batches: Iterator[torch.Tensor], chunk: Any) -> tuple[torch.Tensor, Any]:
    text = next(batches)
    tokens, labels = text[:, :-1].contiguous(), text[:, 1:].contiguous()
    length = tokens.shape[1]
    positions = torch.arange(length, device=text.device).expand_as(tokens)
    future = torch.ones(1, 1, length, length, dtype=torch.bool, device=text.device).triu(1)

    def loss(per_token: torch.Tensor) -> tuple[torch.Tensor, dict[str, float]]:
        return per_token.float().mean(), {"loss": per_token.detach().float().mean().item()}

    return chunk(tokens, positions, future, labels=labels), loss


def run_step(
    chunks: list[Any], batches: Sequence[torch.Tensor], *, forward_only: bool = False
) -> list[float]:
    """Runs Megatron's own schedule. Returns each microbatch's loss on the last stage."""
    results = get_forward_backward_func()(
        forward_step_func=_forward_step,
        data_iterator=[iter(batches) for _ in chunks],
        model=chunks,
        num_microbatches=len(batches),
        seq_length=batches[0].shape[1] - 1,
        micro_batch_size=batches[0].shape[0],
        forward_only=forward_only,
    )
    return [result["loss"] for result in results]
