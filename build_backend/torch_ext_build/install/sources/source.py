"""Parses sources in pip's syntax: a path, a requirement or a URL."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from packaging.markers import InvalidMarker, Marker
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename

from ..._util.errors import BuildError
from ..._util.redact import redact, without_credentials
from ...probe.pins import parse_version
from ...spec.pyproject import marker_holds

ARCHIVES = (".whl", ".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz", ".tar.xz", ".txz")
_URL = re.compile(r"[a-z][a-z+]*://|(git\+)?file:")
_NAMED_URL = re.compile(r"([A-Za-z0-9][\w.-]*)\s*(\[[^]]*\])?\s*@\s*(\S.*)")
_EXTRAS = re.compile(r"(.+?)(\[[\w\s,.-]*\])?")


@dataclass(frozen=True)
class Source:
    typed: str  # for messages
    name: str = ""  # canonical. A path or a URL need not say it
    extras: str = ""  # with their brackets
    specifier: str = ""
    url: str = ""  # a path is a file: URL
    marker: str = ""
    options: str = ""  # of its line in a requirements file, such as --hash
    editable: bool = False

    @property
    def path(self) -> Path | None:
        """The project's folder or archive, if it is on this machine."""
        parts = urlsplit(self.url)
        if parts.scheme != "file":
            return None
        path = Path(unquote(parts.path, errors="surrogateescape"))
        return path / self.subdirectory if path.is_dir() else path

    @property
    def subdirectory(self) -> str:
        return _fragment(self.url, "subdirectory")

    @property
    def label(self) -> str:
        return self.name or redact(self.typed).partition("#")[0].rstrip("/").rpartition("/")[2]

    def accepts(self, version: str) -> bool:
        """Whether a version meets its specifier. One that is unknown or invalid does."""
        found = parse_version(version)
        return not found or SpecifierSet(self.specifier).contains(found, prereleases=True)

    @property
    def extra_names(self) -> list[str]:
        return [name.strip() for name in self.extras.strip("[]").split(",")]

    @property
    def requirement(self) -> str:
        """A named source as a requirement, without its marker."""
        return f"{self.name}{self.extras}{f' @ {self.url}' if self.url else self.specifier}"

    @property
    def fits_in_file(self) -> bool:
        """Whether pip can read its line from a file, where " -" in a path would start an option."""
        return not (self.extras and not self.name and re.search(r"\s[-#]|\$\{", str(self.path)))

    @property
    def line(self) -> str:
        """The source as a line of a requirements file."""
        if self.url:
            text = self.requirement if self.name else self.url
            if not self.name and self.extras and self.path:
                text = f"{self.path}{self.extras}"  # a URL cannot have extras
            elif self.name and not self.extras and self.url.startswith("git+file:"):
                # Before 24.1, pip takes no URL without a host after a name.
                text = f"{self.url}{'&' if '#' in self.url else '#'}egg={self.name}"
        else:
            text = self.requirement
        return " ".join(filter(None, (text, self.marker and f"; {self.marker}", self.options)))

    def as_installed(self, name: str, version: str) -> Source:
        return replace(self, name=name, specifier=f"=={version}", url="", options="")


