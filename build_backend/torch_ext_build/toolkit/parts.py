"""The headers that a toolkit or torch's wheels may lack, and that are fetched one by one."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Part:
    extra: str  # of the cuda-toolkit package
    header: str
    users: str  # a pattern of the headers that need it
    megabytes: int  # to download, roughly

    def is_used(self, includes: Collection[str]) -> bool:
        return any(re.match(self.users, name) for name in includes)


# torch's CUDA context, which nearly every CUDA extension includes, needs three of them.
PARTS = (
    Part("nvml", "nvml.h", r"nvml\.h|c10/cuda/driver_api\.h", 1),
    Part("nvtx", "nvtx3", r"nvToolsExt|nvtx3/", 1),
    Part("profiler", "cuda_profiler_api.h", r"cuda_profiler_api\.h|cudaProfiler\.h", 1),
    Part("cublas", "cublas_v2.h", r"cublas|ATen/cuda/", 600),
    Part("cusparse", "cusparse.h", r"cusparse|ATen/cuda/", 300),
    Part("cusolver", "cusolverDn.h", r"cusolver|ATen/cuda/", 300),
    Part("curand", "curand.h", r"curand", 60),
    Part("cufft", "cufft.h", r"cufft", 200),
    Part("nvrtc", "nvrtc.h", r"nvrtc", 90),
)


def lacking_parts(view: Path) -> list[Part]:
    return [part for part in PARTS if not (view / "include" / part.header).exists()]
