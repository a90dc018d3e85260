"""Everything that one build is given, as one frozen value."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType

from . import ConfigSettings
from .packages import PackageSettings
from .plan import Plan
from .pyproject import Project
from .settings import Settings


@dataclass(frozen=True)
class WheelCommand:
    """The arguments of the `torch-ext-build wheel` that made a wheel, with no local paths."""

    source: str  # an sdist's file name, ".", name==version or a URL
    settings: Mapping[str, str]
    options: Sequence[str]
    patches: Sequence[str] = ()  # their names
    kernels: str = ""  # if it has only some


@dataclass(frozen=True)
class BuildSpec:
    """A build's inputs. They are declared before it starts, and nothing is learned by watching it.

    The variables that carry the plan follow from these, and are added to `environ` by the session.
    """

    project: Project
    settings: Settings
    backend_settings: ConfigSettings
    plan: Plan | None  # none for a hook that needs no torch, or for a backend that plans itself
    environ: Mapping[str, str] = field(repr=False)
    package: PackageSettings = field(default_factory=PackageSettings)
    editable: bool = False
    is_published: bool = False  # an index's sdist, which may stand for a wheel that it downloads
    command: WheelCommand | None = None
    temporary_folders: tuple[Path, ...] = ()  # the command's own: an unpacked sdist, a venv
    # Only a build whose wheel may be cached has these three. The last needs setup.py to have run.
    source: str = ""  # a digest of its files
    distributions: Mapping[str, str] = field(default_factory=dict)  # the target's, by name
    requirements: Mapping[str, str] = field(default_factory=dict)  # those installed for the build

    def __post_init__(self) -> None:
        for name in ("backend_settings", "environ", "distributions", "requirements"):
            object.__setattr__(self, name, MappingProxyType(dict(getattr(self, name))))
