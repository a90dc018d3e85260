"""A gcc, clang or nvcc command line, split into options without losing their spelling."""

from __future__ import annotations

# Every spelling of the options that take a value, and the canonical name of each.
_NAMES = {
    **{name: name for name in ("-I", "-L", "-l", "-D", "-U", "-o", "-x", "-isystem", "-std")},
    **{name: name for name in ("-gencode", "-arch", "-code", "-ccbin", "-Xcompiler", "-Xlinker")},
    "--include-path": "-I",
    "--library-path": "-L",
    "--library": "-l",
    "--define-macro": "-D",
    "--undefine-macro": "-U",
    "--output-file": "-o",
    "--x": "-x",
    "--system-include": "-isystem",
    "--std": "-std",
    "--generate-code": "-gencode",
    "--gpu-architecture": "-arch",
    "--gpu-code": "-code",
    "--compiler-bindir": "-ccbin",
    "--compiler-options": "-Xcompiler",
    "--linker-options": "-Xlinker",
    **dict.fromkeys(("-MF", "--dependency-output"), "-MF"),
    **dict.fromkeys(("-MT", "-MQ", "--dependency-target-name"), "-MT"),
    **dict.fromkeys(("-include", "--pre-include", "-imacros", "-include-pch"), "-include"),
    **dict.fromkeys(("-t", "--threads"), "--threads"),
    "-iquote": "-iquote",
    "-idirafter": "-idirafter",
    # Listed only so that their values are not mistaken for options or input files.
    **dict.fromkeys(("-Xptxas", "--ptxas-options", "-Xnvlink", "--nvlink-options"), "other"),
    **dict.fromkeys(("-Xcudafe", "-Xfatbin", "-Xclang", "-Xassembler", "-Xpreprocessor"), "other"),
}
_JOINED = ("-isystem", "-iquote", "-idirafter", "-I", "-L", "-D", "-U", "-l")
_NVCC_SWITCHES = ("-lineinfo", "-lib", "-link", "-lto", "-ltoir", "-ldir")
_CXX_SUFFIXES = (".cpp", ".cc", ".cxx", ".c++", ".C", ".cu", ".hpp", ".hxx")
_OBJECT_MODES = ("-c", "--compile", "-dc", "--device-c", "-dw", "--device-w")
_TEXT_MODES = ("-E", "--preprocess", "-M", "-MM", "-S", "-fsyntax-only")
_DEVICE_MODES = ("-ptx", "--ptx", "-cubin", "--cubin", "-optix-ir", "--optix-ir", "-ltoir")


class Argument:
    """One option with its value, one switch (named "switch"), or one input file (named "input")."""

    def __init__(self, name: str, value: str, words: list[str]) -> None:
        self.name, self.value, self.words = name, value, words

    def set_value(self, value: str) -> None:
        """Change the value, and keep the option's spelling."""
        last = self.words[-1]
        self.words = [*self.words[:-1], last[: len(last) - len(self.value)] + value]
        self.value = value


class Command:
    """A compiler's arguments, and the notices about the changes that the rules have made."""

    def __init__(self, words: list[str], *, is_nvcc: bool) -> None:
        self.is_nvcc = is_nvcc
        self.arguments = self.parse(words)
        self.notices: list[str] = []
        self.warnings: list[str] = []
        self.error = ""  # why it must not be run
        self.raises_standard = False  # which a source that includes nothing of torch's is spared

    def parse(self, words: list[str]) -> list[Argument]:
        arguments, remaining = [], iter(words)
        for word in remaining:
            option, equals, value = word.partition("=")
            joined = word.startswith(_JOINED) and next(filter(word.startswith, _JOINED))
            has_value = word in _NAMES and (self.is_nvcc or word != "-t")
            if has_value and (following := next(remaining, None)) is not None:
                arguments.append(Argument(_NAMES[word], following, [word, following]))
            elif equals and option in _NAMES:
                arguments.append(Argument(_NAMES[option], value, [word]))
            elif joined and word != joined and not (self.is_nvcc and word in _NVCC_SWITCHES):
                arguments.append(Argument(joined, word[len(joined) :], [word]))
            else:
                arguments.append(Argument("switch" if word[:1] == "-" else "input", word, [word]))
        return arguments

    @property
    def words(self) -> list[str]:
        return [word for argument in self.arguments for word in argument.words]

    def find(self, *names: str) -> list[Argument]:
        return [argument for argument in self.arguments if argument.name in names]

    def values(self, *names: str) -> list[str]:
        return [argument.value for argument in self.find(*names)]

    def switches(self, *values: str) -> list[Argument]:
        return [argument for argument in self.find("switch") if argument.value in values]

    def has(self, *switches: str) -> bool:
        """Whether any of these switches is present."""
        return bool(self.switches(*switches))

    def append(self, *words: str) -> None:
        self.arguments += self.parse(list(words))

    def insert_before(self, argument: Argument, *words: str) -> None:
        index = self.arguments.index(argument)
        self.arguments[index:index] = self.parse(list(words))

    def remove(self, arguments: list[Argument]) -> None:
        self.arguments = [argument for argument in self.arguments if argument not in arguments]

    @property
    def sources(self) -> list[str]:
        inputs = self.values("input")
        if self.find("-x"):
            return inputs
        return [name for name in inputs if name.endswith((*_CXX_SUFFIXES, ".c"))]

    @property
    def output(self) -> str:
        return "".join(self.values("-o")[-1:])

    @property
    def thread_options(self) -> list[Argument]:
        """nvcc's options for how many of its steps run at a time."""
        joined = [a for a in self.find("switch") if a.value.removeprefix("-t").isdecimal()]
        return [*self.find("--threads"), *joined]

    @property
    def compiles_cxx(self) -> bool:
        if languages := self.values("-x"):
            return languages[-1].startswith(("c++", "cu"))
        return any(name.endswith(_CXX_SUFFIXES) for name in self.sources)

    @property
    def compiles_cuda(self) -> bool:
        by_name = any(name.endswith(".cu") for name in self.sources)
        return self.is_nvcc and (self.values("-x")[-1:] == ["cu"] or by_name)

    @property
    def makes_object(self) -> bool:
        return self.has(*_OBJECT_MODES) and not self.takes_one_arch

    @property
    def takes_one_arch(self) -> bool:
        """Whether the output is text or one GPU's code, for which nvcc takes one architecture."""
        return self.has(*_TEXT_MODES, *_DEVICE_MODES)

    @property
    def links(self) -> bool:
        stops_early = self.has(*_OBJECT_MODES, "-fatbin", "--fatbin") or self.takes_one_arch
        return bool(self.find("input")) and not stops_early


def is_inside(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")
