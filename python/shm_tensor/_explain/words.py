"""Formats counts, times, sizes and operations for people."""

from collections.abc import Iterable, Sequence

from .records import SECOND, Operation

_ITEMS_SHOWN = 4


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def some(items: Sequence[str]) -> str:
    """Lists the first few items, and counts the rest."""
    rest = len(items) - _ITEMS_SHOWN
    return ", ".join(items[:_ITEMS_SHOWN]) + (f" and {rest} more" if rest > 0 else "")


def format_ranks(ranks: Iterable[int]) -> str:
    """Returns "rank 3", or "ranks 0-2, 5", or the first few and a count of the rest."""
    ordered = sorted(set(ranks))
    spans: list[list[int]] = []
    for rank in ordered:
        if spans and spans[-1][1] == rank - 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    shown = spans[:_ITEMS_SHOWN]
    text = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in shown)
    if rest := sum(last - first + 1 for first, last in spans[_ITEMS_SHOWN:]):
        text += f" and {rest} more"
    return f"rank {text}" if len(ordered) == 1 else f"ranks {text}"


def format_duration(nanoseconds: int) -> str:
    seconds = max(nanoseconds, 0) / SECOND
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


def format_size(size: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >> shift:
            return f"{size / (1 << shift):.4g} {unit}"
    return f"{size} B"


def subject(op: Operation) -> str:
    """Returns what an operation carries: its label, or else its tag."""
    return op.label or ("the connection" if op.tag is None else f"tag {op.tag}")


def capitalized(text: str) -> str:
    return text[:1].upper() + text[1:]
