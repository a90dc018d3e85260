"""What the user and the project have asked for."""

from collections.abc import Mapping

ConfigSettings = Mapping[str, str | list[str]]
