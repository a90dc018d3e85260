"""Types of the launcher's inputs. The launcher imports this module only for type checking."""

from __future__ import annotations

from typing import Protocol, TypedDict

from .fatbin import Code


class CudaRules(TypedDict):
    view: str
    nvcc: str  # the compiler itself, and not the view's script that leads to the launcher
    major: int
    host_compiler: str
    archs: list[tuple[int, str, bool]]  # number, suffix, and whether PTX is wanted
    overrides_project: bool
    supported: list[int]
    has_gpu: bool
    has_minimum: bool  # min-arch says that the code supports all of `archs`
    was_guessed: bool  # the project has asked for the GPU, and there is none
    static_runtime: bool


class Rules(TypedDict):
    """The parts of a plan that affect a compiler command."""

    torch_version: str
    torch_root: str
    definitions: dict[str, str]
    standard: int  # 0 leaves the project's
    include_dirs: list[str]  # what torch's headers need besides themselves
    site_dirs: list[str]  # those with NVIDIA's wheels
    python_flags: list[str]  # what Python was compiled with, which setuptools passes on
    debug_info: bool
    editable: bool
    maps_every_source: bool
    repeatable: bool
    home: str  # the cache
    precompiles_headers: bool
    compiler_cache: str | None
    compile_prefix: list[str]  # ccache's prefix_command, such as distcc
    cuda: CudaRules | None


class Files(Protocol):
    """The file system queries that the rules may make. Tests pass a fake."""

    source_root: str | None

    def exists(self, path: str) -> bool: ...

    def resolve(self, path: str) -> str: ...

    def link_target(self, path: str) -> str: ...

    def text(self, path: str) -> str: ...

    def device_code(self, path: str) -> set[Code]: ...
