"""Importing this lets megatron-core 0.21 be imported before Python 3.12, and without triton."""

import importlib.util
import sys
import typing
import warnings
from unittest import mock

import typing_extensions

# GPU kernels that the tests never call. They import triton, which is a gigabyte.
_KERNELS = (
    "transformer.moe.ops.paged_stash",
    "transformer.moe.ops.virtual_expert_triton",
    "inference.sampling.request_seed_noise",
    "ssm.ops.mamba2.batch_invariant_decode",
    "ssm.ops.common.causal_conv1d_varlen",
)

for _name in ("override", "Self"):
    vars(typing).setdefault(_name, getattr(typing_extensions, _name))
if sys.version_info < (3, 12):
    _warn = warnings.warn
    warnings.warn = lambda *args, skip_file_prefixes=(), **kwargs: _warn(*args, **kwargs)
if importlib.util.find_spec("triton") is None:
    sys.modules.update({f"megatron.core.{name}": mock.MagicMock() for name in _KERNELS})
