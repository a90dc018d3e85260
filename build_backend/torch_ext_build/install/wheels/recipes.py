"""What the user asks of one package's build, with what is repeated from the installed one."""

from __future__ import annotations

from collections.abc import Mapping

from packaging.utils import canonicalize_name

from ..._util.errors import BuildError
from ..._util.log import log, warn
from ..._util.redact import redact
from ...builder.setup_py import BUILD_OPTION
from ...spec.archs import format_archs
from ...spec.build_spec import BuildSpec
from ...spec.environment import is_named, is_of_tools, may_be_secret, requests_among
from ...spec.packages import PackageSettings, with_archs
from ...spec.project_files import force_build_variables
from ...spec.settings import (
    CONFIG_PREFIX,
    WHEEL_SETTINGS,
    backend_settings,
    given_settings,
    load_settings,
    wheel_settings,
)
from ...spec.variant import identity
from ...wheel.files import folder_binaries
from ..sources.package import Package
from ..sources.receipt import Receipt, Recipe
from ..workspace import OF_TORCH, Workspace


class Asked:
    """The settings and variables for one package.

    The installed build's settings hold unless the user gives others. Its variables do so only in a
    rebuild that the user has asked nothing new of, as after a change of torch.
    """

    def __init__(self, workspace: Workspace, package: Package) -> None:
        self._workspace, self._package = workspace, package
        self._earlier = earlier = workspace.recipe_of(package.name)
        self._is_repeat = package.name in workspace.repeated
        self._repeated = dict(earlier.variables) if self._is_repeat else {}
        self._own, options = (
            workspace.declared_by_user(package.name) if workspace.resolves else ({}, [])
        )
        self.config = {
            **{CONFIG_PREFIX + key: value for key, value in earlier.settings.items()},
            **earlier.backend_settings,
            **({BUILD_OPTION: options} if options else {}),
            **workspace.config,
            **package.backend_settings,
        }
        if "TORCH_CUDA_ARCH_LIST" in workspace.environ and "torch.archs" not in workspace.config:
            self.config.pop("torch.archs", None)
        # An empty value says that a variable of the installed build is to be left out.
        known = (*earlier.variables, *earlier.withheld_variables)
        self._dropped = {name for name in known if workspace.environ.get(name) == ""}
        environ = {**with_archs(self._repeated, ()), **workspace.staged_environ}
        self.environ = {name: value for name, value in environ.items() if name not in self._dropped}

    def package_variables(self, *, cuda: bool) -> dict[str, str]:
        """Return the variables of the package settings that the user's environment does not set."""
        listed = self._workspace.packages.get(self._package.name, PackageSettings())
        repeated = {
            n: v for n, v in self._repeated.items() if n not in (*self._own, *self._dropped)
        }
        variables = {**listed.variables_for(cuda=cuda), **repeated}
        return {n: value for n, value in variables.items() if not self._workspace.environ.get(n)}

    def check_nothing_is_missing(self, spec: BuildSpec) -> None:
        """Raise if a repeated build lacks a variable that the first had. Otherwise say so."""
        earlier, name = self._earlier, self._package.name
        given = {*spec.environ, *self._dropped, *force_build_variables(self._package.root)}
        missing = [
            each for each in (*earlier.variables, *earlier.withheld_variables) if each not in given
        ]
        missing = [each for each in missing if each not in self.package_variables(cuda=True)]
        missing += [f"-C {key}" for key in earlier.withheld_settings if key not in self.config]
        if missing and self._is_repeat:
            raise BuildError(
                f"it was built with {', '.join(missing)}, whose value is not stored. Give that "
                f"again, or an empty value to build without it. A variable that is declared "
                f"in [tool.torch-ext-build.packages.{name}] is stored."
            )
        if missing:
            warn(f"the installed {name} was built with {', '.join(missing)}, and this build is not")
        if earlier.patches and not self._package.patches:
            warn(f"the installed {name} has {', '.join(earlier.patches)}, and this build has not")
        if earlier.kernels and not self._package.kernels:
            warn(f"the installed {name} has only the kernels {earlier.kernels}, and this build all")
        if self._is_repeat and (others := [n for n in earlier.other_variables if n not in given]):
            unnamed = "which its build files do not name"
            log(f"{name} is rebuilt without {', '.join(others)}, {unnamed}", important=True)
        if kept := [
            f"-C {k}={v}" for k, v in self.config.items() if k not in self._workspace.config
        ]:
            log(
                f"{name} is built with {' '.join(kept)}",
                important=bool(earlier.settings or earlier.backend_settings),
            )

    def _overrides(self) -> list[str]:
        """Return the overrides of its own requirements, and of torch's libraries."""
        names = {canonicalize_name(needed.name) for needed in self._package.requirements}
        by_name = self._workspace.overrides.by_name
        chosen = (by_name[n] for n in by_name if n in names or OF_TORCH.fullmatch(n))
        lines = (source.line for sources in chosen for source in sources)
        return [line for line in lines if redact(line) == line]

    def receipt(self, build: str, against: Mapping[str, str]) -> Receipt:
        """Return the record of this build, and remember what must not be stored in it."""
        workspace, package, files = self._workspace, self._package, self._package.build_files
        settings = load_settings(self.config, self.environ, package.project, package.root)
        listed = workspace.packages.get(package.name, PackageSettings()).variables_for(cuda=True)
        given = {**self._repeated, **self._own, **workspace.environ}
        variables = {
            name: value
            for name, value in requests_among(
                given, [*files.variables, *listed, *self._repeated]
            ).items()
            if value
        }
        declared = {n for n in variables if n in listed or n in self._repeated or is_of_tools(n)}
        stored = {n: variables[n] for n in sorted(declared) if not may_be_secret(n, variables[n])}
        if settings.archs and not settings.archs_override_project:
            stored[settings.archs.source] = settings.archs.value
        unstored = sorted(variables.keys() - stored.keys())
        withheld = [
            name for name in unstored if name in declared or is_named(name, files.variables)
        ]
        kept = {k: v for k, v in given_settings(self.config).items() if k in WHEEL_SETTINGS}
        backends = backend_settings(self.config)
        secret = [key for key, value in backends.items() if may_be_secret(key, value)]
        receipt = Receipt(
            source=package.digest,
            build=build,
            torch=identity(workspace.torch),
            torch_build=workspace.torch_build,
            archs=settings.archs.value if settings.archs else format_archs(workspace.gpus),
            settings=wheel_settings(settings) | kept,
            recipe=Recipe(
                kept,
                {key: value for key, value in backends.items() if key not in secret},
                stored,
                withheld_settings=secret,
                withheld_variables=withheld,
                other_variables=[name for name in unstored if name not in withheld],
                patches=package.patches,
                kernels=str(package.kernels or ""),
                kernel_rule=workspace.kernel_rule_of(package.name) if package.kernels else {},
                overrides=self._overrides(),
            ),
            named=sorted(files.variables),
            against=against,
            modules=list(folder_binaries(package.root, importable_only=True))
            if package.editable
            else [],
        )
        receipt.remember(workspace.cache, variables)
        return receipt
