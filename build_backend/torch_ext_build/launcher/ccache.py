"""Runs a compile through ccache, so that it can hit from any folder and any venv.

ccache is given the command with aliases for its folders. On a miss it starts the launcher again as
its prefix command, which runs the real command. So a hit waits for no memory and needs no
precompiled header.
"""

from __future__ import annotations

import contextlib
import marshal
import os
import re
import shutil
import subprocess
import sys
from hashlib import sha256

from . import compiling, depfile, journal, process, shadowing
from .aliases import Aliases, folders_of, library_folders, outside_folders
from .command import Command, is_inside
from .invocation import Invocation
from .job import Job
from .main import MISS_VARIABLE
from .memory_file import open_memory_file

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .headers.prelude import HeaderChoice
    from .rules import Rules

_CONFIG_SECONDS = 60
_EMBEDDING = re.compile(rb'\.(incbin|include\s*\\")', re.IGNORECASE)  # assembler directives
_NVCC_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")


def compile_through(
    ccache: str, call: Invocation, choice: HeaderChoice | None, rules: Rules
) -> int:
    """Compile one source through ccache, and return the exit status.

    ccache runs in depend mode on a dependency file of ours, which is then rewritten with real paths
    for the build system. So the command's own dependency options must be ones that
    `depfile.named_by` understands. A hit is compiled again if a new header now shadows an old one.
    If ccache itself fails, the source is compiled without it.
    """
    config = _read_config(ccache)
    if config.get("disable") == "true":
        return compiling.run_compiler(call, choice, rules)
    real, own = call.command.copy(), f"{call.command.output}.{os.getpid()}.d"
    # With a full list of headers, ccache need not run the preprocessor.
    real.remove([a for a in real.arguments if a.name == "-MF" or a.value in depfile.DEPFILE_FLAGS])
    real.append("-MD", "-MF", own)
    aliases = Aliases(folders_of(real, rules))
    aliases.open()
    shown = aliases.alias_command(real)
    shown.append(f"-D_TORCH_EXT_BUILD_KEY={_extra_key(call, choice, rules)}")

    settings = _settings(aliases, config)
    if "remote_storage" in config and "stats_log" not in config:
        settings["CCACHE_STATSLOG"] = os.path.abspath(f"{own}.log")
    environ, replaced = {**os.environ, **settings}, {n: os.environ.get(n) for n in settings}
    program = [*config.get("prefix_command", "").split(), *call.program]  # such as distcc
    task = (program, real.words, real.is_nvcc, choice, aliases.folders, replaced)
    argv = Invocation([ccache, *call.program], shown).argv()
    try:
        outcome, has_missed = _run_ccache(argv, environ, marshal.dumps(task))
        is_hit = not (has_missed or outcome.status) and os.path.exists(own)
        if is_hit and _shadowing_record(real, aliases, rules) not in outcome.messages:
            outcome, has_missed = _run_ccache(
                argv, environ | {"CCACHE_RECACHE": "1"}, marshal.dumps(task)
            )
        outcome.messages = shadowing.without_record(outcome.messages)
        if not (has_missed or (outcome.status == 0 and os.path.exists(own))):
            return compiling.without_cache(ccache, outcome, call, choice, rules)
        if not outcome.status and (wanted := depfile.named_by(call.command)):
            listed = depfile.Depfile(own)
            listed.files = [aliases.to_real(path) for path in listed.files if path != own]
            listed.write(wanted)
    finally:
        _warn_of_remote_storage(f"{own}.log")
        with contextlib.suppress(OSError):
            os.unlink(own)
    if not has_missed:
        Job(call, "other").report("hit", outcome)
    return outcome.show()


def on_miss(rules: Rules) -> int:
    """Run the real compile as ccache's prefix command, and return the exit status.

    The dependency file is rewritten with aliases, so that ccache stores no real path.
    """
    descriptor = int(os.environ.pop(MISS_VARIABLE))
    task = os.pread(descriptor, os.fstat(descriptor).st_size, 0)
    program, words, is_nvcc, choice, folders, replaced = marshal.loads(task)
    os.write(descriptor, b"missed")
    for name, value in replaced.items():
        os.environ.pop(name, None)
        os.environ.update({} if value is None else {name: value})
    call = Invocation(program, Command(words, is_nvcc=is_nvcc))
    if status := compiling.run_compiler(call, choice, rules, how="missed"):
        return status
    listed = depfile.Depfile(own := call.command.values("-MF")[0])
    if any(
        _embeds_a_file(path) for path in listed.files if not is_inside(path, rules["torch_root"])
    ):
        journal.record(
            "notice", "a source that uses .incbin or .include is not taken from the compiler cache"
        )
        listed.files.append(own)  # a dependency that will be gone, so the entry never hits
    aliases = Aliases(folders)
    listed.files = list(map(aliases.to_alias, listed.files))
    listed.write(own)
    os.write(2, _shadowing_record(call.command, aliases, rules))
    return 0


