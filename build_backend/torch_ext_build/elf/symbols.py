"""C++ symbols: which are torch's, which ABI they imply, and their demangled names."""

from __future__ import annotations

import ctypes
import functools
import os
import re
from collections.abc import Collection

PYBIND11_ID_PREFIX = b"__pybind11_internals_v"

# A function, variable, vtable or type_info in one of torch's namespaces.
_TORCH_CXX = re.compile(
    r"_Z(T[VITHW]|GV|T[hv][n\d_]+)?N[KRO]*(2at|3c10|4c10d|5torch|6caffe2|8pybind11)|_Z\d+THP"
)
_TORCH_C = re.compile(r"THP[A-Z]|aoti_torch_")
_STABLE = ("aoti_torch_", "torch_")
TORCH_LIBRARY = re.compile(r"lib(torch(_(cpu|cuda\w*|hip|xpu|python))?|c10(_\w+)?)\.so")
_OLD_STRING = re.compile(r"std::(string\b|basic_string<)")


def is_torch_symbol(symbol: str) -> bool:
    return bool(_TORCH_CXX.match(symbol) or _TORCH_C.match(symbol))


def torch_symbols(required: Collection[str], libraries: Collection[str]) -> set[str]:
    """Return the required symbols that torch should provide.

    The prefix `torch_` is common, so it counts only in a binary that uses torch in some other way.
    """
    found = set(filter(is_torch_symbol, required))
    is_user = found or any(map(TORCH_LIBRARY.fullmatch, libraries))
    return found | {symbol for symbol in required if is_user and symbol.startswith(_STABLE)}


def is_stable(symbols: Collection[str]) -> bool:
    """Whether there are symbols, and all are of torch's stable C interface."""
    return bool(symbols) and all(symbol.startswith(_STABLE) for symbol in symbols)


def is_torch_cxx_symbol(symbol: str) -> bool:
    """Whether a symbol is of torch's C++ or Python interface, which every minor release changes."""
    return bool(_TORCH_CXX.match(symbol)) or symbol.startswith("THP")


def cxx11_abi_of(required: Collection[str]) -> bool | None:
    """Return whether a binary passes strings to torch in the C++11 ABI, or None if unclear."""
    from_torch = [symbol for symbol in required if _TORCH_CXX.match(symbol)]
    if not from_torch:
        return None  # torch's C interface suits both
    new = any("cxx11" in symbol for symbol in from_torch)
    old = any("Ss" in symbol and _OLD_STRING.search(demangle(symbol)) for symbol in from_torch)
    if not (new or old):
        new = any(re.match("_ZNK?St7__cxx1112basic_string", symbol) for symbol in required)
        old = any(re.match("_ZNK?Ss", symbol) for symbol in required)
    return new if new != old else None


@functools.cache
def _cxx_runtime() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libstdc++.so.6")
    except OSError:
        return None


def demangle(symbol: str) -> str:
    runtime = _cxx_runtime()
    if runtime is None or not symbol.startswith("_Z"):
        return symbol
    function = runtime["__cxa_demangle"]
    function.restype = ctypes.c_void_p
    text = function(os.fsencode(symbol), None, None, None)
    if not text:
        return symbol
    try:
        return os.fsdecode(ctypes.string_at(text))
    finally:
        runtime.free(ctypes.c_void_p(text))
