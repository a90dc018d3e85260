"""Decides whether a loader restores a tensor from the one that it is tied to."""

import json
import re
from typing import Any

from .checkpoint import Checkpoint

HEAD = re.compile(
    r"(^|\.)(lm_head(\.decoder)?|(embed|proj)_out|output_layer|predictions\.decoder"
    r"|vocab_projector)\.weight$|^(output|head)\.weight$"
)
_EMBEDDING = re.compile(
    r"(^|\.)(embed_(tokens|in)|wte|((word|tok)_|backbone\.|rwkv\.)embeddings?|shared)\.weight$"
)
_SHARED_BY_DESIGN = re.compile(r"(en|de)coder\.embed_tokens\.weight$")
# A model type that is not listed has to say that it ties.
_TIED_BY_DEFAULT = re.compile(
    r"m?bart|(al|distil|modern)?bert|(xlm-)?roberta|bloom|cohere2?|deberta-v2|electra|falcon"
    r"|gemma(2|3|3_text)?|gpt(2|_neo|_bigcode)|mpt|opt|starcoder2|t5|whisper"
)


def find_twin(name: str, holding: Checkpoint, lacking: Checkpoint) -> str | None:
    """Returns the tensor of `lacking` from which a loader restores `name` of `holding`."""
    (heads, embeddings), (kept_heads, kept_embeddings) = _vocabulary(holding), _vocabulary(lacking)
    twins = equals = [_SHARED_BY_DESIGN.sub("shared.weight", name)]
    # Weights that were untied may have come to differ in training, however they began.
    is_tied = _ties(lacking.config or holding.config) and _ties(holding.config) is not False
    if name in heads + embeddings and is_tied:
        others = kept_embeddings if name in heads else kept_heads
        twins = [*twins, *others, *filter(_SHARED_BY_DESIGN.search, kept_embeddings)]
        equals = heads + embeddings
    elif name in lacking.metadata and not (name in heads + embeddings and lacking.config):
        twins = equals = [lacking.metadata[name]]
    twins = lacking.shaped(twins, holding.tensors[name].shape)
    return twins[0] if twins and holding.are_equal(name, *equals) else None


def wrong_tie(source: Checkpoint, export: Checkpoint) -> str | None:
    """Says how the export's config would lose the head, if it differs from the source's."""
    before, after = _ties(source.config), _ties(export.config or source.config)
    heads, embeddings = _vocabulary(export)
    if after and not before and not all(export.are_equal(head, *embeddings) for head in heads):
        return "it ties the head to an embedding that differs; set tie_word_embeddings to false"
    is_untied = not after and before not in (after, False)
    if is_untied and bool(heads) != bool(embeddings) and not all(_vocabulary(source)):
        return "it does not tie the head, which is not stored; set tie_word_embeddings to true"
    if (before, bool(after)) in ((False, True), (True, False)) and _has_unknown_names(export):
        return "it changes tie_word_embeddings, and the head is not recognised; restore that key"
    return None


def _has_unknown_names(checkpoint: Checkpoint) -> bool:
    """Whether the head or the embedding may be there under a name that is not recognised."""
    heads, embeddings = _vocabulary(checkpoint)
    if not (known := heads + embeddings):
        return True
    alike = checkpoint.shaped(list(checkpoint.tensors), checkpoint.tensors[known[0]].shape)
    return not (heads and embeddings) and len(alike) > len(known)


def _vocabulary(checkpoint: Checkpoint) -> tuple[list[str], ...]:
    """Returns the names of the output layers, and those of the embeddings."""
    return tuple(list(filter(kind.search, checkpoint.tensors)) for kind in (HEAD, _EMBEDDING))


def _ties(config: dict[str, Any]) -> bool | None:
    """Whether the config ties the head to the embedding, or None if that is not known."""
    if re.search(r'"tie_word_embeddings": (?!true)', json.dumps(config)):  # At any depth.
        return False
    if "tie_word_embeddings" in config or _TIED_BY_DEFAULT.fullmatch(str(config.get("model_type"))):
        return True
    parts = map(config.get, ("text_config", "llm_config", "language_config", "thinker_config"))
    return next((_ties(part) for part in parts if isinstance(part, dict)), None)
