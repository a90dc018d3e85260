"""Reads which GPU code nvcc has embedded in an object or a library.

NVIDIA does not document the fatbin format. The tests check this reader against nvcc's own flags.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from mmap import mmap

# A kind (sm, compute or lto), a number such as 90, and a suffix (a, f or none).
Code = tuple[str, int, str]

_MAGIC = b"\x50\xed\x55\xba\x01\x00\x10\x00"  # with version 1 and a header of 16 bytes
_SMALLEST_ENTRY = 48
_KINDS = {1: "compute", 2: "sm", 8: "lto"}
_ONE_GPU, _ONE_FAMILY = 1 << 20, 1 << 21


def codes_in(data: bytes | mmap, start: int, end: int) -> set[Code]:
    """Return the code in every fatbin between two offsets."""

    def number(offset: int, size: int) -> int:
        return int.from_bytes(data[offset : offset + size], "little")

    codes = set()
    while (header := data.find(_MAGIC, start, end)) >= 0:
        start = header + 16
        last = min(end, start + number(header + 8, 8))
        while start + _SMALLEST_ENTRY <= last and number(start + 4, 4) >= _SMALLEST_ENTRY:
            flags = number(start + 40, 8)
            suffix = "a" if flags & _ONE_GPU else "f" if flags & _ONE_FAMILY else ""
            if kind := _KINDS.get(number(start, 2)):
                codes.add((kind, number(start + 28, 4), suffix))
            start = min(last, start + number(start + 4, 4) + number(start + 8, 8))
    return codes
