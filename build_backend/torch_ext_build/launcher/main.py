"""The launcher's entry point: rewrites one compiler command and runs it."""

from __future__ import annotations

import os
import sys

from . import (
    LAUNCHER_VARIABLE,
    MACROS_VARIABLE,
    NESTED_VARIABLE,
    REPORT_VARIABLE,
    SOURCE_VARIABLE,
    WORKERS_VARIABLE,
    compiling,
    journal,
    process,
)
from .command import Command, is_inside
from .costs import name_of
from .fatbin import Code, codes_in
from .files import read_text, remove_scratch
from .inputs import Inputs, inputs_of
from .invocation import Invocation, expand_response_files
from .rewrite import rewrite
from .rewrite.headers import TARGET_VERSION_MACRO
from .rewrite.libraries import VERSION_HEADERS, links_torch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .rules import Rules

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

    def text(self, path: str) -> str:
        return read_text(path) if os.path.isfile(path) else ""

    def device_code(self, path: str) -> set[Code]:
        data = os.fsencode(self.text(path))
        return codes_in(data, 0, len(data))


def main(rules: Rules) -> None:
    """Rewrite and run one command. This never returns.

    The arguments are a count, that many words that name the compiler, and the compiler's arguments.
    On a worker they are `step` and its folder.
    """
    process.forward_signals()
    if sys.argv[1] == "step":
        from .workers import serve

        outcome = serve(sys.argv[2], lambda words: _outcome_of(rules, words))
    else:
        outcome = _outcome_of(rules, sys.argv[1:])
    for stream, data in ((sys.stdout, outcome.output), (sys.stderr, outcome.messages)):
        stream.buffer.write(data)
        stream.flush()
    os._exit(outcome.status if outcome.status >= 0 else 128 - outcome.status)


def _outcome_of(rules: Rules, arguments: list[str]) -> process.Outcome:
    count, *words = arguments
    try:
        return _launch(rules, words[: int(count)], words[int(count) :])
    except OSError as error:
        return process.Outcome(1, os.fsencode(f"{words[0]}: error: cannot run it: {error}\n"))
    finally:
        remove_scratch()


def _launch(rules: Rules, program: list[str], given: list[str]) -> process.Outcome:
    is_probe = any(name in os.getcwd() for name in _CMAKE_PROBE_FOLDERS)
    is_nvcc = os.path.basename(program[0]) == "nvcc"
    if is_nvcc and (cuda := rules["cuda"]):
        program = [cuda["nvcc"]]
        rules = {**rules, "cuda": {**cuda, "was_guessed": bool(journal.read("guessed-gpu"))}}
    rules, words = _for_probe(rules) if is_probe else rules, expand_response_files(given)
    if (macros := os.environ.get(MACROS_VARIABLE)) and Command(words, is_nvcc=is_nvcc).sources:
        words = [*words, *(f"-D{name}=1" for name in macros.split())]
    call = Invocation(program, rewrite(rules, words, Disk(), is_nvcc=is_nvcc), _environment())
    is_job, inputs = not is_probe and _is_job(call.command), None
    if is_job and WORKERS_VARIABLE in os.environ and not call.command.links:
        from .workers import submit

        return _reported(submit(call), program[0], call.command)
    if is_job and call.command.raises_standard and not _names_torch(call.command):
        inputs = inputs_of(call)
        if inputs and not _reads_torch(inputs, rules):
            call.command = rewrite({**rules, "standard": 0}, words, Disk(), is_nvcc=is_nvcc)
            inputs = None
    command = call.command
    if command.error:
        return process.Outcome(1, os.fsencode(f"{command.sources[0]}: error: {command.error}\n"))
    call.given = given if command.words == words and not macros else []
    if not is_probe:
        _report(command)
    if not (is_job or call.is_long):
        process.replace_self(call.argv(), call.environ)
    if not is_job:
        return process.run(call.argv(), call.environ)
    if os.isatty(2) and not is_nvcc and os.environ.get("TERM") != "dumb":
        # The compiler's messages pass through a pipe, where it would not colour them.
        command.insert_before(command.arguments[0], "-fdiagnostics-color=always")
    if (outcome := compiling.run(call, rules, inputs)).status and command.sources:
        from .compat import retry  # late, as it is seldom needed

        outcome = retry(call, rules, outcome)
    return _reported(outcome, program[0], command)


