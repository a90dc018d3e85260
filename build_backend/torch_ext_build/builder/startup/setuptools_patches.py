"""Tells the launcher which sources setuptools is about to compile with the same flags."""

from __future__ import annotations

import json
import os
from typing import Any


def list_peers(module: Any) -> None:
    """Patch setuptools' build_ext to publish its sources, grouped by their flags."""
    original = module.build_ext.build_extensions

    def build_extensions(self: Any) -> Any:
        from ...launcher.headers.peers import MODULE_MACRO, PEERS_VARIABLE
        from ...launcher.memory_file import open_memory_file

        groups: dict[str, list[str]] = {}
        # setuptools still takes pairs of a name and a dict, which have none of these.
        for extension in (each for each in self.extensions if hasattr(each, "sources")):
            flags = extension.extra_compile_args
            flags = flags.get("cxx") if isinstance(flags, dict) else flags
            key = [flags, extension.define_macros, extension.undef_macros, extension.include_dirs]
            sources = (os.path.abspath(os.fsdecode(path)) for path in extension.sources)
            groups.setdefault(MODULE_MACRO.sub("", repr(key)), []).extend(sources)
        with open(open_memory_file("peers"), "w", encoding="ascii") as file:
            json.dump(list(groups.values()), file)
            file.flush()
            os.environ[PEERS_VARIABLE] = f"/proc/{os.getpid()}/fd/{file.fileno()}"
            try:
                return original(self)
            finally:
                os.environ.pop(PEERS_VARIABLE, None)

    module.build_ext.build_extensions = build_extensions
