"""Tries torch with other versions of its own libraries, and lets later builds use those."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from ..._util.errors import BuildError
from ..._util.run import prepend
from ...probe.torch import import_torch
from ...spec.facts import Torch
from ..workspace import Workspace
from .checks import names_in


def switch_libraries(
    workspace: Workspace, wheels: Mapping[str, Path], replaced: Collection[str]
) -> None:
    """Raise unless torch will load the libraries of these staged wheels, and work with them.

    `replaced` names all the installed packages that go.
    """
    stage, mapped = workspace.stage, {p.name: p for p in workspace.imported_torch.libraries}
    files = [stage / name for wheel in wheels.values() for name in names_in(wheel)]
    new = {path.name: path for path in files if ".so." in path.name}
    for old in (workspace.installed[name] for name in wheels if name in workspace.installed):
        for name in mapped.keys() & {Path(file).name for file in old.binaries} - new.keys():
            raise BuildError(
                f"torch needs {name}, which the new {old.name} lacks. Stay in its major version."
            )
    _complete_stage(workspace, replaced)
    stems = {name.partition(".so")[0]: path for name, path in mapped.items()}
    olds = {p: stems[stem] for p in new.values() if (stem := p.name.partition(".so")[0]) in stems}
    _require_loaded(workspace, olds)
    preload = ":".join(map(str, olds))
    try:
        torch = _import(workspace, LD_PRELOAD=prepend(preload, workspace.environ.get("LD_PRELOAD")))
    except BuildError as error:
        cause = str(error).replace(f"{stage}/", "")
        raise BuildError(
            f"torch {workspace.torch.version} cannot be imported with the new {', '.join(wheels)} "
            f"({cause}). Override it with another version. Nothing was installed."
        ) from None
    workspace.preload, workspace.imported_torch = preload, torch


def _complete_stage(workspace: Workspace, replaced: Collection[str]) -> None:
    """Link NVIDIA's other files into the stage, as its libraries find each other by folder."""
    for each in (each for each in workspace.installed.values() if each.name not in replaced):
        for name in (name for name in each.file_names if name.startswith("nvidia/")):
            if ".py" not in name and not os.path.lexists(link := workspace.stage / name):
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(each.info.parent / name)


def _require_loaded(workspace: Workspace, olds: Mapping[Path, Path]) -> None:
    """Raise if torch would go on loading a copy that lies elsewhere, as below a layered venv."""
    site, stage = workspace.python.install_dir, workspace.stage
    assert site is not None
    staying = {new: old for new, old in olds.items() if not old.is_relative_to(site.resolve())}
    if not staying:
        return
    path = workspace.environ.get("LD_LIBRARY_PATH", "").replace(str(site), str(stage))
    loaded = _import(workspace, LD_LIBRARY_PATH=path).libraries
    for new, old in staying.items():
        if new.resolve() not in loaded:
            folder = site / new.parent.relative_to(stage)
            cure = f"Put {folder} first in LD_LIBRARY_PATH, now and when you train"
            if "-packages/" in str(old):  # torch's RPATH comes before that variable
                cure = "Run this in the environment that has torch"
            raise BuildError(f"torch would go on loading {old}, and not the new one. {cure}.")


def _import(workspace: Workspace, **variables: str) -> Torch:
    environ = {**workspace.python.environ, **variables}
    environ["PYTHONPATH"] = prepend(workspace.stage, environ.get("PYTHONPATH"))
    return import_torch(replace(workspace.python, environ=environ), workspace.torch.root)
