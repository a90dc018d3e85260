"""Compares two checkpoints, and sorts the differences into lost weights and harmless ones."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from .checkpoint import Checkpoint
from .header import Header
from .quantised import WIDE_FLOATS, dequantised
from .ties import HEAD, find_twin, wrong_tie

_DERIVED = re.compile(
    r"(^|\.)((original_)?inv_freq|(cos|sin)_cached|position_ids|masked_bias|causal_mask)$"
)
_MASK = re.compile(r"(^|\.)(attn|attention)\.bias$")
_HOW_TO_TIE = "; only a copy of the embedding may be left out, with tie_word_embeddings true"


@dataclass(frozen=True)
class Finding:
    level: Literal["failure", "warning", "note"]
    kind: str
    name: str
    detail: str


def is_derived(name: str, header: Header | None) -> bool:
    """Whether the model computes this buffer by itself."""
    # GPT-2 calls its causal mask a bias. A learned bias has one dimension.
    is_mask = header is not None and len(header.shape) == 4 and _MASK.search(name)
    return bool(is_mask or _DERIVED.search(name))


def compare(source: Checkpoint, export: Checkpoint) -> Iterator[Finding]:
    for file, (kind, detail) in export.damage.items():
        yield Finding("failure", kind, file, detail)
    added, dropped = _base_prefix(source, export), _base_prefix(export, source)
    if prefix := added or dropped:
        detail = f"the export {'adds' if added else 'drops'} it; transformers loads either form"
        yield Finding("note", "prefix", prefix, detail)
    if why := wrong_tie(source, export):
        yield Finding("failure", "config", "config.json", why)

    def counterpart(name: str) -> str:
        return added + name if added + name in export.tensors else name.removeprefix(dropped)

    expected, matched, spared = dict(source.tensors), set(), set()
    for name, (plain, shape, scales) in dequantised(source).items():
        if (after := export.tensors.get(counterpart(plain))) and after.dtype in WIDE_FLOATS:
            # A flattened weight gives only its size.
            shape = after.shape if shape == (math.prod(after.shape),) else shape
            expected[plain] = replace(expected.pop(name), shape=shape, dtype=after.dtype)
            spared.update(scales)
            yield Finding("note", "unpacked", name, f"became {after.dtype}, which needs no scales")
    if spared and export.config.get("quantization_config"):
        why = "it has a quantization_config, but weights were dequantised; remove that key"
        yield Finding("failure", "config", "config.json", why)
    was_quantised = source.config.get("quantization_config") and dequantised(export)
    if was_quantised and export.config and not export.config.get("quantization_config"):
        why = "it has no quantization_config, so a loader would ignore the scales; restore that key"
        yield Finding("failure", "config", "config.json", why)
    for name, header in expected.items():
        if (exported := counterpart(name)) in export.tensors:
            matched.add(exported)
            yield from _changes(name, header, export.tensors[exported])
        elif note := _harmless(name, "only in the source", source, export):
            spared.add(name)
            yield note
        elif name not in spared:
            hint = _HOW_TO_TIE if HEAD.search(name) else ""
            yield Finding("failure", "missing", name, f"{header} of the source{hint}")
    for name, header in export.tensors.items():
        if name not in matched:
            note = _harmless(name, "only in the export", export, source)
            yield note or Finding("warning", "unexpected", name, str(header))
        if export.index and name not in export.index and not is_derived(name, header):
            yield Finding("failure", "unindexed", name, f"is in {header.file}, but not indexed")
    for name, file in export.dangling().items():
        is_needless = name in spared or is_derived(name, source.tensors.get(name))
        detail = f"the index places it in {file}, which does not provide it"
        yield Finding("note" if is_needless else "failure", "dangling", name, detail)


def _base_prefix(bare: Checkpoint, full: Checkpoint) -> str:
    """Returns the prefix under which `full`, a model with a head, keeps the tensors of `bare`."""
    model_type = full.config.get("model_type", "model")
    for prefix in ("model.", "transformer.", f"{model_type}."):
        is_bare = not any(name.startswith(prefix) for name in bare.tensors)
        if is_bare and any(prefix + name in full.tensors for name in bare.tensors):
            return prefix
    return ""


def _changes(name: str, before: Header, after: Header) -> Iterator[Finding]:
    is_needless = is_derived(name, before)
    if before.shape != after.shape:
        detail = f"{list(before.shape)} became {list(after.shape)}"
        yield Finding("note" if is_needless else "failure", "reshaped", name, detail)
    if before.dtype != after.dtype:
        # The first letter gives the kind of value: float, integer, bool, complex or exponent.
        names = (h.dtype.replace("BF", "F").replace("F8_E8M0", "E8M0") for h in (before, after))
        old, new = (name[0].replace("U", "I") for name in names)
        detail = f"{before.dtype} became {after.dtype}"
        yield Finding("note" if is_needless or old == new else "failure", "dtype", name, detail)


def _harmless(name: str, where: str, holding: Checkpoint, lacking: Checkpoint) -> Finding | None:
    """Returns a note if `lacking` does not need this tensor, as it is derived or tied."""
    if is_derived(name, holding.tensors[name]):
        return Finding("note", "derived", name, f"{where}; the model computes it")
    twin = find_twin(name, holding, lacking)
    return Finding("note", "tied", name, f"{where}; tied to {twin}") if twin else None
