"""Rules for nvcc's architecture flags. A project's own flags are kept or dropped, never edited."""

from __future__ import annotations

from ..command import Argument, Command
from ..fatbin import Code

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..rules import CudaRules

_LTO = ("-dlto", "--dlink-time-opt")


class Entry:
    """One -gencode, or one -arch with its -code, and the device code that nvcc emits for it."""

    def __init__(self, arguments: list[Argument], virtual: str, targets: str) -> None:
        self.arguments, self.virtual = arguments, virtual
        self.codes = _codes(targets or virtual)
        if not targets:  # -arch=sm_80 alone means machine code and PTX
            self.codes += [("compute", n, suffix) for kind, n, suffix in self.codes if kind == "sm"]
        # In arch=compute_100f,code=sm_100 the code is for the family too.
        inherited = "".join(suffix for _, _, suffix in _codes(virtual)[:1])
        self.codes = [(kind, n, suffix or inherited) for kind, n, suffix in self.codes]


def _codes(text: str) -> list[Code]:
    codes = []
    for word in text.split(","):
        kind, _, name = word.strip("[]\"'\\ ").partition("_")
        number = name.rstrip("af")
        if kind in ("sm", "compute", "lto") and number.isdecimal():
            codes.append((kind, int(number), name[len(number) :]))
    return codes


def _entries(command: Command) -> list[Entry]:
    entries = []
    for argument in command.find("-gencode"):
        targets = argument.value.partition("code=")[2]
        virtual = argument.value.partition("arch=")[2].partition(",")[0]
        entries.append(Entry([argument], virtual, targets))
    if archs := command.values("-arch"):
        targets = ",".join(command.values("-code"))
        entries.append(Entry(command.find("-arch", "-code"), archs[-1], targets))
    return entries


def _covers(code: Code, number: int, suffix: str) -> bool:
    """Whether this code covers a requested architecture, as 9.0a does 9.0 and 10.0f does 10.3."""
    if code[2] == "f" and suffix != "a":
        return code[1] // 10 == number // 10 and code[1] <= number
    return code[1] == number and bool(code[2] or not suffix)


def choose_for_compile(command: Command, cuda: CudaRules, source: str) -> None:
    """Set a compile's architecture flags from the project's own and the plan's.

    Flags that this nvcc cannot compile are dropped. With the `archs` setting, so are those for GPUs
    that it does not list, and the missing ones are added. Without it, the plan's are added only if
    none of the project's is left, or if the project took its own from a GPU that is not there.
    """
    entries = _entries(command)
    usable = kept = [entry for entry in entries if _can_compile(entry, cuda)]
    own = [code for entry in entries for code in entry.codes]
    if cuda["overrides_project"]:
        kept = [
            entry
            for entry in usable
            if any(_covers(code, n, s) for code in entry.codes for n, s, _ in cuda["archs"])
        ]
    is_guess = cuda["was_guessed"] and len({number for _, number, _ in own}) == 1
    is_settled = kept and not (cuda["overrides_project"] or is_guess)
    added = [] if is_settled else _missing_codes(kept, _suitable(own, cuda, source))
    if not (kept or added or (kept := usable)):
        command.error = (
            f"it is written for GPU {_format(own)}, which this nvcc does not support. Use another "
            "toolkit or, if its code suits other GPUs, name the oldest with -C torch.min-arch."
        )
    have = [code for entry in kept for code in entry.codes]
    left_out = [arch for arch in cuda["archs"] if arch not in _suitable(own, cuda, source)]
    lacking = [("sm", n, s) for n, s, _ in left_out if not any(_covers(c, n, s) for c in have)]
    if lacking and cuda["overrides_project"]:
        command.warnings.append(
            f"gets no code for {_format(lacking)}, as its own flags are for {_format(own)}"
        )
    flags = _flags(added, _written_for(own, cuda))
    if added and command.compiles_cuda and command.has(*_LTO):
        # nvcc refuses -gencode beside -dlto, and has code=lto_80 for the purpose.
        command.remove(command.switches(*_LTO))
        kept, added = [], _missing_codes([], _suitable(own, cuda, source))
        flags = _flags(_as_lto(added))
    elif any(kind == "lto" for kind, _, _ in own):
        flags = _flags(_as_lto(added))
    _replace(command, entries, kept, flags)
    if entries and (added or kept != entries):
        after = _format([code for entry in kept for code in entry.codes] + added)
        why = "as -C torch.archs asks" if cuda["overrides_project"] else "to follow the plan"
        before = _format(own) or entries[0].virtual
        command.notices.append(f"replaced the architectures {before} with {after}, {why}")
    elif own and set(own) != set(_missing_codes([], cuda["archs"])):
        how = "" if cuda["overrides_project"] else "; -C torch.archs overrides"
        command.notices.append(f"kept its own architectures, {_format(own)}{how}")


