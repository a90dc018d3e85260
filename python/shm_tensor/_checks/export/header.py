"""Reads one safetensors file, and validates its header.

The safetensors library maps the whole file to do so, which fails under a memory limit.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

LARGEST_HEADER_BYTES = 100_000_000  # The format's own limit.
DTYPE_BITS = {
    "F4": 4,
    **dict.fromkeys(("F6_E2M3", "F6_E3M2"), 6),
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E5M2", "F8_E4M3", "F8_E8M0"), 8),
    **dict.fromkeys(("F8_E4M3FNUZ", "F8_E5M2FNUZ"), 8),
    **dict.fromkeys(("I16", "U16", "F16", "BF16"), 16),
    **dict.fromkeys(("I32", "U32", "F32"), 32),
    **dict.fromkeys(("I64", "U64", "F64", "C64"), 64),
}
_PIECE_BYTES = 1 << 20
_METADATA = "__metadata__"
_FIELDS = ("dtype", "shape", "data_offsets")


@dataclass(frozen=True)
class Header:
    """What a file's header says of one tensor."""

    shape: tuple[int, ...]
    dtype: str
    file: str
    offsets: tuple[int, int]

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)} in {self.file}"


class Damaged(Exception):
    """A file is not a complete safetensors file. Its args are a finding's kind and detail."""


def read_header(path: Path, file: str = "") -> tuple[dict[str, Header], dict[str, str]]:
    """Returns the tensors, marked as lying in `file`, and the metadata. Raises Damaged."""
    if not path.is_file():  # Opening a FIFO would wait for its writer.
        raise Damaged("absent", "there is no such file")
    size = path.stat().st_size
    with path.open("rb") as stream:
        start = stream.read(8)
        length = int.from_bytes(start, "little")
        if start == b"version ":
            raise Damaged("unreadable", "is a Git LFS pointer; run git lfs pull")
        if size >= 8 and length > LARGEST_HEADER_BYTES:
            raise Damaged("unreadable", f"is not safetensors (a header of {length:,} bytes)")
        if size < 8 + length:
            raise Damaged("truncated", f"ends inside its header, after {size:,} bytes")
        try:
            tensors, metadata = _parse(stream.read(length).decode(), file)
            whole = 8 + length + _data_bytes(tensors)
        except (ValueError, RecursionError) as error:
            raise Damaged("unreadable", f"is not safetensors ({error})") from None
    if size < whole:
        raise Damaged("truncated", f"has {size:,} of {whole:,} bytes")
    if size > whole:
        raise Damaged("unreadable", f"is not safetensors ({size - whole:,} bytes follow its data)")
    return tensors, metadata


def read_values(path: Path, header: Header) -> Iterator[bytes]:
    """Yields the bytes of one tensor, a piece at a time."""
    start, end = header.offsets
    with path.open("rb") as stream:
        stream.seek(8 + int.from_bytes(stream.read(8), "little") + start)
        for offset in range(start, end, _PIECE_BYTES):
            yield stream.read(min(_PIECE_BYTES, end - offset))


def _parse(text: str, file: str) -> tuple[dict[str, Header], dict[str, str]]:
    pairs = json.loads(
        text,
        object_pairs_hook=tuple,  # A dict would hide a repeated key.
        parse_constant=int,  # Refuses NaN and Infinity, which are not JSON.
        parse_int=lambda digits: -1 if digits.startswith("-") else int(digits),  # Also -0.
    )
    if not isinstance(pairs, tuple):
        raise ValueError("its header is not a JSON object")
    tensors = {
        _text(name): _tensor(name, entry, file) for name, entry in pairs if name != _METADATA
    }
    metadata, *repeated = [entry for name, entry in pairs if name == _METADATA] or [None]
    if repeated or not isinstance(metadata, tuple | None):
        raise ValueError(f"{_METADATA} is not one JSON object")
    return tensors, {_text(key): _text(value) for key, value in metadata or ()}


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{_METADATA} holds something other than text")
    return value.encode().decode()  # Refuses half of a surrogate pair.


def _tensor(name: str, entry: object, file: str) -> Header:
    fields = [pair for pair in entry if pair[0] in _FIELDS] if isinstance(entry, tuple) else []
    if sorted(key for key, _ in fields) != sorted(_FIELDS):
        raise ValueError(f"{name} needs one each of {', '.join(_FIELDS)}")
    dtype, shape, offsets = map(dict(fields).__getitem__, _FIELDS)
    if not isinstance(dtype, str) or dtype not in DTYPE_BITS:
        raise ValueError(f"{name} has an unknown dtype")
    if not (_are_sizes(shape) and _are_sizes(offsets) and len(offsets) == 2):
        raise ValueError(f"{name} has a malformed shape or data_offsets")
    return Header(tuple(shape), dtype, file, (offsets[0], offsets[1]))


def _are_sizes(value: object) -> bool:
    return isinstance(value, list) and all(type(n) is int and 0 <= n < 2**64 for n in value)


def _data_bytes(tensors: dict[str, Header]) -> int:
    """Returns the length of the data, which the tensors must fill with no gap or overlap."""
    end = 0
    for name, header in sorted(tensors.items(), key=lambda item: item[1].offsets):
        if header.offsets[0] != end:
            raise ValueError(f"{name} starts at byte {header.offsets[0]:,} instead of {end:,}")
        bits = 1
        for factor in (*header.shape, DTYPE_BITS[header.dtype]):
            if (bits := bits * factor) >= 2**64:
                raise ValueError(f"{name} is impossibly large")
        if bits != 8 * (header.offsets[1] - end):
            raise ValueError(f"the data_offsets of {name} do not fit its shape and dtype")
        end = header.offsets[1]
    return end
