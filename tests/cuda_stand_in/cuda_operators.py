"""Replaces torch's CUDA kernels, which the stand-in cannot run, with its CPU kernels.

Plain copies and fills are queued like any GPU work. Every other operator waits for its stream, and
then runs on the host. Torch's allocator, streams, events and guards stay its own.
"""

import ctypes
import os
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map

_NEED_NO_KERNEL = """
    empty empty_strided resize_ set_ is_set_to record_stream is_pinned _pin_memory as_strided view
    _reshape_alias unfold view_as_real view_as_complex _local_scalar_dense _efficientzerotensor
"""
_CPU = torch.device("cpu")
_CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

_cuda = ctypes.CDLL("libcuda.so.1")
_pointer, _size = ctypes.c_void_p, ctypes.c_size_t
_cuda.stand_in_bytes_at.argtypes, _cuda.stand_in_bytes_at.restype = (_pointer, _size), _pointer
_cuda.stand_in_fill.argtypes = (_pointer, _size, _pointer, _size, _pointer)


def _is_on_gpu(value):
    return isinstance(value, torch.Tensor) and value.is_cuda


def _is_plain(tensor):
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def _on_cpu(value):
    """Returns a CUDA tensor's alias, once its stream is idle."""
    if isinstance(value, (torch.device, torch.Generator)):
        return _CPU if isinstance(value, torch.device) else None
    if not _is_on_gpu(value):
        return value
    if value.numel() == 0:
        return torch.empty(value.shape, dtype=value.dtype, device=_CPU)
    torch.cuda.current_stream(value.device).synchronize()
    size = value.untyped_storage().nbytes()
    with torch.cuda.device(value.device):
        address = _cuda.stand_in_bytes_at(value.untyped_storage().data_ptr(), size)
    storage = torch._C._construct_storage_from_data_pointer(address, _CPU, size)
    alias = torch.empty(0, dtype=value.dtype, device=_CPU)
    alias.set_(storage, value.storage_offset(), value.shape, value.stride())
    torch._C._set_conj(alias, value.is_conj())
    torch._C._set_neg(alias, value.is_neg())
    return alias


def _copy(to, source, non_blocking=False):
    is_alike = (to.dtype, to.shape) == (source.dtype, source.shape)
    if is_alike and _is_plain(to) and _is_plain(source) and to.dtype != torch.bool:
        # Torch's own, which ends in cudaMemcpyAsync.
        return torch.ops.aten.copy_.default.redispatch(_CPU_KEY, to, source, non_blocking)
    _on_cpu(to).copy_(_on_cpu(source))
    return to


def _fill(tensor, value):
    if not _is_plain(tensor) or tensor.numel() == 0:
        _on_cpu(tensor).fill_(value)
        return tensor
    element = torch.full((), value, dtype=tensor.dtype, device=_CPU)
    with torch.cuda.device(tensor.device):
        stream = torch.cuda.current_stream().cuda_stream
        _cuda.stand_in_fill(
            tensor.data_ptr(), tensor.nbytes, element.data_ptr(), element.nbytes, stream
        )
    return tensor


def _through_cpu(name):
    def kernel(*args, **kwargs):
        base, _, overload = name.partition(".")
        operator = getattr(getattr(torch.ops.aten, base), overload or "default")
        given = tree_leaves((args, kwargs))
        cpu_args, cpu_kwargs = tree_map(_on_cpu, (args, kwargs))
        originals = dict(zip(map(id, tree_leaves((cpu_args, cpu_kwargs))), given, strict=True))
        device = kwargs.get("device") or next(filter(_is_on_gpu, given)).device

        def on_gpu(result):
            if not isinstance(result, torch.Tensor):
                return result
            tensor = originals.get(id(result))
            if tensor is not None and tensor.shape == result.shape:
                return tensor
            if tensor is None:
                tensor = torch.empty_like(result, device=device)
            elif tensor.numel() == 0:  # An `out` that the operator has sized.
                tensor.resize_(result.shape)
            _on_cpu(tensor).copy_(result)
            return tensor

        return tree_map(on_gpu, operator(*cpu_args, **cpu_kwargs))

    return kernel


def _count_gpus():
    return len([gpu for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3").split(",") if gpu])


_kernels = {
    name: _through_cpu(name)
    for full in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    if (name := full.removeprefix("aten::")) != full
    and name.partition(".")[0] not in _NEED_NO_KERNEL.split()
} | {"copy_": _copy, "fill_.Scalar": _fill, "zero_": lambda tensor: _fill(tensor, 0)}
_library = torch.library.Library("aten", "IMPL")
with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # Of overriding a kernel.
    for _name, _kernel in _kernels.items():
        _library.m.impl(_name, "CUDA", _kernel, False)

torch.cuda._device_count_nvml = _count_gpus
torch.distributed.is_nccl_available = lambda: False
