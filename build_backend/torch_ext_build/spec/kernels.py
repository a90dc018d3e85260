"""The package setting `kernels`, and the rule that says which files and switches it stands for."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

WITHOUT = "without"
_WORD = re.compile(r"[a-z0-9]+([-_][a-z0-9]+)*")
_RULE_TYPES = {
    **dict.fromkeys(("files", "function", "stub"), str),
    **dict.fromkeys(("choices", WITHOUT), dict),
    "checked-in": list,
}


@dataclass(frozen=True)
class Switch:
    """One of a package's own macros that turns a feature off."""

    define: str
    refusal: str  # a part of the message with which it then refuses a call
    files: str = ""  # a pattern of the kernel files that then have no use


@dataclass(frozen=True)
class KernelRule:
    """A package's `kernel-rule`, whose keys docs/reference.md explains."""

    files: str
    choices: Mapping[str, Sequence[str]]
    function: re.Pattern[str]
    stub: str
    switches: Mapping[str, Switch]
    checked_in: Sequence[str]

    @classmethod
    def parse(cls, table: Mapping[str, Any]) -> KernelRule:
        """Check a rule's table. Raises ValueError."""
        table = {WITHOUT: {}, "checked-in": [], **table}
        for key in sorted({*table, *_RULE_TYPES}):
            if key not in _RULE_TYPES:
                raise ValueError(f"It has no key {key}, only {', '.join(_RULE_TYPES)}")
            if not isinstance(table.get(key), _RULE_TYPES[key]):
                form = {str: "text", dict: "a table", list: "a list"}[_RULE_TYPES[key]]
                raise ValueError(f"It needs {key}, as {form}")
        choices = {}
        for key, values in table["choices"].items():
            words = list(map(str, values)) if isinstance(values, list) else []
            if not (words and all(_WORD.fullmatch(word.lower()) for word in (key, *words))):
                raise ValueError(
                    f"The choice {key} needs a list of words of letters, digits, - and _"
                )
            choices[key] = words
        if set(re.findall(r"\{(.*?)\}", table["files"])) != choices.keys():
            raise ValueError("Its files must have each choice, and nothing else, in braces")
        for name, given in table[WITHOUT].items():
            keys = {k for k in given if isinstance(given[k], str)} if type(given) is dict else set()
            if keys - {"files"} != {"define", "refusal"} or keys != given.keys():
                raise ValueError(f'Write {name} as {{ define = "MACRO", refusal = "text" }}')
            if not (given["define"].isidentifier() and given["refusal"].strip()):
                raise ValueError(f"{name} needs a macro's name, and a part of a message")
        try:
            (function := re.compile(table["function"])).sub(table["stub"], "")
        except (re.error, IndexError) as error:
            raise ValueError(f"Its function and stub are no regex and template: {error}") from None
        if "LEFT_OUT" not in table["stub"]:
            raise ValueError("Its stub must have LEFT_OUT as the function's body")
        switches = {name: Switch(**given) for name, given in table[WITHOUT].items()}
        checked_in = list(map(str, table["checked-in"]))
        return cls(table["files"], choices, function, table["stub"], switches, checked_in)


@dataclass(frozen=True)
class Kernels:
    """A part of a package's kernels."""

    rule: KernelRule
    chosen: Mapping[str, Sequence[str]]  # by choice or `without`. A choice that is absent has all

    def __str__(self) -> str:
        return " ".join(f"{key}={','.join(values)}" for key, values in self.chosen.items())

    @property
    def switches(self) -> dict[str, Switch]:
        return {name: self.rule.switches[name] for name in self.chosen.get(WITHOUT, ())}


def parse_kernels(text: str, table: Mapping[str, Any]) -> Kernels | None:
    """Return the kernels that a setting names, or None for all of them. Raises ValueError."""
    if text.strip().lower() in ("", "all"):
        return None
    if not table:
        raise ValueError("The package has no kernel-rule, which says what files its kernels are")
    rule = KernelRule.parse(table)
    known = {**rule.choices, **({WITHOUT: sorted(rule.switches)} if rule.switches else {})}
    listing = "The words are: " + " ".join(f"{k}={','.join(known[k])}" for k in known)
    named: dict[str, set[str]] = {}
    key = ""
    for word in filter(None, re.split(r"[\s,;]+", re.sub(r"\s*=\s*", "=", text))):
        name, equals, value = word.rpartition("=")
        key = _among(name, list(known)) if equals else key
        if not (found := key and _among(value, known[key])):
            raise ValueError(f"{word} is not known. {listing}")
        named.setdefault(key, set()).add(found)
    chosen = {key: [each for each in known[key] if each in named.get(key, ())] for key in known}
    chosen = {k: values for k, values in chosen.items() if values and values != rule.choices.get(k)}
    return Kernels(rule, chosen) if chosen else None


def _among(typed: str, known: Sequence[str]) -> str:
    """Return the known word that was meant, or "". A number is rounded up to a known one."""
    if typed.isdecimal() and int(typed) and all(map(str.isdecimal, known)):
        return min((each for each in known if int(each) >= int(typed)), key=int, default="")
    spellings = {each.lower().replace("_", "-"): each for each in known}
    return spellings.get(typed.lower().replace("_", "-"), "")


def with_label(wheel_name: str, kernels: str) -> str:
    """Return a wheel's file name, with its kernels in the local version.

    The metadata keeps the plain version, as in flash-attn's own wheels. TransformerEngine 2.12
    would find 2.8.3+anything to be too new, and go on without it.
    """
    name, version, tags = wheel_name.split("-", 2)
    label = ".".join(["kernels", *re.findall(r"[a-z0-9]+", kernels.lower())])
    return f"{name}-{version}{'.' if '+' in version else '+'}{label}-{tags}"