def _suitable(own: list[Code], cuda: CudaRules, source: str) -> list[tuple[int, str, bool]]:
    """Return the planned architectures for which a file with these flags may be compiled.

    For any other, the kernels under its `#if __CUDA_ARCH__` could be empty.
    """
    if own and all(suffix for _, _, suffix in own):
        return []
    if not own or cuda["has_minimum"]:
        return cuda["archs"]
    is_one_gone = len({number for _, number, _ in own}) == 1 and own[0][1] not in cuda["supported"]
    if is_one_gone and "__CUDA_ARCH__==" in "".join(source.split()):
        return []
    return [arch for arch in cuda["archs"] if arch[0] >= min(code[1] for code in own)]


def _written_for(own: list[Code], cuda: CudaRules) -> int:
    """Return the one architecture that a file's flags name, if it may rely on that, or else 0."""
    first, *others = {number for _, number, _ in own} or {0}
    return 0 if others or cuda["has_minimum"] or first not in cuda["supported"] else first


def choose_for_device_link(command: Command, objects: set[Code]) -> None:
    """Give a device link the architectures of its objects.

    nvcc silently drops the code of any architecture that the link does not name.
    """
    wanted = sorted({(number, suffix) for kind, number, suffix in objects if kind != "compute"})
    entries = _entries(command)
    kept = [e for e in entries if e.codes and all(code[1:] in wanted for code in e.codes)]
    linked = {code[1:] for entry in kept for code in entry.codes if code[0] != "compute"}
    if command.has(*_LTO) and linked != set(wanted):
        kept, linked = [], set()  # beside -dlto, nvcc takes -arch or -gencode but not both
    added = [("sm", number, suffix) for number, suffix in wanted if (number, suffix) not in linked]
    _replace(command, entries, kept, _flags(added))
    if added or kept != entries:
        flags = " ".join(w for a in command.find("-gencode", "-arch", "-code") for w in a.words)
        command.notices.append(f"gave nvcc -dlink the architectures of its objects: {flags}")


def _can_compile(entry: Entry, cuda: CudaRules) -> bool:
    if entry.virtual == "native":
        return cuda["has_gpu"]  # without one, nvcc would quietly take its oldest
    return all(code[1] in cuda["supported"] for code in entry.codes + _codes(entry.virtual))


def _missing_codes(kept: list[Entry], archs: list[tuple[int, str, bool]]) -> list[Code]:
    """Return the machine code and PTX that `archs` asks for and `kept` does not provide."""
    have = [code for entry in kept for code in entry.codes]
    missing = []
    for number, suffix, ptx in archs:
        kinds = {code[0] for code in have if _covers(code, number, suffix)}
        if not kinds - {"compute"}:
            missing.append(("sm", number, suffix))
        if ptx and not any(code == ("compute", number, suffix) for code in have):
            missing.append(("compute", number, suffix))
    return missing


def _as_lto(codes: list[Code]) -> list[Code]:
    return [("lto" if kind == "sm" else kind, number, suffix) for kind, number, suffix in codes]


def _replace(command: Command, entries: list[Entry], kept: list[Entry], flags: list[str]) -> None:
    command.remove([a for entry in entries if entry not in kept for a in entry.arguments])
    command.append(*flags)


def flags_for(archs: list[tuple[int, str, bool]]) -> list[str]:
    return _flags(_missing_codes([], archs))


def _flags(codes: list[Code], written_for: int = 0) -> list[str]:
    """Return nvcc's flags. Code for a GPU newer than `written_for` is made from that one's PTX."""
    flags = []
    for kind, number, suffix in codes:
        virtual = real = f"{number}{suffix}"
        if 0 < written_for < number:
            virtual, real = str(written_for), str(written_for if kind == "compute" else number)
        flags.append(f"-gencode=arch=compute_{virtual},code={kind}_{real}")
    return list(dict.fromkeys(flags))


def _format(codes: list[Code]) -> str:
    return " ".join(
        f"{number // 10}.{number % 10}{suffix}" + "+PTX" * (("compute", number, suffix) in codes)
        for number, suffix in sorted({code[1:] for code in codes})
    )