def _run_ccache(
    argv: list[str], environ: dict[str, str], task: bytes
) -> tuple[process.Outcome, bool]:
    """Run ccache, and return its outcome and whether it missed.

    `task` describes the real compile. It travels in a memory file, to which `on_miss` appends a
    mark.
    """
    with open(open_memory_file("compile", inheritable=True), "r+b", buffering=0) as file:
        file.write(task)
        outcome = process.run(argv, {**environ, MISS_VARIABLE: str(file.fileno())})
        return outcome, os.fstat(file.fileno()).st_size > len(task)


def _shadowing_record(command: Command, aliases: Aliases, rules: Rules) -> bytes:
    """Return the shadowing record for a finished compile, from the files as they are now."""
    headers = depfile.Depfile(command.values("-MF")[0]).files
    libraries = tuple(
        f"{aliases.to_alias(folder)}/" for folder in ("/usr", *library_folders(rules))
    )
    own = [aliases.to_real(path) for path in headers if not path.startswith(libraries)]
    with open(command.output, "rb") as file:
        data = file.read()
    named = [folder for folder in outside_folders(command, rules) if os.fsencode(folder) in data]
    return shadowing.record(command, headers, own, aliases, named)


def _read_config(ccache: str) -> dict[str, str]:
    """Return the ccache settings that the user has changed. The compile reports any bad one."""
    try:
        query = [ccache, "--show-config"]
        done = subprocess.run(query, capture_output=True, timeout=_CONFIG_SECONDS, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return {}
    lines = (line for line in os.fsdecode(done.stdout).splitlines() if "(default)" not in line)
    pairs = (line.partition(" = ") for line in lines)
    return {name.rpartition(" ")[2]: value for name, _, value in pairs}


def _settings(aliases: Aliases, config: dict[str, str]) -> dict[str, str]:
    """Return the CCACHE_* variables to set. The user's own choices are kept where they can be."""
    settings = {
        "CCACHE_PREFIX": os.path.join(os.path.dirname(sys.argv[0]), "launch"),
        "CCACHE_DEPEND": "1",
    }
    if "compiler_check" not in config:
        settings["CCACHE_COMPILERCHECK"] = "content"  # its date differs between machines
    if "hash_dir" not in config and aliases.to_alias(os.getcwd()) != os.getcwd():
        settings["CCACHE_NOHASHDIR"] = "1"
    return settings


def _extra_key(call: Invocation, choice: HeaderChoice | None, rules: Rules) -> str:
    """Return a digest of the inputs that affect the object and that ccache does not hash."""
    command = call.command
    inputs: list[object] = [rules["torch_version"], choice and choice[0], _wrapped_version(call)]
    if any("=native" in word for word in command.words):
        with open("/proc/cpuinfo", "rb") as file:
            first = file.read().partition(b"\n\n")[0].splitlines()
        inputs += [line for line in first if line.startswith((b"model", b"flags", b"Fea", b"CPU "))]
    if command.is_nvcc and (cuda := rules["cuda"]):
        # With NVIDIA's wheels, these tools can be of another version than nvcc.
        tools = (f"{cuda['view']}/{name}" for name in ("nvvm/bin/cicc", "bin/ptxas"))
        inputs += [os.path.getsize(tool) for tool in tools if os.path.exists(tool)]
        inputs += [os.environ.get(name) for name in _NVCC_VARIABLES]
    return sha256(ascii(inputs).encode()).hexdigest()[:32]


def _wrapped_version(call: Invocation) -> bytes:
    """Return the compiler's version if the program is a wrapper script, such as mpicxx."""
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        with open(shutil.which(call.program[0]) or call.program[0], "rb") as file:
            if file.read(2) != b"#!":
                return b""
        query = [*call.program, "--version"]
        return subprocess.run(
            query, capture_output=True, timeout=_CONFIG_SECONDS, check=False
        ).stdout
    return b""


def _warn_of_remote_storage(statistics: str) -> None:
    with contextlib.suppress(OSError), open(statistics, "rb") as file:
        os.unlink(statistics)
        if re.search(rb"^remote_storage_(error|timeout)", file.read(), re.MULTILINE):
            cure = "Check its address and password"
            journal.record("notice", f"warning: ccache cannot use its remote storage. {cure}")


def _embeds_a_file(path: str) -> bool:
    with open(path, "rb") as file:
        return bool(_EMBEDDING.search(file.read()))
