"""The steps of one package's build: its habits, its plan, its cache entries and its receipt."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..._util.environ import patched_environ
from ..._util.files import scratch_folder
from ..._util.log import log
from ..._util.run import run
from ...builder.request import Request
from ...builder.startup.downloads import NO_WHEELS_VARIABLE
from ...probe.target import STAGE_VARIABLE
from ...spec import ConfigSettings
from ...spec.archs import format_archs
from ...spec.facts import VIEWS_NVCC, Sourced
from ...spec.flags import site_dirs
from ...spec.packages import Habits
from ...spec.plan import Plan
from ...spec.project_files import force_build_value, force_build_variable
from ...spec.settings import CONFIG_PREFIX, Settings, backend_settings, given_settings
from ...spec.variant import identity
from ...wheel.files import folder_binaries
from ...wheel.stamp import WheelCommand
from ..sources.installed import Receipt, Recipe
from ..sources.package import Package
from ..sources.source_tree import SourceTree, digest_of, outside_includes
from ..workspace import Workspace
from .backend_caller import BackendCaller
from .cache import Entry, Slot
from .inputs import Inputs, PathRoots, is_secret, outside_paths

# The settings that affect a wheel. The others only describe the build machine.
WHEEL_SETTINGS = (
    "cuda",
    "archs",
    "min-arch",
    "allow-cuda-mismatch",
    "audit",
    "guard",
    "debug-info",
    "stable-abi",
)
_IN_STAMP = ("cuda", "archs", "min-arch", "allow-cuda-mismatch", "audit", "fetch-toolkit")
_BUILD_OPTION = "--build-option"


@dataclass
class Builder:
    """One package's build. It is valid only inside `builder_for`, which sets its variables."""

    workspace: Workspace
    package: Package
    request: Request
    config: ConfigSettings
    scratch: Path
    # The packages that it needs and that we build, each with the digest of its source.
    neighbours: Mapping[str, str]
    provided: Collection[str]  # build requirements that must not come from an index
    plan: Plan | None = None
    _asked: Recipe = field(init=False)  # the user's request, before any habit changes it

    def __post_init__(self) -> None:
        self._asked = Recipe(
            given_settings(self.config), backend_settings(self.config), {**os.environ}
        )

    @property
    def habits(self) -> Habits:
        return self.workspace.habits.get(self.package.name, Habits())

    @property
    def may_use_cuda(self) -> bool:
        return self.package.name in self.workspace.habits or self.package.tree.may_use_cuda

    def relax_cuda_setting(self) -> None:
        """Turn `cuda=on` into `auto` for a package with no CUDA code, which it would fail."""
        if self.request.settings.cuda.value == "on" and not self.may_use_cuda:
            self.config = {**self.config, "torch.cuda": "auto"}
            settings = replace(self.request.settings, cuda=Sourced("auto", "the default"))
            self.request = replace(self.request, settings=settings)

    def apply_habits(self, *, cuda: bool, force_build: bool) -> None:
        """Set the variables and options that the package needs, except those that the user has set.

        `force_build` also sets any NAME_FORCE_BUILD variable that its setup.py mentions.
        """
        planned = self.plan.cuda if self.plan else None
        # With no GPU and no list from the user, the project's own default architectures win.
        archs = planned.archs if planned and (planned.archs_given or planned.has_gpu) else ()
        variables = self.habits.variables_for(cuda=cuda, archs=archs)
        if force_build and (name := force_build_variable(self.package.root)):
            variables.setdefault(name, force_build_value(self.package.root))
        if self.habits.block_download:
            variables[NO_WHEELS_VARIABLE] = "1"
        os.environ.update({n: v for n, v in variables.items() if not os.environ.get(n)})
        options = [*self.habits.build_options, *(self.habits.cuda_build_options if cuda else ())]
        if options and _BUILD_OPTION not in self.config:
            self.config = {**self.config, _BUILD_OPTION: options}

    def make_plan(self, *, fetch: bool) -> Plan:
        may_fetch = fetch and self.request.settings.fetch_toolkit.value != "off"
        self.plan = self.request.plan(fetch=may_fetch, exact=self.habits.exact_cuda)
        return self.plan

    def backend_caller(self) -> BackendCaller:
        editable = self.package.editable
        return BackendCaller.open(
            self.request, self.config, self.scratch, provided=self.provided, editable=editable
        )

    @property
    def _places(self) -> PathRoots:
        return self.package.places(self.workspace.sites)

    def slot(self, kind: str) -> Slot:
        """Return the package's cache slot. `kind` is "wheels" or "metadata".

        The key holds all that is known before a build. What the build reads is checked by
        `look_up`.
        """
        key = [
            _own_code(),
            self.package.digest,
            self.workspace.torch_build,
            [platform.machine(), platform.libc_ver(), self.request.isolated],
            [pair for pair in wheel_settings(self.request.settings).items() if pair[0] != "archs"],
            sorted(backend_settings(self.config).items()),
            self.habits,
        ]
        if kind == "wheels" and self.plan:
            key += [_toolchain(self.plan), self.package.stamp_source]
            key += [sorted({**self.workspace.protected, **self.neighbours}.items())]
        return Slot(self.workspace.cache / kind / digest_of(key))

    def look_up(self, slot: Slot) -> tuple[Entry | None, str]:
        """Return the entry whose inputs are unchanged, or else None and the reason for the miss."""
        differences = []
        for entry in slot.entries():
            changed = entry.inputs.changed_variables(os.environ)
            changed = changed or entry.inputs.changed_files(self._places)
            if not changed:
                return entry, ""
            differences.append(changed)
        if differences:
            return None, f"the cached build had another {', '.join(min(differences, key=len)[:3])}"
        return None, "no wheel for this torch is published or cached"

    def store(self, slot: Slot, file: Path) -> Inputs:
        """Cache a file that has just been built, and return the inputs that its build has read.

        Nothing is cached for an editable install, or if the source changed during the build.
        """
        package, reads, workspace = self.package, self.request.reads, self.workspace
        reads.folders.update(
            map(str, outside_includes(map(package.tree.root.joinpath, package.tree.files)))
        )
        plan = self.plan
        known = [
            workspace.scratch,
            workspace.cache,
            workspace.torch.root,
            Path(__file__).parents[2],
        ]
        known += [workspace.python.executable.parents[1] / "include"]
        known += [plan.cuda.toolkit.root] if plan and plan.cuda else []
        known += [site / "nvidia" for site in site_dirs(plan)] if plan else []
        paths = outside_paths(reads, self._places, known)
        names = {*reads.variables, *package.tree.mentioned_variables()}
        inputs = Inputs.of(names, paths, os.environ, self._places)
        if package.has_changed():
            why = (
                "has changed during the build" if package.tree.is_whole else "is too large to read"
            )
            log(f"{package.root} {why}, so the result is not cached", important=bool(self.plan))
        elif not package.editable:
            slot.add(file, inputs)
        return inputs

    def receipt(self, inputs: Inputs) -> Receipt:
        """Return the record of this build to install with the wheel. It holds no secrets."""
        workspace, settings, root = self.workspace, self.request.settings, self.package.root
        variables = inputs.repeatable(self._asked.variables)
        if settings.archs and not settings.archs_override_project:
            variables[settings.archs.source] = settings.archs.value
        kept = {k: v for k, v in self._asked.settings.items() if k in WHEEL_SETTINGS}
        return Receipt(
            "" if self.package.has_changed() else self.package.digest,
            identity(workspace.torch),
            workspace.torch_build,
            settings.archs.value if settings.archs else format_archs(workspace.gpus),
            Recipe(kept, _without_secrets(self._asked.backend_settings), variables),
            inputs,
            self.neighbours,
            list(folder_binaries(root, importable_only=True)) if self.package.editable else [],
            wheel_settings(settings) | kept,
        )

    def metadata(self) -> str:
        """Return the package's METADATA."""
        slot = self.slot("metadata")
        entry, _ = self.look_up(slot)
        if not (file := entry and entry.copy_to(self.scratch)):
            self.request = replace(self.request, known_torch=self.workspace.imported_torch)
            with self.package.tracking_outputs():
                file = self.backend_caller().make_metadata(self.scratch / "metadata")
            self.store(slot, file)
        self.package.note_metadata(file.read_text(encoding="utf-8", errors="replace"))
        return self.package.metadata


