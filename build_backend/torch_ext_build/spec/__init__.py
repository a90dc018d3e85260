"""What is asked for, what was found, and what is decided: frozen data and pure functions."""

from collections.abc import Mapping

ConfigSettings = Mapping[str, str | list[str]]
