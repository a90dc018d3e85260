"""The conditions under which a setup.py runs: torch's build helpers follow our plan."""

from __future__ import annotations

import configparser
import contextlib
import importlib
import os
import shlex
import sysconfig
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from unittest import mock

from .._util.errors import BuildError
from .._util.log import log
from .._util.run import environment
from ..discover.compiler import COMPILER_CACHES, cxx_command
from ..model.archs import Arch, merge
from ..model.plan import Plan
from ..planning.report import build_folder_name, write_guard
from .finish import audit_build
from .request import Request
from .setup_flags import apply_plan, has_cuda_sources, links_torch, without_fixed_rpaths
from .setup_imports import import_targets_torch


class _CudaIsOffError(BuildError, OSError):
    """Also an OSError, as torch's is: some projects catch it and go on without CUDA."""


@dataclass
class SetupRun:
    request: Request
    plan: Plan
    compiling: bool
    _archs: list[Arch] = field(default_factory=list)
    _modules: dict[str, Path] = field(default_factory=dict)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            stack.enter_context(environment(self._variables(scratch)))
            helpers = self._import_helpers()
            stack.enter_context(environment(self._compiler_cache(helpers, scratch)))
            stack.enter_context(mock.patch.multiple(helpers, create=True, **self._patches(helpers)))
            stack.enter_context(self._watching_extensions())
            yield

    def _variables(self, scratch: Path) -> dict[str, str]:
        cuda = self.plan.cuda
        variables = {
            "MAX_JOBS": str(self.plan.jobs.value),
            # torch looks for ninja on PATH, which lacks a venv that is not activated.
            "PATH": os.pathsep.join([os.environ.get("PATH", ""), sysconfig.get_path("scripts")]),
            "DIST_EXTRA_CONFIG": str(self._write_build_base(scratch / "setup.cfg")),
        }
        if cuda:
            variables |= {
                "CUDA_HOME": str(cuda.toolkit.root),
                "TORCH_CUDA_ARCH_LIST": ";".join(map(str, cuda.archs)),
                # The common way to tell a setup.py to use CUDA though it sees no GPU.
                "FORCE_CUDA": os.environ.get("FORCE_CUDA", "1"),
            }
        return variables

    def _write_build_base(self, path: Path) -> Path:
        """setuptools would otherwise package modules that an earlier torch left in build/."""
        config = configparser.RawConfigParser()
        config.read(os.environ.get("DIST_EXTRA_CONFIG", os.devnull), encoding="utf-8")
        config.read_dict({"build": {"build_base": f"build/{build_folder_name(self.plan)}"}})
        with path.open("w", encoding="utf-8") as file:
            config.write(file)
        return path

    def _import_helpers(self) -> Any:
        importlib.import_module("setuptools")  # the build's own, before the target's is in reach
        try:
            import_targets_torch(self.plan.target.interpreter)
            return importlib.import_module("torch.utils.cpp_extension")
        except (ImportError, OSError, ValueError) as error:
            raise BuildError(
                f"setup.py needs to import the torch in {self.plan.torch.root}, which fails: "
                f"{error}. Reinstall torch with its dependencies."
            ) from None

    def _compiler_cache(self, helpers: Any, scratch: Path) -> dict[str, str]:
        cache, cxx = self.plan.compiler_cache, cxx_command()
        torch_does_it = hasattr(helpers, "_wrap_compiler")
        if cache is None or torch_does_it or Path(cxx[0]).name in COMPILER_CACHES:
            return {}
        # torch takes CXX for one program's name, so the cache goes into a script.
        wrapper = scratch / "c++"
        wrapper.write_bytes(os.fsencode(f'#!/bin/sh\nexec {shlex.join([cache, *cxx])} "$@"\n'))
        wrapper.chmod(0o755)
        variables = {"CXX": str(wrapper)} if os.access(wrapper, os.X_OK) else {}
        if self.plan.cuda and "PYTORCH_NVCC" not in os.environ:
            variables["PYTORCH_NVCC"] = shlex.join([cache, str(self.plan.cuda.toolkit.nvcc)])
        return variables

    def _patches(self, helpers: Any) -> dict[str, Any]:
        # The plan has compared the versions already, and knows the override.
        patches = {"_check_cuda_version": lambda *_: None}
        if self.plan.cuda:
            return {**patches, "CUDA_HOME": str(self.plan.cuda.toolkit.root)}

        def cuda_extension(name: str, *args: Any, **options: Any) -> Any:
            if self.compiling:
                raise self._needs_cuda(name)
            # For an sdist or metadata it is enough to describe the extension.
            options.pop("dlink", None)
            options.pop("dlink_libraries", None)
            return helpers.CppExtension(name, *args, **options)

        return {**patches, "CUDA_HOME": None, "CUDAExtension": cuda_extension}

    def _needs_cuda(self, name: str) -> BuildError:
        return _CudaIsOffError(f"{name} needs CUDA, but {self.plan.why_no_cuda}.")

    def _watching_extensions(self) -> contextlib.AbstractContextManager[Any]:
        """Every build_ext, torch's and a project's own, ends up in this method of distutils."""
        base = importlib.import_module("distutils.command.build_ext").build_ext
        original = base.build_extension

        def build_extension(command: Any, extension: Any) -> None:
            for name in ("linker_so", "linker_so_cxx"):  # Python's own link line may have an rpath
                if linker := getattr(command.compiler, name, None):
                    setattr(command.compiler, name, without_fixed_rpaths(linker))
            uses_torch = links_torch(extension, self.plan)
            if uses_torch:
                self._correct(extension)
            original(command, extension)
            if uses_torch:
                self._write_guards(command, extension)

        return mock.patch.object(base, "build_extension", build_extension)

    def _correct(self, extension: Any) -> None:
        if has_cuda_sources(extension) and not self.plan.cuda:
            raise self._needs_cuda(extension.name)
        asked = self.request.settings.archs
        force_archs = asked is not None and asked.source != "TORCH_CUDA_ARCH_LIST"
        done = apply_plan(extension, self.plan, self.request.project.root, force_archs=force_archs)
        self._archs += done.archs
        for notice in done.notices:
            log(f"{extension.name}: {notice}")

    def _write_guards(self, command: Any, extension: Any) -> None:
        module = Path(command.get_ext_fullpath(extension.name))
        name = command.get_ext_fullname(extension.name).replace("/", ".")
        self._modules[name] = module
        plan = self.plan
        if plan.cuda:
            plan = replace(plan, cuda=replace(plan.cuda, archs=merge(self._archs)))
        project = command.distribution.get_name()
        editable = getattr(command, "editable_mode", False)
        # All of them again, as this extension may have been the first with CUDA code.
        for built, path in list(self._modules.items()):
            # A top-level module gets none: every such project would claim the same file name.
            if package := built.rpartition(".")[0]:
                source = command.get_finalized_command("build_py").get_package_dir(package)
                folder = Path(source) if editable else path.parent
                write_guard(folder, plan, project, has_cuda_code=bool(self._archs))
        if editable:  # its modules stay outside the wheel
            audit_build({name: module}, self.request, plan, editable=True)
