"""Runs a compile or a link, through a compiler cache and a precompiled header where possible."""

from __future__ import annotations

import os

from . import depfile, journal, process
from .invocation import Invocation
from .job import Job, is_local

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .headers.prelude import HeaderChoice
    from .rules import Rules


def run(call: Invocation, rules: Rules) -> int:
    """Run a compile or a link, and return its exit status."""
    command, cache = call.command, rules["compiler_cache"]
    if command.links:
        return run_compiler(call, None, rules, how="linked")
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
        from .headers.precompiled import choose

        choice = choose(call, rules)
    if not cache:
        return run_compiler(call, choice, rules)
    from . import ccache

    return ccache.compile_through(cache, call, choice, rules)


def run_compiler(
    call: Invocation, choice: HeaderChoice | None, rules: Rules, how: str = "compiled"
) -> int:
    """Run the compiler with no cache, and return its exit status.

    `how` is the word for this job in the build's summary.
    """
    job, outcome = Job(call, _kind(call, rules)), None
    if choice and is_local(call):
        from .headers.precompiled import compile_with_header

        outcome = compile_with_header(call, choice, rules)
        how += "+header" if outcome else ""
    outcome = outcome or job.run()
    job.report(how, outcome)
    return outcome.show()


def without_cache(
    cache: str,
    failure: process.Outcome,
    call: Invocation,
    choice: HeaderChoice | None,
    rules: Rules,
) -> int:
    """Compile again after the cache program has failed, and warn if the compiler itself works."""
    if not (status := run_compiler(call, choice, rules)):
        cause = os.fsdecode(failure.messages).strip().partition("\n")[0] or "no message"
        journal.record("notice", f"warning: compiling without {cache}, which failed: {cause}")
    return status


def _through_any_cache(cache: str, call: Invocation, rules: Rules) -> int:
    """Compile with the cache program as a plain prefix: for sccache, or an unusual command."""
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
    """Return the class of a compile, for estimating its cost: "cuda", "torch" or "other"."""
    command = call.command
    if command.compiles_cuda:
        return "cuda"
    headers = os.path.realpath(rules["torch_root"] + "/include")
    uses_torch = headers in map(os.path.realpath, command.values("-I", "-isystem"))
    return "torch" if uses_torch and command.compiles_cxx else "other"
