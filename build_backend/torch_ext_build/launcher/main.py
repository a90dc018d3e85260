"""The launcher's entry point: rewrites one compiler command and runs it."""

from __future__ import annotations

import os
import sys

from . import fatbin, journal
from .command import Command, is_inside
from .invocation import Invocation, exec_compiler, expand_response_files
from .rewrite import rewrite
from .rewrite.headers import TARGET_VERSION_MACRO
from .rewrite.libraries import links_torch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .rules import Rules

LAUNCHER_VARIABLE = "_TORCH_EXT_BUILD_LAUNCHER"  # the folder of this build's launcher
SOURCE_VARIABLE = "_TORCH_EXT_BUILD_SOURCE"
# Set for ccache: the descriptor of a file that describes the real compile.
MISS_VARIABLE = "_TORCH_EXT_BUILD_MISS"
CACHE_KEY_VARIABLES = ("CCACHE_EXTRAFILES", "SCCACHE_EXTRAFILES")
_NESTED_VARIABLE = "_TORCH_EXT_BUILD_NESTED"
_CMAKE_PROBE_FOLDERS = ("/CompilerIdC", "/CMakeFiles/CMakeScratch", "/CMakeFiles/CMakeTmp")


class Disk:
    """The real file system, as the `Files` that the rules query."""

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


def _unset_launcher(rules: Rules) -> None:
    """Take the launcher out of the environment, so that the compiler's children bypass it."""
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
    """Record a command's notices, outputs and inputs in the journal."""
    for notice in command.notices:
        journal.record("notice", notice)
    if command.makes_object or command.links:
        journal.record("compiled", "")
    if command.links and links_torch(command):
        journal.record("module", os.path.basename(command.output))
    for macro in command.values("-D"):
        if macro.startswith(f"{TARGET_VERSION_MACRO}="):
            journal.record("stable", macro.partition("=")[2])
    if Disk.source_root:
        _report_inputs(command, Disk.source_root)


def _report_inputs(command: Command, root: str) -> None:
    """Record the include folders and libraries outside the project, for the wheel cache."""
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


def _is_probe() -> bool:
    """Whether CMake is testing the compiler, as against building the project."""
    return any(name in os.getcwd() for name in _CMAKE_PROBE_FOLDERS)


def _rewritten(rules: Rules, program: list[str], given: list[str]) -> Invocation:
    """Return a command as the rules rewrite it, and record it in the journal."""
    is_nvcc = os.path.basename(program[0]) == "nvcc"
    if is_nvcc and rules["cuda"]:
        program = [rules["cuda"]["nvcc"]]
    words = expand_response_files(given)
    command = rewrite(_for_probe(rules) if _is_probe() else rules, words, Disk(), is_nvcc=is_nvcc)
    if not _is_probe():
        _report(command)
    return Invocation(program, command, given if command.words == words else None)


def _is_job(command: Command) -> bool:
    """Whether a command is a real compile or link that can safely be run again."""
    compiles = command.makes_object and bool(command.sources)
    reads_files = not command.has("-") and all(map(os.path.isfile, command.sources))
    return (compiles or (command.links and bool(command.output))) and reads_files


def main(rules: Rules) -> None:
    """Rewrite and run one command. This never returns.

    The arguments are a count, that many words that name the compiler, and the compiler's arguments.
    """
    count, *words = sys.argv[1:]
    if MISS_VARIABLE in os.environ:
        from . import ccache, process

        process.exit_like(ccache.on_miss(rules))
    is_nested = _NESTED_VARIABLE in os.environ
    _unset_launcher(rules)
    if is_nested:
        exec_compiler(words)
    call = _rewritten(rules, words[: int(count)], words[int(count) :])
    if _is_probe() or not _is_job(call.command):
        exec_compiler(call.argv())
    from . import compiling, process

    if os.isatty(2) and not call.command.is_nvcc and os.environ.get("TERM") != "dumb":
        # The compiler's messages pass through a file, where it would not colour them.
        call.command.insert_before(call.command.arguments[0], "-fdiagnostics-color=always")
    process.exit_like(compiling.run(call, rules))
