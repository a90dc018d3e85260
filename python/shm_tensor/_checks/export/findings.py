"""Compares two checkpoints, and sorts the differences into lost weights and harmless ones."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from .checkpoint import Checkpoint
from .header import Header

_DERIVED = re.compile(
    r"(^|\.)((original_)?inv_freq|(cos|sin)_cached|position_ids|masked_bias|causal_mask)$"
)
_MASK = re.compile(r"(^|\.)(attn|attention)\.bias$")
_VOCABULARY = re.compile(
    r"(^|\.)(lm_head(\.decoder)?|embed_out|output_layer|predictions\.decoder|vocab_projector"
    r"|embed_tokens|embed_in|wte|word_embeddings|tok_embeddings|shared)\.weight$"
)
_SHARED_BY_DESIGN = re.compile(r"(en|de)coder\.embed_tokens\.weight$")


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

    matched, spared = set(), set()
    for name, header in source.tensors.items():
        exported = added + name if added + name in export.tensors else name.removeprefix(dropped)
        if exported in export.tensors:
            matched.add(exported)
            yield from _changes(name, header, export.tensors[exported])
        elif note := _harmless(name, header, "only in the source", export, source):
            spared.add(name)
            yield note
        else:
            yield Finding(
                "failure", "missing", name, _describe_missing(name, header, source, export)
            )
    for name, header in export.tensors.items():
        if name not in matched:
            note = _harmless(name, header, "only in the export", source, export)
            yield note or Finding("warning", "unexpected", name, _describe(header))
        if export.index and name not in export.index:
            yield Finding(
                "warning", "unindexed", name, f"is in {header.file}, but not in the index"
            )
    for name, file in export.dangling().items():
        is_needless = name in spared or is_derived(name, source.tensors.get(name))
        detail = f"the index places it in {file}, which does not provide it"
        yield Finding("note" if is_needless else "failure", "dangling", name, detail)


def _base_prefix(bare: Checkpoint, full: Checkpoint) -> str:
    """Returns the prefix under which `full`, a model with a head, keeps the tensors of `bare`."""
    model_type = (full.config or {}).get("model_type", "model")
    for prefix in ("model.", "transformer.", f"{model_type}."):
        if not any(name.startswith(prefix) for name in bare.tensors) and any(
            prefix + name in full.tensors for name in bare.tensors
        ):
            return prefix
    return ""


def _changes(name: str, before: Header, after: Header) -> Iterator[Finding]:
    if before.shape != after.shape:
        detail = f"{list(before.shape)} became {list(after.shape)}"
        yield Finding("note" if is_derived(name, before) else "failure", "reshaped", name, detail)
    if before.dtype != after.dtype:
        yield Finding("note", "dtype", name, f"{before.dtype} became {after.dtype}")


def _harmless(
    name: str, header: Header, where: str, lacking: Checkpoint, holding: Checkpoint
) -> Finding | None:
    """Returns a note if `lacking` does not need this tensor, as it is derived or tied."""
    if is_derived(name, header):
        return Finding("note", "derived", name, f"{where}; the model computes it")
    twins = [lacking.metadata.get(name, "")]
    if _SHARED_BY_DESIGN.search(name):
        twins.append(_SHARED_BY_DESIGN.sub("shared.weight", name))
    if _VOCABULARY.search(name) and _ties_embeddings(lacking, holding):
        twins += filter(_VOCABULARY.search, lacking.tensors)
    for twin in twins:
        if twin in lacking.tensors and lacking.tensors[twin].shape == header.shape:
            return Finding("note", "tied", name, f"{where}; tied to {twin}")
    return None


def _ties_embeddings(*checkpoints: Checkpoint) -> bool:
    """Whether the configs tie the output layer to the embedding. The shapes cannot tell."""
    verdicts = []
    for config in filter(None, (checkpoint.config for checkpoint in checkpoints)):
        text = config.get("text_config")
        settings = {**text, **config} if isinstance(text, dict) else config
        # transformers leaves the key out when it is true.
        verdicts.append(settings.get("tie_word_embeddings", True) is True)
    return bool(verdicts) and all(verdicts)


def _describe_missing(name: str, header: Header, source: Checkpoint, export: Checkpoint) -> str:
    detail = f"{_describe(header)} of the source"
    if _VOCABULARY.search(name) and not (source.config or export.config):
        return f"{detail}; if it is tied, put the model's config.json beside the weights"
    return detail


def _describe(header: Header) -> str:
    return f"{header.dtype} {list(header.shape)} in {header.file}"
