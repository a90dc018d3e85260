from . import _torch_guard  # noqa: F401

# isort: split
from ._C import abi, pybind11, standard, torch_version

__all__ = ["abi", "pybind11", "standard", "torch_version"]
