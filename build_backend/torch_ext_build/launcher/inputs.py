"""Asks a compiler what a command would run and read now: its steps, and its preprocessed text."""

from __future__ import annotations

import os
import time

from . import depfile, process
from .files import read_text, scratch
from .invocation import Invocation

# With these in its text, an object depends on files that the preprocessor does not show.
_HIDING = (b".incbin", b".include ", b".include\t", b".include\\", b'.include"', b"pch_preprocess")
_CLOCK_TICK = 10_000_000  # nanoseconds by which a file's date may lag


class Inputs:
    """What the preprocessor gives for one command, in every pass. Raises OSError if it fails."""

    def __init__(self, call: Invocation) -> None:
        command, self._began = call.command, time.time_ns() - _CLOCK_TICK
        environ = {**call.environ, "TMPDIR": scratch()}
        outputs = [*command.find("-o"), *depfile.options_in(command)]
        # With threads, nvcc would list each step with its output sent to files.
        self._call = call.changed(
            [*outputs, *command.thread_options], "-o", f"{scratch()}/output.o"
        )
        self._call.environ = environ
        self._nvcc_steps: list[str] = []
        if command.is_nvcc:
            texts = self._nvcc_passes()
        else:
            alone = call.changed(
                [*outputs, *command.switches("-c")], "-E", "-w", "-fpch-preprocess"
            )
            texts = [_checked(alone.argv(), environ).output]
        self.hides_files = any(sign in text for text in map(bytes.lower, texts) for sign in _HIDING)
        # Each piece but the first is a line marker, such as `1 "a.h" 1`, and the code after it.
        self.pieces = (b"\n" + b"\n".join(texts)).split(b"\n# ")
        markers = {piece.partition(b"\n")[0].partition(b' "')[2]: 0 for piece in self.pieces}
        paths = (marker.rpartition(b'"') for marker in markers)
        entered = (_unescaped(path) for path, _, flags in paths if flags.startswith(b" 1"))
        self.files = [*command.sources, *(p for p in dict.fromkeys(entered) if p[:1] != "<")]
        self._dates = self._read_dates()

    def have_changed(self) -> bool:
        """Whether a file may have been written since it was preprocessed."""
        dates = self._read_dates()
        return dates != self._dates or max(dates) >= self._began

    def steps(self) -> list[list[str]]:
        """Return the words of each program that the compiler would run, and of its version."""
        if not self._nvcc_steps:
            call = self._call.changed([], "-###")
            return _driver_steps(call.argv(), call.environ)
        # The last step compiles generated host code, so that compiler has steps of its own.
        host = self._nvcc_steps[-1].partition(f' "{scratch()}')[0] + " -### /dev/null -o /dev/null"
        inner = _driver_steps(["/bin/sh", "-c", host], self.environ)
        cicc = self.environ.get("CICC_PATH", "")
        return [*(_split(step.replace("$CICC_PATH", cicc)) for step in self._nvcc_steps), *inner]

    @property
    def environ(self) -> dict[str, str]:
        """The environment of the steps."""
        return self._call.environ

    def _nvcc_passes(self) -> list[bytes]:
        """Run the preprocessing steps that nvcc lists: the host's, and each architecture's."""
        listing = _checked(self._call.changed([], "--dryrun").argv(), self.environ).messages
        for line in (line[3:] for line in os.fsdecode(listing).split("\n") if line[:3] == "#$ "):
            name, equals, value = line.partition("=")
            if equals and name.isidentifier():
                self.environ[name] = value
            elif not line.startswith("rm "):
                self._nvcc_steps.append(line)
        texts = []
        for step in (step for step in self._nvcc_steps if " -E " in step):
            _checked(["/bin/sh", "-c", f"{step} -w -fpch-preprocess"], self.environ)
            texts.append(os.fsencode(read_text(_split(step)[-1])))
        if not (texts and all(texts)):
            # For a C or C++ source it only calls the host compiler.
            host = self._nvcc_steps[-1].rpartition(" -o ")[0] if self._nvcc_steps else "false"
            texts = [_checked(["/bin/sh", "-c", f"{host} -E -w"], self.environ).output]
        return texts

    def _read_dates(self) -> list[int]:
        return [os.stat(p).st_ctime_ns if os.path.exists(p) else 0 for p in self.files]


def inputs_of(call: Invocation) -> Inputs | None:
    """Return a command's inputs, or None if the compiler does not tell."""
    try:
        inputs = Inputs(call)
    except OSError:
        return None
    return inputs if len(inputs.pieces) > 1 else None


def _checked(argv: list[str], environ: dict[str, str]) -> process.Outcome:
    if (outcome := process.run(argv, environ)).status:
        raise OSError(f"{argv[0]} has failed")
    return outcome


def _driver_steps(argv: list[str], environ: dict[str, str]) -> list[list[str]]:
    """Return the commands that gcc or clang lists for -###, and its version."""
    lines = os.fsdecode(_checked(argv, environ).messages).split("\n")
    if not any(line[:1] == " " for line in lines):
        raise OSError(f"{argv[0]} lists no steps")
    return [_split(line) for line in lines if line[:1] == " " or " version " in line]


def _split(line: str) -> list[str]:
    """Split a listed command at its spaces and double quotes."""
    parts = line.replace("\\\\", "\0").replace('\\"', "\1").split('"')
    return [word for n, part in enumerate(parts) for word in ([part] if n % 2 else part.split())]


def _unescaped(path: bytes) -> str:
    return os.fsdecode(path.decode("unicode_escape").encode("latin-1") if b"\\" in path else path)
