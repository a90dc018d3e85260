"""Looks an object up in ccache or sccache by our key, and stores it there after a miss.

ccache is only the store, with the user's size, folder and remote storage. It is given the key as a
preprocessed source, and a stand-in compiler. On a miss that one calls back through a pipe, and the
real compile runs in this process. So a hit waits for no memory and needs no precompiled header.
"""

from __future__ import annotations

import os
import sys

from . import OTHER_CACHES_OFF, journal, process
from .files import copy, read_text, scratch, write_atomically
from .invocation import Invocation

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from .inputs import Inputs

# A shell names descriptors only up to 9.
ON_MISS_SCRIPT = """#!/bin/sh
echo >&8 && read -r _ <&9 && { [ ! -s "$MESSAGES" ] || exec cat "$MESSAGES" >&2; }
"""
# The user's other settings for ccache say how to hash and compile, which is not its job here.
_SETTINGS = {
    **dict.fromkeys(("CCACHE_NODIRECT", "CCACHE_NODEPEND", "CCACHE_NOHARDLINK"), "1"),
    **dict.fromkeys(
        ("CCACHE_PREFIX", "CCACHE_EXTRAFILES", "CCACHE_BASEDIR", "CCACHE_COMPILER"), ""
    ),
    "CCACHE_COMPILERCHECK": "none",
}


def through_ccache(
    ccache: str,
    call: Invocation,
    inputs: Inputs,
    key: str,
    compile_it: Callable[[], process.Outcome],
) -> tuple[process.Outcome, bool]:
    """Get the object from ccache or else from `compile_it`. Return the outcome, and if it hit."""
    source, stored, messages, log = (f"{scratch()}/{n}" for n in ("key.i", "key.o", "said", "log"))
    write_atomically(source, key)
    stand_in = os.path.join(os.path.dirname(sys.argv[0]), "on-miss")
    environ = {"CCACHE_STATSLOG": log, **_with_caches_on(call), **_SETTINGS, "MESSAGES": messages}
    (missed, to_us), (from_us, done) = os.pipe(), os.pipe()
    # Copies, so that neither can have one of the numbers that the stand-in is given.
    ends = {8: os.dup2(to_us, 108, False), 9: os.dup2(from_us, 109, False)}
    os.close(to_us)
    os.close(from_us)
    child = process.Child([ccache, stand_in, "-c", source, "-o", stored], environ, ends)
    outcome = compile_it() if child.read_byte(missed) else None
    if outcome and not (outcome.status or outcome.output or inputs.have_changed()):
        try:
            copy(call.command.output, stored)
            write_atomically(messages, outcome.messages)
            os.write(done, b"\n")
        except OSError:
            pass  # it is not stored
    os.close(done)
    answer = child.wait()
    if "remote_storage_error" in (said := read_text(log)) or "remote_storage_timeout" in said:
        cure = "Check its address and password"
        journal.record("warning", f"ccache cannot use its remote storage. {cure}")
    if outcome:
        return outcome, False
    if answer.status or not os.path.exists(stored) or not os.path.getsize(stored):
        return _without_cache(ccache, answer, compile_it), False
    copy(stored, call.command.output)
    return answer, True


def through_sccache(
    sccache: str, call: Invocation, key: str, compile_it: Callable[[Invocation], process.Outcome]
) -> process.Outcome:
    """Compile through sccache, which hashes our key beside its own."""
    write_atomically(extra := f"{scratch()}/key", key)
    environ = {**_with_caches_on(call), "SCCACHE_EXTRAFILES": extra}
    # Its server would outlive the build's own temporary folder.
    environ["TMPDIR"] = environ.get("TMPDIR", "/tmp").partition("/torch-ext-build-")[0]
    outcome = compile_it(call.under([sccache], environ))
    # sccache runs nvcc's steps itself, so its own faults can look like the compiler's.
    if outcome.status and not outcome.was_killed:
        return _without_cache(sccache, outcome, lambda: compile_it(call))
    return outcome


def _with_caches_on(call: Invocation) -> dict[str, str]:
    return {name: value for name, value in call.environ.items() if name not in OTHER_CACHES_OFF}


def _without_cache(
    cache: str, failure: process.Outcome, compile_it: Callable[[], process.Outcome]
) -> process.Outcome:
    """Compile after the cache program has failed, and warn if the compiler itself works."""
    if not (outcome := compile_it()).status:
        cause = os.fsdecode(failure.messages).strip().partition("\n")[0] or "no message"
        journal.record("warning", f"compiling without {cache}, which failed: {cause}")
    return outcome
