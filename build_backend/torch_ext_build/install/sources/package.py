"""One project's source: unpacked, fetched, or the user's own folder."""

from __future__ import annotations

import email.parser
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ..._util.errors import BuildError
from ..._util.files import digest_of, file_digest, read_text
from ..._util.run import run
from ...spec import ConfigSettings
from ...spec.kernels import Kernels
from ...spec.project_files import BuildFiles
from ...spec.pyproject import Project, folder_name, load_project, requirements_among
from ...wheel.archive import read_metadata

BARE_URL_FOLDER = "pip-req-build-"  # starts the name of pip's folder for a URL with no name
_NAME_IN_SETUP = re.compile(r"""(?:PACKAGE_NAME|setup\(\s*name)\s*=\s*["']([\w.-]+)["']""")
_NAME_BEFORE_VERSION = re.compile(r"""\bname\s*=\s*["']([\w.-]+)["'],\s*version\s*=""")


@dataclass
class Package:
    """A project's source folder, and what is known of it so far."""

    root: Path
    top: Path | None  # a fetched source's top folder, or None for the user's own folder
    stamp_source: str = "."  # how the stamp names it
    backend_settings: ConfigSettings = field(default_factory=dict)
    editable: bool = False
    is_published: bool = False  # an index's sdist
    patches: Mapping[str, str] = field(default_factory=dict)  # those that it has, by name
    kernels: Kernels | None = None  # those that it has been cut down to
    is_named: bool = False  # by the user, as a folder or a URL
    metadata: str = ""
    version: str = ""
    requirements: frozenset[Requirement] = frozenset()
    _declared_name: str = ""

    def __post_init__(self) -> None:
        self.root = self.root.resolve()

    def note_metadata(self, text: str) -> None:
        fields = email.parser.HeaderParser().parsestr(text)
        self.metadata, self._declared_name = text, fields.get("Name", "")
        self.version = fields.get("Version", "")
        self.requirements = frozenset(requirements_among(fields.get_all("Requires-Dist", [])))

    @property
    def is_edited(self) -> bool:
        return bool(self.patches or self.kernels)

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
    def build_files(self) -> BuildFiles:
        return BuildFiles(self.root)

    @cached_property
    def digest(self) -> str:
        """A fetched source's identity, which must be read before it is built. A folder has none."""
        if not self.top:
            return ""
        # Many projects take their version from git.
        describe = ["git", "-C", str(self.top), "describe", "--always", "--tags", "--long"]
        revision = run([*describe, "--abbrev=40"]).output if (self.top / ".git").exists() else ""
        return digest_of(tree_digest(self.top), revision, str(self.root.relative_to(self.top)))


def tree_digest(root: Path) -> str:
    """Return a digest of the files under a folder, apart from git's own and Python's bytecode."""
    marks = []
    for folder, children, files in os.walk(root):
        children[:] = [name for name in children if name not in (".git", "__pycache__")]
        for path in (Path(folder, name) for name in (*files, *children) if name != ".git"):
            content = path.is_file() and (file_digest(path), path.stat().st_mode & 0o100)
            marks.append(
                (str(path.relative_to(root)), path.is_symlink() and os.readlink(path), content)
            )
    return digest_of(sorted(marks))
