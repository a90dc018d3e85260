"""Cuts a copy of a source down to the chosen kernels. The others become stubs that throw."""

from __future__ import annotations

import codecs
import fnmatch
import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from ..._util.errors import BuildError
from ..._util.log import log
from ...spec.kernels import WITHOUT, Kernels
from ...spec.settings import PACKAGES_KEY, TABLE

# A stub's text depends on no other choice, so that its object serves every selection.
_BEFORE_STUB = """#include <stdexcept>
#define LEFT_OUT throw std::runtime_error({message})
"""
_COMMENT = re.compile(
    r"""(?s)("(?:\\.|[^"\\\n])*")|//[^\n]*|/\*.*?\*/"""
)  # or a string, which stays


class _MismatchError(Exception):
    """The source is not what the rule describes."""


def keep_only(kernels: Kernels, root: Path, name: str) -> None:
    """Rewrite the kernel files of the package `name` in `root`, which is our own copy."""
    where = f"`kernels` in [tool.{TABLE}.{PACKAGES_KEY}.{name}]"
    try:
        files = _kernel_files(kernels, root)
        stubs = dict(_stubs(kernels, files, f"{name} was built without", where))
        texts = _with_cures(kernels, root, where)
    except _MismatchError as error:
        raise BuildError(
            f"the kernel-rule of {name} does not fit this version: {error}. Remove {where} to "
            "build it whole, or give a kernel-rule there that fits."
        ) from None
    for path, text in {**texts, **stubs}.items():
        if not path.parent.resolve().is_relative_to(root.resolve()):
            raise BuildError(f"{path} lies behind a link out of {name}'s source. Copy it in.")
        path.unlink()  # which may be a link
        path.write_bytes(os.fsencode(text))
    log(
        f"{name}: {len(files) - len(stubs)} of {len(files)} kernel files, for {kernels}",
        important=True,
    )


def _kernel_files(kernels: Kernels, root: Path) -> dict[Path, dict[str, str]]:
    """Return each kernel file with its choices. Every combination must have some, and no other."""
    rule = kernels.rule
    files: dict[Path, dict[str, str]] = {}

    def matching(values: Mapping[str, str]) -> list[Path]:
        pattern = re.sub(r"\{(.*?)\}", lambda found: values[found[1]], rule.files)
        pattern = re.sub(r"\*+", "*", pattern).lstrip("/")
        if not (paths := sorted(filter(Path.is_file, root.glob(pattern)))):
            raise _MismatchError(f"it has no file {pattern}")
        return paths

    for combination in itertools.product(*rule.choices.values()):
        for path in matching(values := dict(zip(rule.choices, combination, strict=True))):
            if files.setdefault(path, values) != values:
                raise _MismatchError(f"{path.name} belongs to several choices")
    for path in matching(dict.fromkeys(rule.choices, "*")):
        if path not in files:
            raise _MismatchError(f"{path.name} belongs to none of its choices")
    return files


def _stubs(
    kernels: Kernels, files: Mapping[Path, Mapping[str, str]], lead: str, where: str
) -> Iterator[tuple[Path, str]]:
    """Yield each file that is left out, with its stub."""
    for path, values in files.items():
        if len(found := list(kernels.rule.function.finditer(_text_of(path)))) != 1:
            raise _MismatchError(f"its function is in {path.name} {len(found)} times, not once")
        is_chosen = all(value in kernels.chosen.get(key, [value]) for key, value in values.items())
        off = [n for n, each in kernels.switches.items() if fnmatch.fnmatch(path.name, each.files)]
        if off or not is_chosen:
            cure = f"Add {' '.join(f'{key}={value}' for key, value in values.items())} to"
            cure = _cure_for(off[0]) if off else cure
            message = f"{lead} the kernel {path.stem}. {cure} {where}, and install it again."
            head = _BEFORE_STUB.format(message=json.dumps(message))
            yield path, head + found[0].expand(kernels.rule.stub)


def _with_cures(kernels: Kernels, root: Path, where: str) -> dict[Path, str]:
    """Return the new texts of the files that refuse a call, whose messages now say what to do.

    The launcher gives the switches to every compile. These files get them even if they escape it,
    or a kernel would ignore what it was asked.
    """
    if not (switches := kernels.switches):
        return {}
    texts = {root / name: _text_of(root / name) for name in kernels.rule.checked_in}
    for name, switch in switches.items():
        test = rf"#\s*if(?:def\s+|\s+defined\s*\(?\s*){switch.define}\s*\)?\s*\n"
        in_string = rf'"[^"\n]*?{re.escape(switch.refusal)}'
        refusal = re.compile(rf'{test}(?:[^#"]|"[^"\n]*")*?{in_string}(?=[^"\n]*")')
        if not any(refusal.search(_COMMENT.sub(r"\1", text)) for text in texts.values()):
            raise _MismatchError(f"it is not seen to refuse a call that needs {name}")
        cure = f" {_cure_for(name)} {where}, and install it again."
        texts = {path: refusal.sub(rf"\g<0>{cure}", text) for path, text in texts.items()}
    head = "".join(f"#define {switch.define} 1\n" for switch in switches.values())
    return {path: f"{head}#line 1\n{text}" for path, text in texts.items()}


def _cure_for(switch: str) -> str:
    return f"Take {switch} out of {WITHOUT}= in"


def _text_of(path: Path) -> str:
    if not path.is_file():
        raise _MismatchError(f"it has no file {path.name}")
    return os.fsdecode(path.read_bytes().removeprefix(codecs.BOM_UTF8))
