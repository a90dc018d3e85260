"""Importing this lets megatron.training, which insists on a GPU, run on the CPU."""

import contextlib
import functools
from unittest import mock

import support.megatron_needs  # noqa: F401

# isort: split
import torch
from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
from megatron.training import initialize, training


def _on_cpu(function):
    @functools.wraps(function)
    def call(*args, **kwargs):
        if kwargs.get("device") is not None:
            kwargs["device"] = "cpu"
        kwargs.pop("pin_memory", None)
        return function(*args, **kwargs)

    return call


for _name in ("tensor", "zeros", "ones", "empty", "full", "rand", "arange"):
    setattr(torch, _name, _on_cpu(getattr(torch, _name)))
torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *_, **__: self
torch.cuda.current_device = lambda: "cpu"
torch.cuda.device_count = lambda: 2
torch.cuda.synchronize = torch.cuda.set_device = lambda *_: None
torch.cuda.is_current_stream_capturing = lambda: False
torch.cuda.get_rng_state = lambda *_: torch.get_rng_state()
torch.cuda.set_rng_state = lambda *_: None
torch.cuda.current_stream = torch.cuda.Stream = torch.cuda.stream = mock.MagicMock()
torch.cuda.get_device_properties = lambda *_: mock.Mock(major=9)
CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()
training.initialize_megatron = functools.partial(
    initialize.initialize_megatron, allow_no_cuda=True, skip_dependency_compilation=True
)
training.set_jit_fusion_options = training.warmup_training_kernels = lambda *_, **__: None
