"""Works out what a quantised weight becomes when it is dequantised."""

import json
import re

from .checkpoint import Checkpoint
from .header import DTYPE_BITS, Header

WIDE_FLOATS = ("F16", "BF16", "F32", "F64")
_SCALE = re.compile(
    r"(.+?)(\.weight|\.input|\.activation|\.[kv])?[._]"
    r"(scales?(_inv|_2)?|global_scale|zero_point|qzeros|g_idx|shape|SCB|format"
    r"|(nested_)?(absmax|quant_map)|quant_state\.\w+)"
)
_PACKED = re.compile(r"(.+?)(\.qweight|\.weight_packed|_blocks|\.weight)?")


def dequantised(source: Checkpoint) -> dict[str, tuple[str, tuple[int, ...], list[str]]]:
    """Maps each quantised weight to its plain name, its plain shape and its scales."""
    scales: dict[str, list[str]] = {}
    for match in filter(None, map(_SCALE.fullmatch, source.tensors)):
        scales.setdefault(match[1], []).append(match[0])
    settings = json.dumps(source.config.get("quantization_config"))
    weights = {}
    for match in filter(None, map(_PACKED.fullmatch, source.tensors)):
        name, (stem, suffix), header = match[0], match.groups(), source.tensors[match[0]]
        if stem in scales and header.dtype not in WIDE_FLOATS and len(header.shape) > 1:
            plain = stem if suffix in (None, "_blocks") else f"{stem}.weight"
            cache = [f"{stem.rpartition('.')[0]}.{part}_scale" for part in "kv"]
            scales[stem] += source.shaped(cache, ()) + source.shaped(cache, (1,))
            weights[name] = (plain, _unpacked_shape(header, suffix, settings), scales[stem])
    return weights


def _unpacked_shape(header: Header, suffix: str | None, settings: str) -> tuple[int, ...]:
    bits = min(map(int, re.findall(r'[_"]bits?": ([1-8])\b', settings)), default=4)
    *outer, rows, columns = header.shape
    width = DTYPE_BITS[header.dtype] if header.dtype in ("U8", "I32") else bits
    if suffix == "_blocks":  # MXFP4: [..., outputs, groups, bytes] to [..., inputs, outputs].
        return (*outer[:-1], rows * columns * 2, *outer[-1:])
    if suffix == ".qweight":  # Transposed. AWQ packs the outputs, and GPTQ the inputs.
        is_awq = '"awq"' in settings
        return (columns * width // bits, rows) if is_awq else (columns, rows * width // bits)
    # bitsandbytes flattens a 4-bit weight into one column.
    return (rows * 2,) if columns == 1 and width == 8 else (*outer, rows, columns * width // bits)
