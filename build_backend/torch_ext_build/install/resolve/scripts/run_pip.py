"""Runs pip with what it has no options for: an index for each package, and overrides.

The arguments are a file with the rules, and then pip's own. It runs in the Python that pip works
for, which has no pip. If pip's insides are not as expected, it fails: no rule is ever skipped.
"""

from __future__ import annotations

import email.message
import importlib
import importlib.machinery
import importlib.util
import json
import re
import runpy
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any


def import_pip(folder: str) -> None:
    """Import the pip in `folder`, and none of the packages beside it."""
    spec = importlib.machinery.PathFinder.find_spec("pip", [folder])
    assert spec is not None
    assert spec.loader is not None
    sys.modules["pip"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["pip"])


def override_requirements(script: str, rules: Mapping[str, Any]) -> None:
    """Change each package's requirements where pip reads them, which is from an email header."""
    overridden, original = runpy.run_path(script)["overridden"], email.message.Message.get_all

    def get_all(self: Any, name: str, failobj: Any = None) -> Any:
        if name.lower() != "requires-dist":
            return original(self, name, failobj)
        owner, version = (str(self.get(key, "")) for key in ("Name", "Version"))
        return list(overridden(owner, version, original(self, name, []), rules))

    email.message.Message.get_all = get_all  # type: ignore[method-assign]


def route_packages(routes: Mapping[str, Any]) -> None:
    """Make pip look for each package only where the routes say."""
    collectors = importlib.import_module("pip._internal.index.collector").LinkCollector
    scopes = importlib.import_module("pip._internal.models.search_scope").SearchScope
    collect = collectors.collect_sources

    def collect_sources(self: Any, project_name: str, candidates_from_page: Any) -> Any:
        def among(indexes: Sequence[str], links: Sequence[str], read_page: Any) -> Any:
            scope = scopes(find_links=list(links), index_urls=list(indexes), no_index=False)
            return collect(collectors(self.session, scope), project_name, read_page)

        name, links = re.sub(r"[-_.]+", "-", project_name).lower(), self.search_scope.find_links
        if name in routes["files"]:
            return among([], routes["files"][name], lambda _: ())
        if index := routes["tied"].get(name):
            links = []
        else:
            usable = (i for i in routes["first"] if i["is_flat"] or not self.search_scope.no_index)
            index = next((each for each in usable if has(self.session, each, name)), None)
        if not index:
            return collect(self, project_name, candidates_from_page)
        if index["is_flat"]:
            return among([], [index["url"], *links], candidates_from_page)
        return among([index["url"]], links, candidates_from_page)

    collectors.collect_sources = collect_sources


def has(session: Any, index: Mapping[str, Any], name: str) -> bool:
    """Whether an index has a package. One that does not answer ends the run, as it may have it."""
    url = index["url"] if index["is_flat"] else f"{index['url'].rstrip('/')}/{name}/"
    if url.startswith("file:"):
        path = Path(importlib.import_module("pip._internal.utils.urls").url_to_path(url))
        if not index["is_flat"] or not path.exists():
            return path.exists()
        text = " ".join(map(str, path.iterdir())) if path.is_dir() else path.read_text("utf-8")
    else:
        try:
            response = session.get(url, headers={"Cache-Control": "max-age=0"})
        except Exception as error:
            sys.exit(f"ERROR: {describe(index, name)} does not answer ({type(error).__name__}).")
        if response.status_code in index["absent_codes"]:
            return False
        if not response.ok:
            sys.exit(f"ERROR: {describe(index, name)} answers with {response.status_code}.")
        text = response.text
    stem = name.replace("-", "[-_.]+") if index["is_flat"] else ""
    return bool(re.search(rf"(?i)(?<![\w.-]){stem}-\d" if stem else "", text))


def describe(index: Mapping[str, Any], name: str) -> str:
    place = index["name"] or re.sub(r"//[^/]*@", "//", index["url"])
    return f"{name} is taken from no later index, as the index {place}, which comes first,"


if __name__ == "__main__":
    given = json.loads(Path(sys.argv.pop(1)).read_bytes())
    del sys.path[0]
    import_pip(given["pip"])
    if any(given["overrides"].values()):
        override_requirements(given["override_script"], given["overrides"])
    if any(given["routes"].values()):
        route_packages(given["routes"])
    sys.exit(importlib.import_module("pip._internal.cli.main").main(sys.argv[1:]))
