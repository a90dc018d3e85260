"""Runs a compile or a link, through a compiler cache and a precompiled header where possible."""

from __future__ import annotations

import os

from . import REPORT_VARIABLE, depfile, journal, process
from .costs import name_of
from .inputs import Inputs, inputs_of
from .invocation import Invocation
from .job import Job, is_local

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .headers.prelude import HeaderChoice
    from .rules import Rules

_FEWEST_PEERS = 4  # precompiling costs as much as it saves on three sources


def run(call: Invocation, rules: Rules, inputs: Inputs | None) -> process.Outcome:
    """Run a compile or a link. `inputs` are its own, if they have been read already."""
    command, cache = call.command, rules["compiler_cache"]
    is_plain = (
        not command.links
        and len(command.sources) == 1
        and not command.output.startswith("/dev/")
        and command.output not in ("", "-")
        and depfile.named_by(command) is not None
    )
    is_reported = REPORT_VARIABLE in os.environ
    if command.sources and not inputs and (is_reported or (cache and is_plain)):
        inputs = inputs_of(call)
    choice = _choose_header(call, rules) if is_plain else None
    if command.links:
        outcome = _link(call, is_reported=is_reported)
    elif cache and is_plain and inputs:
        outcome = _through_cache(cache, call, inputs, choice, rules)
    else:
        outcome = _compile(call, choice, rules)
        if cache and command.sources and not outcome.status:
            _note_uncached(call)
    if is_reported and not outcome.status:
        _report_inputs(call, inputs)
    return outcome


def _choose_header(call: Invocation, rules: Rules) -> HeaderChoice | None:
    if not rules["precompiles_headers"] or _kind(call, rules) != "torch":
        return None
    from .headers.peers import peers_of

    if len(peers := peers_of(call.command)) < _FEWEST_PEERS:
        return None
    from .headers.precompiled import choose

    return choose(call, peers, _FEWEST_PEERS, rules)


def _through_cache(
    cache: str, call: Invocation, inputs: Inputs, choice: HeaderChoice | None, rules: Rules
) -> process.Outcome:
    from . import compiler_cache, object_key

    def compile_it() -> process.Outcome:
        return _compile(call.under(rules["compile_prefix"]), choice, rules)

    try:
        is_known = not inputs.hides_files and object_key.is_understood(call)
        key = object_key.key_of(call, inputs, choice and choice[0], rules) if is_known else ""
    except OSError:
        key = ""
    if not key:
        _note_uncached(call)
        return compile_it()
    if os.path.basename(cache) == "sccache":
        return compiler_cache.through_sccache(
            cache, call, key, lambda c: _compile(c, choice, rules)
        )
    outcome, is_hit = compiler_cache.through_ccache(cache, call, inputs, key, compile_it)
    if is_hit:
        depfile.write_for(call.command, inputs.files)
        Job(call, "other").report("hit", outcome)
    return outcome


def _note_uncached(call: Invocation) -> None:
    journal.record("uncached", name_of(call.command.sources[0]))


def _compile(call: Invocation, choice: HeaderChoice | None, rules: Rules) -> process.Outcome:
    job, outcome = Job(call, _kind(call, rules)), None
    if choice and is_local(call):
        from .headers.precompiled import compile_with_header

        outcome = compile_with_header(call, choice, rules)
    how = "compiled+header" if outcome else "compiled"
    job.report(how, outcome := outcome or job.run())
    return outcome


def _link(call: Invocation, *, is_reported: bool) -> process.Outcome:
    job = Job(call.changed([], "-Xlinker", "--trace") if is_reported else call, "other")
    job.report("linked", outcome := job.run())
    if is_reported:
        # Linkers write a member as ARCHIVE(MEMBER), (ARCHIVE)MEMBER or -lNAME (ARCHIVE).
        parts = os.fsdecode(outcome.output).replace("(", "\n").replace(")", "\n").split("\n")
        journal.record("read", *map(_absolute, filter(os.path.isfile, set(parts))))
        outcome.output = b""
    return outcome


def _report_inputs(call: Invocation, inputs: Inputs | None) -> None:
    """Tell the wheel cache which files and folders a command has read and searched."""
    command = call.command
    if command.sources and (not inputs or inputs.hides_files):
        journal.record("unknown", f"what {command.sources[0]} reads is not known")
    objects = {os.path.realpath(path) for path in command.values("input") if path.endswith(".o")}
    for path in objects.difference(journal.read("made")) if objects else ():
        journal.record("unknown", f"what {path} was made from is not known")
    journal.record("made", os.path.realpath(command.output))
    # A flag can name a file too, as -Wl,--version-script=FILE does.
    flags = " ".join(command.words).replace(",", " ").replace("=", " ").replace("@", " ").split()
    named = filter(os.path.isfile, (*command.words, *flags))
    journal.record("read", *map(_absolute, (*named, *(inputs.files if inputs else ()))))
    included = command.values("-I", "-isystem", "-iquote", "-idirafter")
    journal.record("included", *map(_absolute, included))
    journal.record("searched", *map(_absolute, command.values("-L")))


def _absolute(path: str) -> str:
    """Return a full path that still leads through its links, as those may change."""
    return os.path.join(os.getcwd(), path)


def _kind(call: Invocation, rules: Rules) -> str:
    """Return the class of a compile, for estimating its cost: "cuda", "torch" or "other"."""
    command = call.command
    if command.compiles_cuda:
        return "cuda"
    headers = os.path.realpath(rules["torch_root"] + "/include")
    uses_torch = headers in map(os.path.realpath, command.values("-I", "-isystem"))
    return "torch" if uses_torch and command.compiles_cxx else "other"
