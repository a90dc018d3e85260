"""Reads the SHM_TENSOR_* variables, and sizes and times as people type them."""

import logging
import os
import re
from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")

TRANSPORTS = ("shm", "rdma", "distributed")
_BYTES = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}
_SECONDS = {
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hour", "hours"), 3600.0),
    "ms": 0.001,
}
_CENTURY = 3.2e9
_NUMBER = r"((?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e\d{1,2})?)\s*"

log = logging.getLogger("shm_tensor")


def read_variable(name: str, parse: Callable[[str], _T]) -> _T | None:
    """Returns the parsed variable, or None if it is unset or empty.

    Spaces and quotes around it, as Dockerfiles and job scripts leave them, are ignored.
    """
    text = os.environ.get(name, "").strip(" \t\r\n\"'")
    try:
        return parse(text) if text else None
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def parse_size(text: str) -> int:
    """Returns the bytes in `4096`, `512MiB` or `1.5g`. Every unit is a power of 1024."""
    match = re.fullmatch(_NUMBER + r"(?:([kmgt])i?)?b?", text.lower())
    if match is None:
        raise ValueError(f"{text!r} is not a size such as 4096, 4KiB or 16MiB")
    return round(float(match[1]) * _BYTES[match[2] or ""])


def parse_seconds(text: str) -> float:
    match = re.fullmatch(_NUMBER + "([a-z]*)", text.lower())
    if match is None or match[2] not in _SECONDS:
        raise ValueError(f"{text!r} is not a time such as 600, 90s or 10min")
    seconds = float(match[1]) * _SECONDS[match[2]]
    if seconds > _CENTURY:
        raise ValueError(f"{text!r} is more than a century")
    return seconds


def parse_switch(text: str) -> bool:
    on, off = ("1", "true", "on", "yes"), ("0", "false", "off", "no")
    return parse_choice(text, *on, *off) in on


def parse_transport(text: str) -> str:
    return parse_choice(text, "auto", *TRANSPORTS)


def parse_choice(text: str, *choices: str) -> str:
    if text.lower() not in choices:
        raise ValueError(f"{text!r} is not one of {', '.join(choices)}")
    return text.lower()


def set_up_logging(default_level: int | None = None) -> None:
    """Gives the logger SHM_TENSOR_LOG's level, and a handler if the program has set up none.

    `default_level` applies if neither the variable nor the program has chosen a level.
    """
    name = read_variable(
        "SHM_TENSOR_LOG", lambda text: parse_choice(text, "error", "warning", "info", "debug")
    )
    if name is None and default_level is None:
        return
    if name is not None:
        log.setLevel(name.upper())
    elif default_level is not None and log.level == logging.NOTSET:
        log.setLevel(default_level)
    if not log.hasHandlers():
        log.addHandler(logging.StreamHandler())
        log.propagate = False
