"""What a command is asked for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..._util.errors import BuildError
from ...spec.pyproject import Project, load_project
from .lock import Lock
from .source import Source, parse_source
from .uv_project import Selection, selected_requirements, workspace_of


@dataclass(frozen=True)
class LockRequest:
    """A lock file, and which of its packages to install."""

    path: Path
    roots: Sequence[Source] | None = None  # only these, with what they need
    member: str = ""  # the project that is meant, if the lock is its workspace's


@dataclass
class Wanted:
    """The sources, constraints and options that a command was given."""

    sources: list[Source] = field(default_factory=list)
    typed: list[Source] = field(default_factory=list)  # those of the command line
    constraints: list[str] = field(default_factory=list)
    overrides: list[str] = field(default_factory=list)
    earlier_overrides: list[str] = field(default_factory=list)  # of the builds that are repeated
    index_options: list[tuple[str, str]] = field(default_factory=list)
    resolver_options: list[str] = field(default_factory=list)
    projects: list[Project] = field(default_factory=list)  # whose [tool.uv] applies
    selection: Selection = field(default_factory=Selection)
    takes_selection: bool = False  # whether any input has extras and groups to select
    left_out: set[str] = field(default_factory=set)  # --no-install-package
    no_deps: bool = False
    lock_request: LockRequest | None = None
    lock: Lock | None = None  # once the target is known

    def use_lock(self, path: Path, roots: Sequence[Source] | None = None, member: str = "") -> None:
        if self.lock_request:
            raise BuildError(f"{path} and {self.lock_request.path} are two locks. Name only one.")
        self.lock_request, self.takes_selection = LockRequest(path, roots, member), True

    def use_lock_of(self, project: Project, roots: Sequence[Source]) -> None:
        is_member = workspace_of(project).root != project.root
        self.use_lock(lock_of(project), roots, project.name if is_member else "")

    def follow(self, project: Project) -> None:
        """Apply a project's settings, and those of its uv workspace."""
        self.projects += {each.root: each for each in (project, workspace_of(project))}.values()

    def add_project(self, project: Project) -> None:
        """Add a project's dependencies, from its uv.lock if it has one."""
        self.follow(project)
        self.takes_selection = True
        sources = list(map(parse_source, selected_requirements(project, self.selection)))
        if lock_of(project).is_file():
            self.use_lock_of(project, sources)
        else:
            self.sources += sources

    def all_projects(self) -> Iterator[Project]:
        """Yield the projects that say where packages come from: these, and the sources' own."""
        yield from self.projects
        locked = self.lock.packages if self.lock else {}
        for path in (source.path for source in self.sources if source.name not in locked):
            if path and path.is_dir():
                yield from (project := load_project(path), workspace_of(project))


def lock_of(project: Project) -> Path:
    return workspace_of(project).root / "uv.lock"
