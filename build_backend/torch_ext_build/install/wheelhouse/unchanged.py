"""Tells, with no resolver and no import of torch, that a folder would come out as it is.

The evidence lies in the cache, as it is of this machine. Without it the whole pipeline runs.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from ..._util.cache import keyed_digest
from ..._util.files import digest_of, file_digest, mark_used, restore_files
from ...probe.installers.pip_config import install_defaults
from ...spec.environment import hashed, without_noise
from ..outcome import BUILT, CACHED, KEPT, Outcome
from ..sources.requirements_file import read_file
from ..sources.source import Source
from ..sources.wanted import Wanted
from ..wheels.inputs import own_code
from ..wheels.states import FileStates
from ..workspace import Workspace
from .folder import LOCK, REQUIREMENTS
from .listings import Listed

_FORMAT = 1


def record_folder(cache: Path, folder: Path) -> Path:
    """Return the cache's place for what is known of a folder."""
    return cache / "wheelhouses" / digest_of(folder.parent.resolve() / folder.name)


class LastRun:
    """What the run that made a folder was asked for, and has depended on."""

    def __init__(self, workspace: Workspace, wanted: Wanted, folder: Path) -> None:
        self.workspace, self.wanted, self.folder = workspace, wanted, folder
        self._is_pinned = all(map(_is_pinned, wanted.sources))
        self._asked = ascii(list(self._request()))  # now, since the pipeline adds to it

    def outcomes(self) -> list[Outcome] | None:
        """Return the folder's packages if nothing has changed, or else None."""
        place = record_folder(self.workspace.cache, self.folder)
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            found, states = (
                json.loads((place / "run.json").read_bytes()),
                FileStates(self.workspace),
            )
            if (
                found["request"] == self._digest(found["named"])
                and all(states.of(label) == state for label, state in found["states"].items())
                and all(file_digest(self.folder / n) == sha for n, sha in found["files"].items())
            ):
                mark_used(place)
                return [
                    Outcome(
                        name,
                        version,
                        KEPT,
                        source,
                        "nothing has changed",
                        None,
                        self.folder / file,
                        is_minor=minor,
                    )
                    for name, version, source, file, minor in found["packages"]
                ]
        return None

    def watch_sources(self) -> dict[str, str]:
        """Return the state of the local files that pip may take. Call it before pip does."""
        workspace, states = self.workspace, FileStates(self.workspace)
        routes = workspace.routes
        urls = [index.url for index in (*routes.first, *routes.tied.values())]
        urls += [url for files in routes.files.values() for url in files]
        urls += [source.url for source in self.wanted.sources]
        for name in ("PIP_FIND_LINKS", "PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL"):
            urls += workspace.environ.get(name, "").split()
        paths = (Source("", url=url).path if ":" in url else url and Path(url) for url in urls)
        labels = [f"files in {path.expanduser().absolute()}" for path in paths if path]
        return {label: states.of(label) for label in labels}

    def remember(
        self, outcomes: Sequence[Outcome], listed: Sequence[Listed], sources: dict[str, str]
    ) -> None:
        """Store the evidence, unless a source can change unseen."""
        if not (self._is_pinned and all(map(self._is_fixed, outcomes))):
            return
        taken = (Source("", url=each.origin.get("url", "")).path for each in outcomes)
        labels, states = [f"file {path}" for path in taken if path], FileStates(self.workspace)
        sources = sources | {label: states.of(label) for label in labels}
        named = sorted({name for each in outcomes if each.receipt for name in each.receipt.named})
        wheels = {each.name: each.wheel.name for each in outcomes if each.wheel}
        lists = {name: file_digest(self.folder / name) for name in (LOCK, REQUIREMENTS)}
        record = {
            "named": named,
            "request": self._digest(named),
            "states": sources | {k: v for each in outcomes for k, v in (each.states or {}).items()},
            "files": lists | {each.file: each.sha256 for each in listed},
            "packages": [
                (o.name, o.version, o.source, wheels[o.name], o.is_minor) for o in outcomes
            ],
        }
        with contextlib.suppress(OSError):
            place = record_folder(self.workspace.cache, self.folder)
            restore_files(place, {"run.json": json.dumps(record).encode()})

    def _is_fixed(self, outcome: Outcome) -> bool:
        """Whether a package came from an index, a commit or a file that we watch, and is cached."""
        if outcome.result in (BUILT, CACHED) and outcome.states is None:
            return False
        if vcs := outcome.origin.get("vcs_info"):
            return bool(vcs["commit_id"] == vcs.get("requested_revision"))
        named = (source for source in self.wanted.sources if source.url)
        place = outcome.origin.get("url")
        return outcome.source == "index" or any(s.url.partition("#")[0] == place for s in named)

    def _digest(self, named: Collection[str]) -> str:
        variables = hashed(without_noise(self.workspace.environ, named), named)
        return keyed_digest(self.workspace.cache, self._asked, sorted(variables.items()))

    def _request(self) -> Iterator[object]:
        workspace, wanted = self.workspace, self.wanted
        yield _FORMAT, own_code(), workspace.torch_build, workspace.gpus, workspace.isolated
        yield sorted((name, each.identity) for name, each in workspace.installed.items())
        yield sorted(workspace.config.items()), workspace.packages, workspace.routes
        yield workspace.overrides.rules, wanted.projects, wanted.lock and wanted.lock.packages
        yield wanted.sources, wanted.typed, wanted.constraints, wanted.resolver_options
        yield wanted.no_deps, sorted(wanted.left_out), wanted.selection
        defaults = install_defaults(workspace.environ, workspace.python.executable.parents[1])
        yield defaults
        for option in ("--constraint", "--build-constraint", "--requirement"):
            for name in defaults.get(option, "").replace(os.devnull, "").split():
                read_file(listed := Wanted(), name, constraints=option != "--requirement")
                yield listed.sources, listed.constraints


def _is_pinned(source: Source) -> bool:
    """Whether a source means the same tomorrow. A repository's commit is checked afterwards."""
    if source.url:
        return bool(source.path or re.match(r"git\+|.*[#&]sha\d+=", source.url))
    return bool(re.fullmatch(r"===?[^,*]+", source.specifier)) or source.name == "torch"
