"""GPU architectures, and lists of them in torch's, CMake's and nvcc's spellings."""

from __future__ import annotations

import contextlib
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from ..payload.fit import runs_on


@dataclass(frozen=True, order=True)
class Arch:
    major: int
    minor: int
    suffix: str = ""  # "a": this GPU alone; "f": its family
    ptx: bool = False

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}{self.suffix}{'+PTX' if self.ptx else ''}"

    @property
    def plain(self) -> Arch:
        return Arch(self.major, self.minor)

    @property
    def code(self) -> str:
        return f"{self.major}{self.minor}{self.suffix}"

    @property
    def number(self) -> int:
        return self.major * 10 + self.minor

    @property
    def cmake_names(self) -> list[str]:
        return [f"{self.code}-real", *([f"{self.code}-virtual"] if self.ptx else [])]


@dataclass(frozen=True)
class Group:
    """A word that stands for several architectures: a generation, `native` or `all`."""

    name: str
    ptx: bool = False


# The names mean what they mean in TORCH_CUDA_ARCH_LIST.
GENERATIONS = {
    "kepler": "3.5+PTX",
    "kepler+tesla": "3.7",
    "maxwell": "5.0 5.2+PTX",
    "maxwell+tegra": "5.3",
    "pascal": "6.0 6.1+PTX",
    "volta": "7.0+PTX",
    "volta+tegra": "7.2",
    "turing": "7.5+PTX",
    "ampere": "8.0 8.6+PTX",
    "ampere+tegra": "8.7",
    "ada": "8.9+PTX",
    "hopper": "9.0+PTX",
    "blackwell": "10.0 10.3 12.0 12.1+PTX",
    "blackwell+tegra": "11.0",
    "rubin": "10.7+PTX",
}
_GPUS = {
    "7.0": "v100",
    "7.5": "t4",
    "8.0": "a30 a100 a800",
    "8.6": "a10 a10g a40",
    "8.9": "l4 l20 l40 l40s",
    "9.0": "h20 h100 h200 h800 gh200",
    "10.0": "b100 b200 gb200",
    "10.3": "b300 gb300",
    "12.1": "gb10",
}
_OF_GPU = {name: arch for arch, names in _GPUS.items() for name in names.split()}
_KEYWORDS = ("native", "all", "all-major")
_ALIASES = {"auto": "native", "lovelace": "ada"}

_ARCH = re.compile(
    r"(?:(?P<kind>sm|compute)[_-]?)?(?P<major>[1-9][0-9]?)\.?(?P<minor>[0-9])(?P<suffix>[af]?)"
    r"(?P<form>-real|-virtual|\+ptx)?"
)
_GENCODE_ARCH = re.compile(r"arch=compute_\w+\W+code=")
_NVCC_OPTION = re.compile(
    r"(?<![\w.-])-{0,2}(?:gencode|generate-code|gpu-architecture|arch|code)\b"
)
_SEPARATORS = re.compile(r"""[\s,;:|/\\=\[\](){}"'`\u2018\u2019\u201c\u201d]+""")


def parse_arch(text: str) -> Arch:
    name, plus, ptx_word = text.lower().partition("+")
    match = _ARCH.fullmatch(_OF_GPU.get(name, name) + plus + ptx_word)
    # Without its dot, "12" would read as 1.2, though 12.0 was meant.
    if match is None or int(match["major"]) < 3:
        raise ValueError(f"{text!r} is not a GPU architecture. Write one as 8.0, 90 or sm_90a")
    ptx = match["kind"] == "compute" or match["form"] in ("-virtual", "+ptx")
    return Arch(int(match["major"]), int(match["minor"]), match["suffix"], ptx)


def parse_arch_list(text: str) -> list[Arch | Group]:
    """Split a list into entries. Raises ValueError, naming the entry that is not one."""
    text = re.sub(r"\s*\+\s*", "+", unicodedata.normalize("NFKC", text))
    text = _NVCC_OPTION.sub(" ", _GENCODE_ARCH.sub(" ", text))
    entries = [_parse_entry(word) for word in _SEPARATORS.split(text) if word]
    if not entries:
        raise ValueError("It names no GPU architecture. Write a list as '8.0 9.0+PTX'")
    return entries


def _parse_entry(word: str) -> Arch | Group:
    name = word.lower().removesuffix("+ptx")
    name = _ALIASES.get(name, name)
    if name in GENERATIONS or name in _KEYWORDS:
        return Group(name, word.lower().endswith("+ptx"))
    try:
        return parse_arch(word)
    except ValueError as error:
        names = ", ".join([*_KEYWORDS, *(g.title() for g in GENERATIONS if "+" not in g)])
        raise ValueError(f"{error}, or use a name: {names}, {', '.join(_OF_GPU).upper()}") from None


def generation(name: str) -> list[Arch]:
    return [parse_arch(word) for word in GENERATIONS[name].split()]


def named_archs(text: str) -> list[Arch]:
    """Return the architectures that a list names, up to any `all` or `native`.

    Errors are ignored here. Planning reports them, and expands those words.
    """
    found: list[Arch] = []
    with contextlib.suppress(ValueError, KeyError):
        for entry in parse_arch_list(text):
            found += [entry] if isinstance(entry, Arch) else generation(entry.name)
    return found


def unsupported_gpus(built: Sequence[Arch], gpus: Iterable[Arch]) -> list[Arch]:
    """Return the GPUs that cannot run this device code. With no device code, there are none."""
    names = list(map(str, built))
    return [g for g in gpus if built and not any(runs_on(n, [g.major, g.minor]) for n in names)]


def archs_in(text: str) -> tuple[Arch, ...]:
    """Return the architectures in a tool's output, such as `sm_80 sm_90 compute_90`."""
    words = re.findall(r"(?:sm|compute)_[0-9]+[af]?", _GENCODE_ARCH.sub(" ", text))
    return merge(map(parse_arch, words))


def merge(archs: Iterable[Arch]) -> tuple[Arch, ...]:
    """Sort, and fold repeats into one entry that has PTX if any of them had."""
    with_ptx: dict[Arch, bool] = {}
    for arch in archs:
        key = replace(arch, ptx=False)
        with_ptx[key] = with_ptx.get(key, False) or arch.ptx
    return tuple(replace(arch, ptx=ptx) for arch, ptx in sorted(with_ptx.items()))


def format_archs(archs: Iterable[Arch]) -> str:
    return " ".join(map(str, archs))
