"""Runs a compile or a link, with whatever makes it cheaper: a cache, a precompiled header."""

from __future__ import annotations

import os

from .. import journal
from . import depfile, process
from .invocation import Invocation
from .job import Job, runs_here

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .prelude import Choice
    from .rules import Rules


def run(call: Invocation, rules: Rules) -> int:
    command, cache = call.command, rules["compiler_cache"]
    if command.links:
        return here(call, None, rules, how="linked")
    is_plain = (
        len(command.sources) == 1
        and not command.output.startswith("/dev/")
        and command.output not in ("", "-")
        and depfile.named_by(command) is not None
    )
    if cache and not (is_plain and os.path.basename(cache) == "ccache"):
        return _through_any_cache(cache, call, rules)
    choice = None
    if is_plain and rules["precompiled_root"] and _kind(call, rules) == "torch":
        from .precompiled import choose

        choice = choose(call, rules)
    if not cache:
        return here(call, choice, rules)
    from . import ccache

    return ccache.compile_through(cache, call, choice, rules)


def here(call: Invocation, choice: Choice | None, rules: Rules, how: str = "compiled") -> int:
    """Run the compiler itself, and return its status."""
    job, outcome = Job(call, _kind(call, rules)), None
    if choice and runs_here(call):
        from .precompiled import compile_with_header

        outcome = compile_with_header(call, choice, rules)
        how += "+header" if outcome else ""
    outcome = outcome or job.run()
    job.report(how, outcome)
    return outcome.show()


def without_cache(
    cache: str, failure: process.Outcome, call: Invocation, choice: Choice | None, rules: Rules
) -> int:
    """Compile after a failure of the cache program, and say so if the compiler itself works."""
    if not (status := here(call, choice, rules)):
        said = os.fsdecode(failure.messages).strip().partition("\n")[0] or "no message"
        journal.record("notice", f"warning: compiling without {cache}, which failed: {said}")
    return status


def _through_any_cache(cache: str, call: Invocation, rules: Rules) -> int:
    if cache.endswith("sccache") and "TMPDIR" in os.environ:
        # Its server would outlive the build's own temporary folder.
        os.environ["TMPDIR"] = os.environ["TMPDIR"].partition("/torch-ext-build-")[0]
    job = Job(Invocation([cache, *call.program], call.command, call.given), _kind(call, rules))
    outcome = job.run()
    # sccache runs nvcc's steps itself, so its own faults can look like the compiler's.
    if outcome.status and not outcome.was_killed:
        return without_cache(cache, outcome, call, None, rules)
    job.report("compiled", outcome)
    return outcome.show()


def _kind(call: Invocation, rules: Rules) -> str:
    command = call.command
    if command.compiles_cuda:
        return "cuda"
    headers = os.path.realpath(rules["torch_root"] + "/include")
    uses_torch = headers in map(os.path.realpath, command.values("-I", "-isystem"))
    return "torch" if uses_torch and command.compiles_cxx else "other"
