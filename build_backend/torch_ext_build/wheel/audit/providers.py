"""Which package has a library that extensions often need."""

from __future__ import annotations

import re

DRIVER = re.compile(r"lib(cuda|nvidia-ml)\.so")
# Packages ship a binary for each version of these, and work with none or any one.
MEDIA = re.compile(r"lib(av(codec|device|filter|format|util)|sw(resample|scale)|sox)\.so")

# NVIDIA's wheels, by library. From CUDA 13 on, only those marked + keep a suffix.
_WHEELS = {
    "cudart": "cuda-runtime",
    "nvrtc.*": "cuda-nvrtc",
    "cupti": "cuda-cupti",
    "cublas.*": "cublas",
    "cufft.*": "cufft",
    "cufile.*": "cufile",
    "curand": "curand",
    "cusolver.*": "cusolver",
    "cusparse": "cusparse",
    "npp.*": "npp",
    "nvjpeg": "nvjpeg",
    "nvJitLink": "nvjitlink",
    "nvToolsExt|nvtx3interop": "nvtx",
    "cusparseLt": "cusparselt+",
    "cudnn.*": "cudnn+",
    "nccl": "nccl+",
    "nvshmem.*": "nvshmem+",
}
_NUMBERED_AS_CUDA = re.compile(
    r"lib(?:cudart|nvrtc|cupti|cublas|npp|nvjpeg|nvJitLink)\w*\.so\.(\d+)"
)
_SYSTEM = {
    r"av\w+|swresample|swscale": "FFmpeg (apt or conda: ffmpeg)",
    "sox": "SoX (apt: libsox-dev)",
    "ibverbs|mlx5|efa": "rdma-core (apt: libibverbs1 ibverbs-providers)",
    "rdmacm": "rdma-core (apt: librdmacm1)",
    "mpi(_cxx)?": "Open MPI (apt: libopenmpi3, conda: openmpi)",
    "numa": "numactl (apt: libnuma1)",
    "aio": "libaio (apt: libaio1)",
    "gomp": "GCC's OpenMP (apt: libgomp1)",
    "omp": "LLVM's OpenMP (apt: libomp-dev)",
    r"stdc\+\+": "GCC (apt: libstdc++6, conda: libstdcxx-ng)",
    "GL": "Mesa (apt: libgl1)",
    r"python3[\d.]*": "a Python of that version that was built with --enable-shared",
    r"amdhip64|hip\w+|roc\w+": "ROCm",
    "transformer_engine": "transformer-engine (pip)",
}


def wheel_with(library: str, cuda_major: int | None) -> str | None:
    """Return the NVIDIA wheel that has a library. `cuda_major` is used if its name has none."""
    numbered = _NUMBERED_AS_CUDA.match(library)
    major = int(numbered[1]) if numbered else cuda_major or 12
    if name := _look_up(library, _WHEELS):
        return f"nvidia-{name.rstrip('+')}{f'-cu{major}' if major < 13 or '+' in name else ''}"
    return None


def system_package_with(library: str) -> str | None:
    return _look_up(library, _SYSTEM)


def _look_up(library: str, table: dict[str, str]) -> str | None:
    names = (name for pattern, name in table.items() if re.match(rf"lib({pattern})\.so", library))
    return next(names, None)
