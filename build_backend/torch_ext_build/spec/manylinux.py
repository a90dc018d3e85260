"""What the tag manylinux_2_28 promises of a system (PEP 600). The figures are auditwheel's."""

from __future__ import annotations

import platform
import re

from .._util.errors import BuildError
from ..payload.fit import numbers

GLIBC = (2, 28)
_NEWEST_VERSIONS = {
    "GLIBC": GLIBC,
    "GLIBCXX": (3, 4, 24),
    "CXXABI": (1, 3, 11),
    "GCC": (7, 0, 0),
    "LIBATOMIC": (1, 2),
    "ZLIB": (1, 2, 9),
}
_UNNUMBERED_VERSIONS = ("CXXABI_TM_1", "CXXABI_FLOAT128")
SYSTEM_LIBRARY = re.compile(
    r"lib(c|m|stdc\+\+)\.so\.6|lib(dl|resolv)\.so\.2|libpthread\.so\.0|ld-linux[\w-]*\.so\.\d"
    r"|lib(gcc_s|atomic|mvec|anl|rt|nsl|util|z|expat)\.so\.1"
)
# Installers import a module of this name, and ask it which tags the system takes.
OVERRIDE_MODULE = f"def manylinux_compatible(*version):\n    return version[:2] <= {GLIBC}\n"


def own_tag() -> str:
    return f"manylinux_{GLIBC[0]}_{GLIBC[1]}_{platform.machine()}"


def parse_platform(text: str) -> str:
    """Return the tag that --platform names. It may leave out the CPU."""
    typed = re.sub(r"[-.]", "_", text.strip().lower())
    if own_tag() not in (typed, f"{typed}_{platform.machine()}"):
        raise BuildError(
            f"--platform {text} cannot be built here. This machine builds {own_tag()}, which "
            "newer systems load too. For another CPU, build on a machine that has it."
        )
    return own_tag()


def has_version(name: str) -> bool:
    """Whether every such system has a symbol version, such as GLIBCXX_3.4.21."""
    family, _, number = name.partition("_")
    if not re.fullmatch(r"[\d.]+", number):
        return name in _UNNUMBERED_VERSIONS
    return tuple(numbers(number)) <= _NEWEST_VERSIONS.get(family, ())


def is_promised_by(tag: str) -> bool:
    """Whether a wheel with this platform tag says that it runs on every such system."""
    found = re.match(r"manylinux_(\d+)_(\d+)_", tag)
    if found:
        return (int(found[1]), int(found[2])) <= GLIBC
    return tag == "any" or tag.startswith("manylinux")
