"""One project's source: unpacked, fetched, or the user's own folder."""

from __future__ import annotations

import contextlib
import email.parser
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ..._util.errors import BuildError
from ..._util.files import read_text
from ...spec import ConfigSettings
from ...spec.pyproject import Project, folder_name, load_project, requirements_among
from ...wheel.archive import read_metadata
from ..wheels.inputs import PathRoots
from .source_tree import SourceTree, digest_of

BARE_URL_FOLDER = "pip-req-build-"  # starts the name of pip's folder for a URL with no name
_NAME_IN_SETUP = re.compile(r"""(?:PACKAGE_NAME|setup\(\s*name)\s*=\s*["']([\w.-]+)["']""")
_NAME_BEFORE_VERSION = re.compile(r"""\bname\s*=\s*["']([\w.-]+)["'],\s*version\s*=""")


@dataclass
class Package:
    """A project's source folder, and what is known of it so far."""

    root: Path
    top: Path | None  # a fetched source's top folder, or None for the user's own folder
    cache: Path
    stamp_source: str = "."  # how the stamp names it
    backend_settings: ConfigSettings = field(default_factory=dict)
    editable: bool = False
    metadata: str = ""
    version: str = ""
    requirements: frozenset[Requirement] = frozenset()
    _declared_name: str = ""
    _was_edited: bool = False  # as of the end of its last build

    def __post_init__(self) -> None:
        self.root = self.root.resolve()

    def note_metadata(self, text: str) -> None:
        fields = email.parser.HeaderParser().parsestr(text)
        self.metadata, self._declared_name = text, fields.get("Name", "")
        self.version = fields.get("Version", "")
        self.requirements = frozenset(requirements_among(fields.get_all("Requires-Dist", [])))

    def require_project(self, typed: str) -> None:
        if not any((self.root / name).is_file() for name in ("pyproject.toml", "setup.py")):
            raise BuildError(
                f"{typed} has no setup.py and no pyproject.toml. "
                "Name the source folder or the sdist of a torch extension."
            )

    @cached_property
    def project(self) -> Project:
        try:
            return load_project(self.root)
        except BuildError as error:
            if not self.top:
                raise
            # A fetched source's folder is gone by the time that the user reads this.
            raise BuildError(str(error).replace(f"{self.root}/", "its ")) from None

    @property
    def name(self) -> str:
        """The canonical name. Until the backend has been asked, it may be a guess."""
        return canonicalize_name(self._declared_name or self.label)

    @property
    def has_known_name(self) -> bool:
        """Whether its metadata or its files give its name, which is otherwise its folder's."""
        return bool(self._declared_name or self._static_name)

    @property
    def label(self) -> str:
        """A name for messages: from its files, or else its folder's."""
        is_random = self.root.name.startswith(BARE_URL_FOLDER)
        return self._static_name or ("" if is_random else folder_name(self.root))

    @cached_property
    def _static_name(self) -> str:
        """The name in PKG-INFO, pyproject.toml or the text of setup.py, if there is one."""
        if (self.root / "PKG-INFO").is_file():
            return read_metadata(self.root / "PKG-INFO").get("Name", "")
        script = read_text(self.root / "setup.py")
        found = _NAME_IN_SETUP.search(script) or _NAME_BEFORE_VERSION.search(script)
        return str(self.project.table("project").get("name") or (found[1] if found else ""))

    @property
    def build_requirements(self) -> list[str]:
        texts = self.project.table("build-system").get("requires", [])
        texts = [text for text in texts if isinstance(text, str)] if isinstance(texts, list) else []
        return [canonicalize_name(requirement.name) for requirement in requirements_among(texts)]

    @cached_property
    def tree(self) -> SourceTree:
        """The source files as first read, without the outputs of earlier builds."""
        return self._read().without(self._outputs())

    @property
    def digest(self) -> str:
        return digest_of(self.tree.digest, str(self.root.relative_to(self.top or self.root)))

    def places(self, sites: Sequence[Path]) -> PathRoots:
        return PathRoots(self.top or self.root, sites, not self.top)

    def _read(self) -> SourceTree:
        return SourceTree.read(self.top or self.root, [self.cache.parent], may_give_up=not self.top)

    @property
    def _outputs_file(self) -> Path:
        return self.cache / "folders" / f"{digest_of(str(self.root))}.json"

    def _outputs(self) -> dict[str, str]:
        """Return the fingerprints of the files that earlier builds left in the user's folder."""
        with contextlib.suppress(OSError, ValueError, TypeError):
            return {} if self.top else dict(json.loads(self._outputs_file.read_bytes()))
        return {}

    @contextlib.contextmanager
    def tracking_outputs(self) -> Iterator[None]:
        """Record the files that a build in this block adds, so that they do not count as source."""
        sources = self.tree.files
        try:
            yield
        finally:
            if not self.top and self.tree.is_whole:
                after = self._read()
                new = {name: mark for name, mark in after.files.items() if name not in sources}
                self._was_edited = after.without(new).digest != self.tree.digest
                with contextlib.suppress(OSError):
                    self._outputs_file.parent.mkdir(parents=True, exist_ok=True)
                    self._outputs_file.write_text(json.dumps(new), encoding="utf-8")

    def has_changed(self) -> bool:
        """Whether the user's files changed during a build, or were too many to read."""
        return self._was_edited or not self.tree.is_whole
