"""Chooses the GPU architectures to compile for. Pure functions of the facts and the settings."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from .._util.errors import BuildError
from .archs import GENERATIONS, Arch, Group, format_archs, generation, merge, parse_arch_list
from .facts import Sourced, Toolkit
from .settings import Settings

# Tells a real but old architecture, which min-arch may drop, from a typing error.
_KNOWN_ARCHS = {arch.plain for name in GENERATIONS for arch in generation(name)} | {Arch(6, 2)}


@dataclass(frozen=True)
class ArchChoice:
    archs: tuple[Arch, ...]  # empty if no default fits
    reason: str
    notices: tuple[str, ...] = ()


def choose_archs(
    settings: Settings, toolkit: Toolkit, gpus: Sequence[Arch], torch_archs: Sequence[Arch]
) -> ArchChoice:
    """Return the architectures asked for, or else the visible GPUs', or else torch's own.

    A default list is trimmed to what nvcc supports. A list that the user gave is an error instead.
    """
    if settings.archs is not None:
        return _requested_archs(settings.archs, settings.min_arch, toolkit, gpus)
    if gpus:
        reason, wanted = "the visible GPUs", _for_gpus(gpus, toolkit)
    else:
        reason, wanted = "torch's own list, as no GPU is visible", list(torch_archs)
    kept, notices = _apply_minimum(wanted, settings.min_arch)
    usable = [arch for arch in kept if toolkit.supports(arch)]
    if unsupported := [arch for arch in kept if arch not in usable]:
        notices.append(
            f"left out {format_archs(unsupported)}: nvcc {toolkit.version} cannot compile for it"
        )
    if usable and any(arch.ptx for arch in unsupported):
        usable.append(replace(max(usable), ptx=True))
    return ArchChoice(merge(usable), reason, tuple(notices))


def _requested_archs(
    asked: Sourced[str], minimum: Sourced[Arch] | None, toolkit: Toolkit, gpus: Sequence[Arch]
) -> ArchChoice:
    """Return the architectures in the user's list, or raise if any cannot be compiled."""
    valid = f"nvcc {toolkit.version} compiles for: {format_archs(toolkit.all_archs)}"
    try:
        entries = parse_arch_list(asked.value)
    except ValueError as error:
        raise BuildError(
            f"bad value {asked.value!r} for {asked.source}. {error}. {valid}"
        ) from None
    wanted = merge(arch for entry in entries for arch in _expand(entry, asked, toolkit, gpus))
    for arch in wanted:
        if arch.plain not in _KNOWN_ARCHS and arch.plain not in toolkit.archs:
            raise BuildError(f"unknown GPU architecture {arch} in {asked.source}. {valid}")
    kept, notices = _apply_minimum(wanted, minimum)
    if minimum and not kept:
        raise BuildError(
            f"{asked.source} asks only for {format_archs(wanted)}, but this project needs "
            f"{minimum.value} or newer ({minimum.source}). Add such an architecture to the list."
        )
    if unsupported := [arch for arch in kept if not toolkit.supports(arch)]:
        raise BuildError(
            f"{asked.source} asks for {format_archs(unsupported)}, which this nvcc cannot compile "
            f"for. Remove it from the list or use another toolkit. {valid}"
        )
    families = {arch.plain for arch in kept if arch.suffix == "f"}
    if both := [arch.plain for arch in kept if not arch.suffix and arch.plain in families]:
        raise BuildError(
            f"{asked.source} asks for {both[0]} and {both[0]}f, which nvcc cannot combine. "
            "Keep one of them."
        )
    return ArchChoice(merge(kept), asked.source, tuple(notices))


def _expand(
    entry: Arch | Group, asked: Sourced[str], toolkit: Toolkit, gpus: Sequence[Arch]
) -> list[Arch]:
    """Return the architectures for one entry, which may be a generation, `native` or `all`."""
    if isinstance(entry, Arch):
        return [entry]
    ptx = entry.ptx
    if entry.name == "native":
        if not gpus:
            raise BuildError(
                f"{asked.source} says 'native', but no GPU is visible. "
                "Name the architectures instead, for example '8.0 9.0+PTX'."
            )
        members = _for_gpus(gpus, toolkit)
    elif entry.name in GENERATIONS:
        whole = generation(entry.name)
        members = [arch for arch in whole if toolkit.supports(arch)] or whole
        ptx = ptx or whole[-1].ptx
    else:
        oldest = toolkit.archs[0]
        members = [a for a in toolkit.archs if entry.name == "all" or a.minor == 0 or a == oldest]
        ptx = True
    return [*members, replace(max(members), ptx=True)] if ptx else members


def _for_gpus(gpus: Sequence[Arch], toolkit: Toolkit) -> list[Arch]:
    """Return an architecture for each GPU. One too new for nvcc gets the newest older PTX."""
    chosen = []
    for gpu in gpus:
        older = [arch for arch in toolkit.archs if arch < gpu]
        chosen.append(gpu if gpu in toolkit.archs or not older else replace(max(older), ptx=True))
    return chosen


def _apply_minimum(
    archs: Sequence[Arch], minimum: Sourced[Arch] | None
) -> tuple[list[Arch], list[str]]:
    """Return the architectures that min-arch allows, and a notice of any that it drops."""
    low = [arch for arch in archs if minimum and arch.plain < minimum.value.plain]
    if not (minimum and low):
        return list(archs), []
    notice = f"left out {format_archs(low)}: the project needs {minimum.value} ({minimum.source})"
    return [arch for arch in archs if arch not in low], [notice]
