"""shm-tensor info: shows what this build was made for."""

import argparse
import json
from importlib.metadata import version
from typing import Any

import torch

from .._native.extension import _C
from .._native.stamp import read_stamp
from ..errors import ShmTensorError


def _rdma() -> dict[str, Any]:
    try:
        return {"built": _C.WITH_RDMA, "port": _C.describe_rdma_port(-1, ""), "reason": None}
    except ShmTensorError as error:
        return {"built": _C.WITH_RDMA, "port": None, "reason": str(error)}


def run(arguments: argparse.Namespace) -> int:
    stamp = read_stamp()
    built, cuda, rdma = stamp["torch"], stamp["cuda"], _rdma()
    if arguments.json:
        facts = {
            "version": version("shm-tensor"),
            "protocol": _C.PROTOCOL_VERSION,
            "running_torch": torch.__version__,
            "torch": built,
            "cuda": cuda,
            "rdma": rdma,
        }
        print(json.dumps(facts, indent=2))
        return 0
    rows = {
        "shm-tensor": f"{version('shm-tensor')}, protocol {_C.PROTOCOL_VERSION}",
        "built for": f"torch {built['version']}, C++11 ABI {int(built['cxx11_abi'])}",
        "running with": f"torch {torch.__version__}",
        "CUDA code": f"toolkit {cuda['toolkit']}, architectures {' '.join(cuda['archs'])}"
        if cuda["enabled"]
        else f"none: {cuda['reason']}",
        "RDMA": rdma["port"] or f"unavailable: {rdma['reason']}",
    }
    for label, text in rows.items():
        print(f"{label:<14}{text}")
    return 0
