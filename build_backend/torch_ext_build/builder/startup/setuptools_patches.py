"""Patches setuptools' build_ext, so that each compile is seen, is its own, and is done anew."""

from __future__ import annotations

import contextlib
import copy
import importlib
import os
from typing import Any

from ...launcher import LAUNCHER_VARIABLE, journal
from .options import Options


def through_launcher(compiler: str) -> str:
    """Return a shim for a compiler that setup.py names by path, which bypasses those on PATH."""
    from ...launcher.shim import compiler_words, write_shim  # late: this loads at every start

    launcher = os.environ.get(LAUNCHER_VARIABLE, "")
    home = os.path.dirname(os.path.dirname(launcher))
    if not launcher or "/" not in compiler or f"{home}/" in compiler:
        return compiler
    # Outside the folder of launchers, so that nvcc keeps it as the project's own -ccbin.
    return write_shim(os.path.join(home, "compilers"), launcher, compiler_words(compiler))


def patch(module: Any, options: Options) -> None:
    compiler = importlib.import_module("distutils.ccompiler").CCompiler
    set_executable, build_all = compiler.set_executable, module.build_ext.build_extensions

    def set_through_launcher(self: Any, key: str, value: Any) -> None:
        set_executable(self, key, value)
        if key.startswith(("compiler", "linker")) and (words := getattr(self, key)):
            setattr(self, key, [through_launcher(str(words[0])), *words[1:]])

    def build_extensions(self: Any) -> Any:
        _list_peers(self.extensions)
        if not options["is_incremental"]:  # in a folder that the project has named itself
            with contextlib.suppress(OSError):
                os.unlink(os.path.join(self.build_temp, ".ninja_log"))
        if self.parallel:
            _separate_folders(self)
        return build_all(self)

    compiler.set_executable = set_through_launcher
    module.build_ext.build_extensions = build_extensions


def _list_peers(extensions: list[Any]) -> None:
    """Tell the launcher which sources are about to be compiled with the same flags."""
    from ...launcher.headers.peers import MODULE_MACRO

    groups: dict[str, list[str]] = {}
    # setuptools still takes pairs of a name and a dict, which have none of these.
    for extension in (each for each in extensions if hasattr(each, "sources")):
        flags = extension.extra_compile_args
        flags = flags.get("cxx") if isinstance(flags, dict) else flags
        key = [flags, extension.define_macros, extension.undef_macros, extension.include_dirs]
        sources = (os.path.abspath(os.fsdecode(path)) for path in extension.sources)
        groups.setdefault(MODULE_MACRO.sub("", repr(key)), []).extend(sources)
    journal.record("peers", *map("\t".join, groups.values()))


def _separate_folders(command: Any) -> None:
    """Give each module its own objects and build.ninja, as they are built side by side."""

    def build_extension(extension: Any) -> None:
        own = copy.copy(command)
        own.build_temp = os.path.join(command.build_temp, extension.name)
        type(command).build_extension(own, extension)

    command.build_extension = build_extension
