"""The key of an object: a digest of the tools, of the flags that reach them, and of the text.

No mode of ccache covers these by itself. Direct mode misses a new header that is found first. The
preprocessor mode misses nvcc's host pass and its variables, and the programs behind a driver. And
`base_dir` can pick the wrong header through a link.
"""

from __future__ import annotations

import os
from _blake2 import blake2b  # hashlib's own, without the slow start of OpenSSL

from . import journal
from .command import Command
from .files import read_text, scratch, which, write_atomically
from .inputs import Inputs
from .invocation import Invocation

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .rules import Rules

_FORMAT = 2
# A gcc or clang command with a switch of another family is not understood.
_FAMILIES = (
    *("-c", "-f", "-g", "-m", "-O", "-W", "-w", "-M", "-B", "-pthread", "-pipe", "-pedantic"),
    *("-ansi", "-nostd", "-stdlib=", "-shared", "-rdynamic", "--sysroot=", "--param=", "--target="),
)
# These read or write files that no step names.
_WITH_SIDE_FILES = (
    *("-fprofile", "-fauto-profile", "-fbranch-probabilities", "-ftest-coverage", "-coverage"),
    *("-fmodule", "-gsplit-dwarf", "-fdump", "-fstack-usage", "-fcallgraph", "-fopt-info"),
    *("-ftime-", "-fsave-", "-fplugin", "-Wa,", "-Xclang", "-include-pch", "-save-temps", "-keep"),
    *("-time", "-dryrun"),
)
_FOLDER_OPTIONS = ("-isystem", "-iquote", "-idirafter", "-I")  # their effect shows in the text
# So does that of these, which differ between torches and are given to every file of an extension.
_TORCH_MACROS = ("PYBIND11_", "_GLIBCXX_USE_CXX11_ABI", "TORCH_TARGET_VERSION")
_MACROS_IN_OBJECT = ("-g3", "-ggdb3", "-dD", "-debug-info-macro", "-frecord-", "-record-")
_MAP = "-ffile-prefix-map="
_LARGE = 1 << 18


def is_understood(call: Invocation) -> bool:
    """Whether a compile's only result is its object, and its steps name all that it reads."""
    command = call.command
    words = [*command.words, *command.values("-Xcompiler")]
    if command.is_nvcc:
        words += [call.environ.get(f"NVCC_{end}_FLAGS", "") for end in ("PREPEND", "APPEND")]
    flags = " ".join(words).replace("=-", " -").replace(",-", ", -").replace("'", " ").split()
    if any(f"-{flag.lstrip('-')}".startswith(_WITH_SIDE_FILES) for flag in flags if flag[0] == "-"):
        return False
    return command.is_nvcc or all(s.startswith(_FAMILIES) for s in command.values("switch"))


def key_of(call: Invocation, inputs: Inputs, extra: object, rules: Rules) -> str:
    """Return a compile's key. Raises OSError if the compiler does not tell its steps.

    Paths count as the command's prefix maps spell them, so that another folder has the same key.
    """
    maps, path = _prefix_maps(call.command), inputs.environ.get("PATH", "")
    longest_first = sorted(maps, key=lambda pair: -len(pair[0]))
    files, steps = [which(word, path) for word in call.program], []
    listed, programs = inputs.steps(), [*files]
    keeps_macros = any(word.startswith(_MACROS_IN_OBJECT) for step in listed for word in step)
    for step in listed:
        is_in_text = "-E" in step or not call.command.is_nvcc
        step = _without_torch_macros(step) if is_in_text and not keeps_macros else step
        words = [_without_temporary_name(word) for word in _without_folders(step)]
        programs.append(which(words[0], path))
        files += [programs[-1], *(word.rpartition("=")[2] for word in words[1:])]
        text = "\0".join(words)
        for old, new in longest_first:
            text = text.replace(old, new)
        steps.append(text)
    if call.command.is_nvcc and (cuda := rules["cuda"]):
        for folder in (f"{cuda['view']}/include/crt", f"{cuda['view']}/nvvm/libdevice"):
            files += [f"{folder}/{name}" for name in sorted(os.listdir(folder))]
    journal.record("tool", *filter(os.path.isabs, filter(os.path.isfile, dict.fromkeys(programs))))
    contents = [_content(p, rules["home"]) for p in dict.fromkeys(files) if os.path.isfile(p)]
    digest = blake2b(ascii([_FORMAT, extra, steps, sorted(set(contents))]).encode())
    quoted = [(os.fsencode(f'"{old}'), os.fsencode(f'"{new}')) for old, new in reversed(maps)]
    for piece in inputs.pieces:
        line, _, rest = piece.partition(b" ")
        old_and_new = next((pair for pair in quoted if rest.startswith(pair[0])), None)
        digest.update(b"\n# %b %b" % (line, rest.replace(*old_and_new, 1) if old_and_new else rest))
    return digest.hexdigest()


def _prefix_maps(command: Command) -> list[tuple[str, str]]:
    """Return the old and the new prefix of each map. Of two that apply, gcc takes the later."""
    flags = (v.removeprefix(_MAP) for v in command.values("switch", "-Xcompiler") if _MAP in v)
    return [(old, new) for old, _, new in (flag.rpartition("=") for flag in flags) if old[1:]]


def _without_folders(words: list[str]) -> list[str]:
    after = ["", *words]
    return [
        word
        for word, before in zip(words, after, strict=False)
        if before not in _FOLDER_OPTIONS and not word.startswith(_FOLDER_OPTIONS)
    ]


def _without_torch_macros(words: list[str]) -> list[str]:
    joined = "\n".join(words).replace("\n-D\n", "\n-D").split("\n")
    return [
        word for word in joined if not (word[:2] == "-D" and word[2:].startswith(_TORCH_MACROS))
    ]


def _without_temporary_name(word: str) -> str:
    return word.partition(scratch())[0].partition("tmpxft_")[0]


def _content(path: str, home: str) -> str:
    """Return a file's digest. A large file's is kept in the cache until the file changes."""
    status = os.stat(path)
    name = f"{status.st_dev}-{status.st_ino}-{status.st_size}-{status.st_ctime_ns}"
    if status.st_size > _LARGE and len(known := read_text(f"{home}/tools/{name}")) == 64:
        return known
    with open(path, "rb") as file:
        digest = blake2b(file.read(), digest_size=32).hexdigest()
    if status.st_size > _LARGE and os.access(home, os.W_OK):
        os.makedirs(f"{home}/tools", exist_ok=True)
        write_atomically(f"{home}/tools/{name}", digest)
    return digest
