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


def choose_for_compile(command: Command, cuda: CudaRules) -> None:
    """Set a compile's architecture flags from the project's own and the plan's.

    Flags that this nvcc cannot compile are dropped. With the `archs` setting, so are those for GPUs
    that it does not list, and the missing ones are added. Without it, the plan's are added only if
    none of the project's is left. Nothing is added for a project that names only `a` or `f` code.
    """
    entries = _entries(command)
    kept = [entry for entry in entries if _can_compile(entry, cuda)]
    own = [code for entry in kept for code in entry.codes]
    # A project that names only such code as 9.0a cannot be compiled for anything else.
    is_specific = bool(own) and all(suffix for _, _, suffix in own)
    if cuda["overrides_project"]:
        listed = [
            entry
            for entry in kept
            if any(_covers(code, n, s) for code in entry.codes for n, s, _ in cuda["archs"])
        ]
        if is_specific and not listed:
            command.notices.append(f"kept {_format(own)}: the project names no other architecture")
        else:
            kept = listed
    elif own and kept == entries and set(own) != set(_missing_codes([], cuda["archs"])):
        command.notices.append(
            f"kept its own architectures, {_format(own)}; -C torch.archs overrides"
        )
    is_settled = is_specific or (kept and not cuda["overrides_project"])
    added = [] if is_settled else _missing_codes(kept, cuda["archs"])
    if added and command.compiles_cuda and command.has(*_LTO):
        # nvcc refuses -gencode beside -dlto, and has code=lto_80 for the purpose.
        command.remove([a for a in command.find("switch") if a.value in _LTO])
        kept, added = [], _as_lto(_missing_codes([], cuda["archs"]))
    elif any(kind == "lto" for kind, _, _ in own):
        added = _as_lto(added)
    _replace(command, entries, kept, added)
    if entries and (added or kept != entries):
        before = _format([code for entry in entries for code in entry.codes]) or entries[0].virtual
        after = _format([code for entry in kept for code in entry.codes] + added)
        why = (
            "as -C torch.archs asks" if cuda["overrides_project"] else "to suit this machine's nvcc"
        )
        command.notices.append(f"replaced the architectures {before} with {after}, {why}")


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
    _replace(command, entries, kept, added)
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


def _replace(command: Command, entries: list[Entry], kept: list[Entry], added: list[Code]) -> None:
    command.remove([a for entry in entries if entry not in kept for a in entry.arguments])
    command.append(*_flags(added))


def flags_for(archs: list[tuple[int, str, bool]]) -> list[str]:
    return _flags(_missing_codes([], archs))


def _flags(codes: list[Code]) -> list[str]:
    return [f"-gencode=arch=compute_{n}{s},code={kind}_{n}{s}" for kind, n, s in codes]


def _format(codes: list[Code]) -> str:
    return " ".join(
        f"{number // 10}.{number % 10}{suffix}" + "+PTX" * (("compute", number, suffix) in codes)
        for number, suffix in sorted({code[1:] for code in codes})
    )
