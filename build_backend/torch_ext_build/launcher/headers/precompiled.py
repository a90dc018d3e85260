"""Decides which of torch's headers to precompile for a source, and compiles it with them.

The decision follows from the sources and the settings alone, never from what the cache holds: gcc
may order code differently with a precompiled header, and two builds must give the same wheel.
"""

from __future__ import annotations

import os

from .. import depfile, process
from ..invocation import Invocation
from ..job import Job
from ..rewrite.reproducible import library_maps
from .header_cache import PrecompiledHeader
from .peers import MODULE_MACRO
from .prelude import HeaderChoice, Prelude, is_library

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..rules import Rules

# The headers that are worth precompiling, each before those that it includes.
_UMBRELLA_HEADERS = (
    *("torch/extension.h", "torch/python.h", "torch/torch.h", "torch/all.h", "torch/script.h"),
    "ATen/ATen.h",
)
_MOST_PEERS_READ = 100
_SUFFIXES = (".cpp", ".cc", ".cxx", ".c++", ".C")
# With these, each file has flags or side files of its own.
_UNSUITABLE = ("-fmodule", "-fprofile", "--coverage", "-save-temps", "-frandom-seed", "-Xclang")


def choose(call: Invocation, peers: list[str], fewest: int, rules: Rules) -> HeaderChoice | None:
    """Return the headers to precompile for a source, or None if that would not save time.

    They are the library headers that start this source and all its peers that use the same large
    torch header. There must be `fewest` such peers.
    """
    command, roots = call.command, _library_roots(rules)
    is_unsuitable = any(word.startswith(_UNSUITABLE) for word in command.words)
    if command.is_nvcc or command.find("-include", "-x") or is_unsuitable:
        return None
    own = Prelude(command.sources[0], command, roots)
    if not (largest := _largest(own)):
        return None
    sources = sorted(path for path in peers if path.endswith(_SUFFIXES))
    sample = sources[:: len(sources) // _MOST_PEERS_READ + 1]
    preludes = (Prelude(path, command, roots) for path in sample)
    alike = [prelude for prelude in preludes if _largest(prelude) == largest]
    if len(alike) < fewest:
        return None
    common = [name for name in alike[0].headers if all(name in each.headers for each in alike)]
    return (common, own.up_to(common)) if own.headers.keys() >= set(common) else None


def compile_with_header(
    call: Invocation, choice: HeaderChoice, rules: Rules
) -> process.Outcome | None:
    """Compile with the precompiled header. Return None if the source must be compiled without it.

    That is so if the header is unsafe for this source, cannot be built, or may have caused an
    error.
    """
    names, prelude = choice
    command = call.command
    colours = [argument for argument in command.find("switch") if "-color" in argument.value]
    own_files = [
        *command.find("input", "-o"),
        *command.switches("-c"),
        *depfile.options_in(command),
    ]
    flags = call.changed([*own_files, *colours])
    header = PrecompiledHeader(f"{rules['home']}/headers", _shared_flags(flags, rules), names)
    if not (header.is_safe_for(flags, prelude) and (headers := header.make())):
        return None
    options = ("-include", header.path, f"-ffile-prefix-map={header.folder}=precompiled")
    outcome = Job(call.changed([], *options), "torch").run()
    if outcome.status:
        # If the source begins with just these headers, an error that does not name ours is its own.
        signs = (os.fsencode(header.folder), b"precompiled", b"PCH", b"internal compiler error")
        blames_header = any(sign in outcome.messages for sign in signs)
        is_own = prelude == header.text and not (blames_header or outcome.was_killed)
        return outcome if is_own and outcome.status > 0 else None
    if path := depfile.named_by(command):
        files = [*depfile.read(path), *headers]
        depfile.write_for(command, [file for file in files if not file.startswith(header.folder)])
    return outcome


def _largest(prelude: Prelude) -> str | None:
    """Return the largest of torch's umbrella headers that a prelude includes."""
    return next((name for name in _UMBRELLA_HEADERS if name in prelude.headers), None)


def _library_roots(rules: Rules) -> list[str]:
    view = [rules["cuda"]["view"]] if rules["cuda"] else []
    roots = [f"{rules['torch_root']}/include", *rules["include_dirs"], *view, "/usr/include"]
    return [*roots, *map(os.path.realpath, roots)]


def _shared_flags(flags: Invocation, rules: Rules) -> Invocation:
    """Return the flags without the project's own, so that modules and copies share one header."""
    result, roots = flags.changed([]), _library_roots(rules)
    shared = result.command
    shared.remove([a for a in shared.find("-D") if MODULE_MACRO.match(a.value)])
    for folder in shared.find("-I", "-isystem", "-iquote"):
        if is_library(folder.value, roots):
            folder.set_value(os.path.abspath(folder.value))
        else:
            shared.remove([folder])
    maps = [a for a in shared.find("switch") if "-prefix-map=" in a.value]
    shared.remove([a for a in maps if a.value.partition("=")[2] not in library_maps(rules)])
    return result