def _environment() -> dict[str, str]:
    """Return the compiler's environment, in which its children bypass the launcher."""
    environ = {name: value for name, value in os.environ.items() if name != LAUNCHER_VARIABLE}
    entries = environ.get("PATH", "").split(":")
    path = ":".join(entry for entry in entries if not os.path.exists(f"{entry}/../on-miss"))
    # In another language, gcc's report of a killed compile would not be recognised.
    return {**environ, NESTED_VARIABLE: "1", "PATH": path, "LANGUAGE": "en"}


def _for_probe(rules: Rules) -> Rules:
    """Return the rules for CMake's tests of a compiler, for which one architecture is enough."""
    if not (cuda := rules["cuda"]):
        return rules
    # CMake links CUDA targets with the host compiler that it sees here, so let it see the shim.
    host = os.environ.get("CUDAHOSTCXX", cuda["host_compiler"])
    cuda = {**cuda, "archs": cuda["archs"][:1], "host_compiler": host}
    return {**rules, "cuda": {**cuda, "overrides_project": False, "was_guessed": False}}


def _is_job(command: Command) -> bool:
    """Whether a command is a real compile or link that can safely be run again."""
    compiles = command.makes_object and bool(command.sources)
    reads_files = not command.has("-") and all(map(os.path.isfile, command.sources))
    return (compiles or (command.links and bool(command.output))) and reads_files


def _names_torch(command: Command) -> bool:
    """Whether a source plainly includes torch, which saves asking the preprocessor."""
    text = "\n" + read_text(command.sources[0])
    return any(f"\n#include <{name}/" in text for name in ("torch", "ATen", "c10"))


def _reads_torch(inputs: Inputs, rules: Rules) -> bool:
    folders = {os.path.realpath(folder) for folder in set(map(os.path.dirname, inputs.files))}
    roots = [f"{rules['torch_root']}/include/{name}" for name in ("", "ATen", "c10", "torch")]
    return any(is_inside(f, root) for root in map(os.path.realpath, roots) for f in folders)


def _report(command: Command) -> None:
    """Record in the journal what the backend must know of a command."""
    if command.notices:
        journal.record("correction", *command.notices)
    if command.compiles_cuda:
        journal.record("kernels", *command.sources)
        journal.record("warning", *(f"{name_of(command.sources[0])} {w}" for w in command.warnings))
    if REPORT_VARIABLE in os.environ and command.makes_object and not command.sources:
        journal.record("unknown", f"what {command.output} was made from is not known")
    if command.links and command.has("-shared", "--shared"):
        journal.record("linked", os.path.basename(command.output))
    if command.links and links_torch(command):
        journal.record("module", os.path.basename(command.output))
    for macro in command.values("-D"):
        if macro.startswith(f"{TARGET_VERSION_MACRO}="):
            journal.record("stable", macro.partition("=")[2])
    if command.sources:
        first, last = (os.environ.get(n, "").split(":") for n in ("CPATH", "CPLUS_INCLUDE_PATH"))
        folders = [*command.values("-I"), *first, *command.values("-isystem"), *last]
        for header in VERSION_HEADERS.values():
            paths = (f"{folder}/{header}" for folder in folders if folder)
            if path := next(filter(os.path.exists, paths), None):
                journal.record("version-header", os.path.realpath(path))


def _reported(outcome: process.Outcome, program: str, command: Command) -> process.Outcome:
    """Record a failed command's file and first error, as the project may go on without it."""
    if not outcome.status:
        return outcome
    from .reasons import reason_in  # late: importing re would slow every command

    error = reason_in(os.fsdecode(outcome.messages).splitlines()) or "no message"
    subject = command.sources[0] if command.sources else os.path.dirname(command.output)
    name = os.path.basename(command.output) if command.links else name_of(subject)
    step = f"{os.path.basename(program)} failed to {'link' if command.links else 'compile'} {name}."
    journal.record("failed", f"{os.path.abspath(subject)}\t{step}\t{error}")
    return outcome
