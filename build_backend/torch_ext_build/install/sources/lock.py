"""Reads a uv.lock or a pylock.toml: the packages that it has for the target, and their files."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import packaging
from packaging.markers import Marker
from packaging.tags import parse_tag

from ..._util.errors import BuildError
from ..._util.files import read_text, scratch_folder
from ...probe.interpreter import run_script
from ...probe.tools import require_package
from ...spec.facts import Interpreter
from ...spec.manylinux import OVERRIDE_MODULE
from ...spec.pyproject import load_toml
from . import uv_lock
from .source import Source
from .uv_project import Selection

_SCRIPT = Path(__file__).with_name("scripts") / "report_platform.py"
_UNKNOWN = {"unknown": ""}  # in place of the hashes of a local file, of which uv records none


@dataclass(frozen=True)
class Locked:
    """One package of a lock. It has files if it is from an index, or a URL, or neither here."""

    version: str  # a folder's may be unknown
    source: Source
    wheel: str = ""  # the URL of the best for the target, with its hash
    sdist: str = ""

    @property
    def files(self) -> list[str]:
        return [url for url in (self.wheel, self.sdist) if url]


@dataclass(frozen=True)
class Lock:
    path: Path
    packages: Mapping[str, Locked]
    graph: uv_lock.Graph | None  # a pylock.toml has none


def read_lock(
    path: Path,
    python: Interpreter,
    selection: Selection,
    member: str,
    *,
    everything: bool = False,
    is_portable: bool = False,
) -> Lock:
    """Return what a lock has for the target. `everything` adds all of a uv.lock's extras.

    With `is_portable`, the target counts as the system that --platform names.
    """
    require_package("packaging", "26.1")
    from packaging import pylock

    is_uv, (markers, tags) = path.name == "uv.lock", _platform_of(python, is_portable=is_portable)
    text = (
        uv_lock.export(path, selection, member, everything=everything) if is_uv else read_text(path)
    )
    table = load_toml(text, path)
    try:
        lock = pylock.Pylock.from_dict(_made_valid(table, markers) if is_uv else table)
        extras, groups = ((), ()) if is_uv else (selection.extras, selection.groups)
        known = {
            *(lock.extras or ()),
            *(lock.dependency_groups or ()),
            *(lock.default_groups or ()),
        }
        if unknown := [name for name in (*extras, *groups) if name not in known]:
            raise BuildError(f"{path} has no extra or group {unknown[0]}.")
        select = partial(
            pylock.Pylock.select,
            environment=markers,
            tags=[tag for text in tags for tag in parse_tag(text)],
            extras=extras,
            dependency_groups=[*(lock.default_groups or ()), *groups],
        )
        list(select(replace(lock, packages=[])))  # checks the Python and the platform
        packages: dict[str, Locked] = {}
        for each in lock.packages:  # one by one, as a package that is not wanted may have no wheel
            try:
                found = [
                    _locked(*pair, path.parent) for pair in select(replace(lock, packages=[each]))
                ]
            except pylock.PylockSelectError:
                found = [Locked(str(each.version), Source(each.name, each.name))]
            if found and packages.setdefault(each.name, found[0]) is not found[0]:
                raise BuildError(f"{path} has {each.name} twice for this platform. Lock again.")
    except pylock.PylockValidationError as error:
        raise BuildError(f"{path} is no valid lock file: {error}. Lock again.") from None
    except pylock.PylockSelectError as error:
        raise BuildError(f"{path} does not serve {python.executable}: {error}.") from None
    if not is_uv:
        return Lock(path, packages, None)
    uv_lock.require_current(path, python.executable)
    versions = {name: "" if each.source.url else each.version for name, each in packages.items()}
    return Lock(path, packages, uv_lock.Graph(path, versions, markers))


def _made_valid(table: dict[str, Any], markers: dict[str, str]) -> dict[str, Any]:
    """Mend uv's export: it has no files for a cancelled package, and no hashes for local ones."""
    packages = table.get("packages", [])
    table["packages"] = [
        p for p in packages if not p.get("marker") or Marker(p["marker"]).evaluate(markers)
    ]
    for package in table["packages"]:
        for file in (*package.get("wheels", []), package.get("sdist"), package.get("archive")):
            if file:
                file["hashes"] = file.get("hashes") or _UNKNOWN
    return table


def _platform_of(python: Interpreter, *, is_portable: bool) -> tuple[Any, Sequence[str]]:
    """Return the target's marker variables and wheel tags. It need not have `packaging`."""
    with scratch_folder() as folder:
        (folder / "packaging").symlink_to(Path(packaging.__file__).parent)
        if is_portable:
            (folder / "_manylinux.py").write_text(OVERRIDE_MODULE, encoding="ascii")
        environ = {**python.environ, "PYTHONPATH": str(folder)}
        report = run_script(python.executable, _SCRIPT, environ, 60)
    return report["markers"], report["tags"]


def _locked(package: Any, chosen: Any, folder: Path) -> Locked:
    name, version = str(package.name), str(package.version or "")
    inner = getattr(chosen, "subdirectory", None)
    if chosen is package.directory:
        url = (folder / chosen.path / (inner or "")).resolve().as_uri()
        return Locked(version, Source(url, name, url=url, editable=bool(chosen.editable)))
    url = chosen.url or (folder / chosen.path).resolve().as_uri()
    if chosen is package.vcs:
        url = f"{chosen.type}+{url}@{chosen.commit_id}" + f"#subdirectory={inner}" * bool(inner)
        return Locked(version, Source(url, name, url=url))
    url = _url_of(chosen, folder)
    if chosen is package.archive:
        url += f"{'&' if '#' in url else '#'}subdirectory={inner}" * bool(inner)
        return Locked(version, Source(url, name, url=url))
    version = version or chosen.filename.removesuffix(".tar.gz").split("-")[1]
    source = Source(f"{name}=={version}", name, specifier=f"=={version}")
    sdist = _url_of(package.sdist, folder) if package.sdist else ""
    return Locked(version, source, "" if chosen is package.sdist else url, sdist)


def _url_of(file: Any, folder: Path) -> str:
    """Return a file's URL with its hash as the fragment, which pip checks."""
    url = str((folder / file.path).resolve().as_uri() if file.path else file.url).partition("#")[0]
    if file.hashes == _UNKNOWN:
        return url
    for kind in ("sha256", "sha512", "sha384", "sha224", "sha1", "md5"):
        if kind in file.hashes:
            return f"{url}#{kind}={file.hashes[kind]}"
    raise BuildError(f"pip cannot check the {', '.join(file.hashes)} of {url}. Lock with sha256.")