def parse_source(text: str, *, names: Collection[str] | None = None) -> Source:
    """Parse one source.

    With `names`, a bare word is a path unless it is among them, so that a mistyped folder never
    fetches a stranger's package. Without `names`, as in a requirements file, it is a package.
    """
    typed = text = text.strip()
    if os.path.exists(text) and (names is not None or _looks_like_path(text)):
        return _parse_location(typed, text)
    is_url = bool(_URL.match(text) or _NAMED_URL.fullmatch(text))
    text, *markers = re.split(r"\s;|;\s" if is_url else ";", text, maxsplit=1)
    text, marker = text.strip(), "".join(markers).strip()
    try:
        marker = marker and str(Marker(marker))
    except InvalidMarker:
        example = '; python_version < "3.12"'
        raise BuildError(f"{typed!r} has a bad marker. Write it as in: {example}") from None
    if re.match(r"git@[^/:]+:", text):
        raise BuildError(f"write {text} as pip does: git+ssh://{text.replace(':', '/', 1)}")
    if not _URL.match(text) and (named := _NAMED_URL.fullmatch(text)) and "/" in named[3]:
        source = _parse_location(typed, named[3])
        return replace(
            source, name=canonicalize_name(named[1]), extras=named[2] or "", marker=marker
        )
    bare = _split_extras(text)[0]
    is_word = names is not None and re.fullmatch(r"[\w.-]*", bare)
    is_name = is_word and canonicalize_name(bare) in (names or ()) and not os.path.exists(bare)
    if _URL.match(text) or _looks_like_path(text) or (is_word and not is_name):
        return replace(_parse_location(typed, text), marker=marker)
    try:
        wanted = Requirement(text)
    except InvalidRequirement as error:
        hint = " Write == for one version." * bool(re.search(r"[^=<>!~]=[^=]", text))
        reason = str(error).splitlines()[0]
        raise BuildError(f"{typed!r} is no path, URL or requirement ({reason}).{hint}") from None
    extras = f"[{','.join(sorted(wanted.extras))}]" if wanted.extras else ""
    return Source(typed, canonicalize_name(wanted.name), extras, str(wanted.specifier), "", marker)


def editable_source(text: str) -> Source:
    """Parse an -e source. Only a folder is editable: a repository is built like any other."""
    source = parse_source(text, names=())
    return replace(source, editable=bool(source.path and source.path.is_dir()))


def sources_of(requirements: Iterable[Requirement], extras: Sequence[str]) -> list[Source]:
    """Return the requirements that apply here, with these extras."""
    return [
        Source(
            str(r),
            canonicalize_name(r.name),
            f"[{','.join(r.extras)}]",
            str(r.specifier),
            r.url or "",
        )
        for r in requirements
        if any(marker_holds(str(r.marker or ""), extra.strip()) for extra in extras)
    ]


def _looks_like_path(text: str) -> bool:
    return "/" in text or text.startswith((".", "~")) or text.endswith(ARCHIVES)


def _split_extras(text: str) -> tuple[str, str]:
    found = _EXTRAS.fullmatch(text)
    return (found[1], found[2] or "") if found and not os.path.exists(text) else (text, "")


def _parse_location(typed: str, text: str) -> Source:
    """Return the source for a path or a URL."""
    location, extras = _split_extras(text)
    if not _URL.match(location):
        path = Path(os.path.expanduser(location)) if location[:1] == "~" else Path(location)
        if not location or not path.exists():
            is_word = re.fullmatch(r"[A-Za-z][\w-]*", location)
            hint = f" For a package on an index, write {location}==VERSION or '{location}>=0'."
            raise BuildError(
                f"{location or 'an empty source'} does not exist. "
                f"Name a project's folder or its sdist file.{hint if is_word else ''}"
            )
        location = path.resolve().as_uri()
    elif location.startswith("http") and re.search(r"\.git(@[^/]+)?(#|$)", location):
        raise BuildError(f"{location} is a repository. Write it as git+{location}")
    name = _fragment(location, "egg").partition("[")[0] or _wheel_name(location)
    return Source(typed, name and canonicalize_name(name), extras, url=location)


def _fragment(url: str, key: str) -> str:
    return parse_qs(urlsplit(url).fragment).get(key, [""])[0]


def _wheel_name(url: str) -> str:
    try:
        return parse_wheel_filename(unquote(urlsplit(url).path).rpartition("/")[2])[0]
    except InvalidWheelFilename:
        return ""


def split_git_url(url: str) -> tuple[str, str]:
    """Return the repository and the ref of a git+ URL."""
    parts = urlsplit(url.removeprefix("git+").partition("#")[0])
    if "@" not in parts.path:
        return parts.geturl(), ""
    path, _, ref = parts.path.rpartition("@")
    return parts._replace(path=path).geturl(), unquote(ref)


def bare_url(url: str) -> str:
    """Return a URL as direct_url.json has it: with no credentials, ref or fragment."""
    url = split_git_url(url)[0] if url.startswith("git+") else url.partition("#")[0]
    return unquote(without_credentials(url)).rstrip("/")