@contextlib.contextmanager
def builder_for(
    workspace: Workspace,
    package: Package,
    *,
    neighbours: Mapping[str, str] | None = None,
    provided: Collection[str] = (),
    shares_torch: bool = False,
) -> Iterator[Builder]:
    """Yield a package's Builder, with its variables set in this process.

    The settings and variables of the installed build are repeated, unless the user now gives
    others. `provided` are build requirements not to install from an index. `shares_torch` reuses
    the workspace's import of torch.
    """
    recipe = workspace.recipe_of(package.name)
    config = {
        **{CONFIG_PREFIX + key: value for key, value in recipe.settings.items()},
        **recipe.backend_settings,
        **workspace.config,
        **package.backend_settings,
    }
    if "TORCH_CUDA_ARCH_LIST" in os.environ and "torch.archs" not in workspace.config:
        config.pop("torch.archs", None)
    variables = {**recipe.variables, **os.environ, STAGE_VARIABLE: str(workspace.stage)}
    with patched_environ(variables), scratch_folder(workspace.scratch) as scratch:
        given = given_settings(config)
        command = WheelCommand(
            package.stamp_source,
            {key: given[key] for key in _IN_STAMP if key in given},
            [] if workspace.isolated else ["--no-isolation"],
        )
        request = replace(
            Request.from_command(config, package.root),
            isolated=workspace.isolated,
            command=command,
            temporary_folders=(workspace.scratch,),
            known_torch=workspace.imported_torch if shares_torch else None,
        )
        yield Builder(workspace, package, request, config, scratch, neighbours or {}, provided)


def wheel_settings(settings: Settings) -> dict[str, str]:
    """Return the settings that shape a wheel as text, by key. Defaults are included."""
    found = {key: getattr(settings, key.replace("-", "_")) for key in WHEEL_SETTINGS}
    return {key: str(setting.value) for key, setting in found.items() if setting}


def _without_secrets(settings: ConfigSettings) -> dict[str, str | list[str]]:
    return {key: value for key, value in settings.items() if not is_secret(key, value)}


@functools.cache
def _own_code() -> str:
    """Return a digest of torch-ext-build's own files."""
    return SourceTree.read(Path(__file__).parents[2]).files_digest


def _toolchain(plan: Plan) -> list[object]:
    """Return the compilers' versions and the architectures, for a cache key."""
    programs = [plan.compilers.cc, plan.compilers.cxx]
    parts: list[object] = [[words[1:] for words in programs]]
    if cuda := plan.cuda:
        programs += [(str(cuda.view / VIEWS_NVCC),), (str(cuda.toolkit.host_compiler),)]
        parts += [cuda.archs, cuda.archs_given, cuda.archs_override_project, cuda.has_gpu]
    return [*parts, *(run([*words, "--version"]).output for words in programs if words)]
