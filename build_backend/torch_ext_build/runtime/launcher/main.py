"""Runs one compiler command under the rules: the launcher's only I/O."""

from __future__ import annotations

import os
import sys

from .. import fatbin, journal
from .command import Command, is_inside
from .libraries import links_torch
from .rewrite import rewrite

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .rules import Rules

LAUNCHER_VARIABLE = "_TORCH_EXT_BUILD_LAUNCHER"  # the folder of this build's launcher
SOURCE_VARIABLE = "_TORCH_EXT_BUILD_SOURCE"
CACHE_KEY_VARIABLES = ("CCACHE_EXTRAFILES", "SCCACHE_EXTRAFILES")
_NESTED_VARIABLE = "_TORCH_EXT_BUILD_NESTED"
_CMAKE_PROBE_FOLDERS = ("/CompilerIdC", "/CMakeFiles/CMakeScratch", "/CMakeFiles/CMakeTmp")
_DEEPEST_RESPONSE_FILE = 16
_LONGEST_COMMAND = 100_000  # bytes; Linux always allows 128 KiB


class Disk:
    source_root = os.environ.get(SOURCE_VARIABLE)

    def exists(self, path: str) -> bool:
        return os.path.exists(path)

    def resolve(self, path: str) -> str:
        return os.path.realpath(path)

    def link_target(self, path: str) -> str:
        return os.readlink(path) if os.path.islink(path) else path

    def device_code(self, path: str) -> set[fatbin.Code]:
        if not os.path.isfile(path):
            return set()  # the linker will say so
        with open(path, "rb") as file:
            data = file.read()
        return fatbin.codes_in(data, 0, len(data))


def expand_response_files(words: list[str], depth: int = 0) -> list[str]:
    """Replace gcc's @FILE and nvcc's --options-file with the words in those files."""
    expanded, remaining = [], iter(words)
    for word in remaining:
        given = [word]
        option, _, names = word.partition("=")
        if word in ("-optf", "--options-file"):
            given.append(next(remaining, ""))
            paths = given[1].split(",")
        elif option in ("-optf", "--options-file"):
            paths = names.split(",")
        else:
            paths = [word[1:]] if word[:1] == "@" else []
        try:
            inner = [word for path in paths for word in _words_in(path)]
        except (OSError, ValueError):
            paths = []  # the compiler will say what is wrong with it
        readable = paths and depth < _DEEPEST_RESPONSE_FILE
        expanded += expand_response_files(inner, depth + 1) if readable else given
    return expanded


def _words_in(path: str) -> list[str]:
    import shlex

    with open(path, "rb") as file:
        return shlex.split(os.fsdecode(file.read()))


def _as_response_file(words: list[str], *, is_nvcc: bool) -> list[str]:
    """Move the words into a file in memory, which is gone when the compiler ends."""
    quoted = ('"' + word.replace("\\", "\\\\").replace('"', '\\"') + '"\n' for word in words)
    descriptor = os.memfd_create("arguments", 0)
    with open(descriptor, "wb", closefd=False) as file:
        file.write(os.fsencode("".join(quoted)))
    path = f"/proc/{os.getpid()}/fd/{descriptor}"
    return ["--options-file", path] if is_nvcc else [f"@{path}"]


def _leave_the_launcher(rules: Rules) -> None:
    """Change the environment so that what the compiler starts is not rewritten again."""
    os.environ[_NESTED_VARIABLE] = "1"
    os.environ.pop(LAUNCHER_VARIABLE, None)
    for name in ("PATH", *CACHE_KEY_VARIABLES):
        entries = os.environ.pop(name, "").split(":")
        if kept := ":".join(e for e in entries if not is_inside(e, rules["shim_root"])):
            os.environ[name] = kept


def _for_probe(rules: Rules) -> Rules:
    """Return the rules for CMake's tests of a compiler, for which one architecture is enough."""
    if not (cuda := rules["cuda"]):
        return rules
    # CMake links CUDA targets with the host compiler that it sees here, so let it see the shim.
    host = os.environ.get("CUDAHOSTCXX", cuda["host_compiler"])
    cuda = {**cuda, "archs": cuda["archs"][:1], "overrides_project": False, "host_compiler": host}
    return {**rules, "cuda": cuda}


def _report(command: Command) -> None:
    for notice in command.notices:
        journal.record("notice", notice)
    if command.makes_object or command.links:
        journal.record("compiled", "")
    if command.links and links_torch(command):
        journal.record("module", os.path.basename("".join(command.values("-o")[-1:])))
    if Disk.source_root:
        _report_inputs(command, Disk.source_root)


def _report_inputs(command: Command, root: str) -> None:
    """Report the headers' folders and the libraries outside the project, for the wheel cache."""
    folders = [*command.values("-I", "-isystem"), *map(os.path.dirname, command.sources)]
    files = [
        os.path.join(folder, f"lib{name}{suffix}")
        for folder in command.values("-L")
        for name in command.values("-l")
        for suffix in (".so", ".a")
    ]
    if any(word.endswith(("-march=native", "-mcpu=native")) for word in command.words):
        files.append("/proc/cpuinfo")
    for kind, paths in (("folder", folders), ("file", [*files, *command.values("input")])):
        for path in dict.fromkeys(map(os.path.abspath, paths)):
            if not is_inside(path, root) and os.path.exists(path):
                journal.record(kind, path)


def _planned(rules: Rules, program: list[str], given: list[str]) -> list[str]:
    is_nvcc = os.path.basename(program[0]) == "nvcc"
    if is_nvcc and rules["cuda"]:
        program = [rules["cuda"]["nvcc"]]
    is_probe = any(name in os.getcwd() for name in _CMAKE_PROBE_FOLDERS)
    words = expand_response_files(given)
    command = rewrite(_for_probe(rules) if is_probe else rules, words, Disk(), is_nvcc=is_nvcc)
    if not is_probe:
        _report(command)
    if command.words != words:
        is_long = sum(len(word) + 1 for word in command.words) > _LONGEST_COMMAND
        given = _as_response_file(command.words, is_nvcc=is_nvcc) if is_long else command.words
    if rules["compiler_cache"] and command.makes_object and not is_probe:
        # Without a base folder, ccache misses every source generated in a temporary folder.
        os.environ.setdefault("CCACHE_BASEDIR", os.getcwd())
        if rules["compiler_cache"].endswith("sccache") and "TMPDIR" in os.environ:
            # Its server would outlive the build's own temporary folder.
            os.environ["TMPDIR"] = os.environ["TMPDIR"].partition("/torch-ext-build-")[0]
        program = [rules["compiler_cache"], *program]
    return [*program, *given]


def main(rules: Rules) -> None:
    """Become the compiler. Arguments: how many words name it, those words, and its own."""
    count, *words = sys.argv[1:]
    is_nested = _NESTED_VARIABLE in os.environ
    _leave_the_launcher(rules)
    if not is_nested:
        words = _planned(rules, words[: int(count)], words[int(count) :])
    try:
        os.execvp(words[0], words)
    except OSError as error:
        sys.exit(f"{words[0]}: error: cannot run this compiler: {error.strerror}")
