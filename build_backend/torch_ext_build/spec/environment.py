"""Sorts environment variables: those that a build gets, that are hashed, and that are stored."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

from .._util.redact import redact

_SCHEDULER = r"(SLURMD?|SRUN|SBATCH|SALLOC|PMIX?|PBS|LSB)_\w+"
# What shells, terminals, CI systems and schedulers set anew for each session or job.
_NOISE = re.compile(
    r"CI|HOSTNAME|TERM|COLUMNS|LINES|DISPLAY|MAIL|STY|WINDOW(ID)?|COLORTERM|LS_COLORS|PS[0-4]"
    r"|PROMPT_COMMAND|HIST[A-Z]+|TMUX(_PANE)?|INVOCATION_ID|JOURNAL_STREAM|VIRTUAL_ENV_PROMPT"
    r"|SSH_(CLIENT|CONNECTION|TTY)|XDG_(SESSION_\w+|RUNTIME_DIR|VTNR)|PYTEST_CURRENT_TEST"
    r"|BUILD_(ID|NUMBER|TAG|URL|DISPLAY_NAME)|JOB_(NAME|URL)|EXECUTOR_NUMBER|NODE_NAME"
    r"|(TERM|VSCODE|ITERM|DBUS|CI|GITHUB|RUNNER|ACTIONS|GITLAB|BUILDKITE|CIRCLE|JENKINS)_\w+"
    rf"|{_SCHEDULER}|KUBERNETES_\w+"
    r"|\w+_(SERVICE_(HOST|PORT\w*)|PORT_\d+_(TCP|UDP)\w*)"
)
_OF_SHELL = ("PWD", "OLDPWD", "SHLVL", "_")  # the build's own shell sets them again
_CREDENTIAL = re.compile(
    r"\w+_(TOKEN|PASSWORD|SECRET|(API|ACCESS)_KEY(_ID)?|ASKPASS|CA_BUNDLE)|SSH_(AUTH_SOCK|AGENT_PID)"
    r"|SSL_CERT_(FILE|DIR)|GIT_SSL_CAINFO|KRB5CCNAME"
)
# These say only how fast and over which network to build. Our own settings count by their values.
_UNHASHED = re.compile(
    r"(?i:(https?|ftp|all|no)_proxy)|\w*MAX_JOBS|NVCC_THREADS|CMAKE_BUILD_PARALLEL_LEVEL|TMPDIR"
    r"|(S?CCACHE|DISTCC|_?TORCH_EXT_BUILD)_\w+"
)
# These describe the machine or the session, or are covered by the plan. Setting one is no request.
_AMBIENT = re.compile(
    r"PATH|HOME|USER|LOGNAME|SHELL|LANG|LANGUAGE|TE?MP|(NO|FORCE)_COLOR|VERBOSE|MAKEFLAGS|TZ"
    r"|VIRTUAL_ENV|LD_LIBRARY_PATH|CMAKE_\w+_LAUNCHER|TORCH_CUDA_ARCH_LIST|_\w*|PYTHON[A-Z]+"
    r"|CUDA_(HOME|PATH|VISIBLE_DEVICES)|(OMP|MKL|OPENBLAS)_NUM_THREADS|(LC|XDG|PIP|UV|CONDA)_\w+"
)
# Compilers, CMake and setuptools read these for every project, so they count as declared.
_OF_TOOLS = re.compile(
    r"(C|CPP|CXX|CUDA|LD|AR|NVCC_(PRE|AP)PEND_)FLAGS|CC|CXX|CPP|AR|LD(CXX)?SHARED|CUDAHOSTCXX"
    r"|CUDAARCHS|C(_INCLUDE_|PLUS_INCLUDE_)?PATH|LIBRARY_PATH|LD_RUN_PATH|PKG_CONFIG_PATH|FORCE_CUDA"
    r"|SOURCE_DATE_EPOCH|DIST_EXTRA_CONFIG|PYTORCH_(NVCC|ROCM_ARCH)|(CMAKE|SKBUILD|SETUPTOOLS)_\w+"
)
_SECRET = re.compile(
    r"(?i)TOKEN|SECRET|PASSW|CRED|AUTH|PRIVATE|WEBHOOK|LICEN[CS]E|LOGIN|CONNECTION"
    r"|KEY(?![A-Z])|(^|[-_.])(PAT|PASS|PWD?)\b"
)


def is_named(name: str, names: Collection[str]) -> bool:
    """Whether a variable is among `names`, of which one that ends in _ is a prefix."""
    return name in names or any(f"{name[:n]}_" in names for n, c in enumerate(name) if c == "_")


def without_noise(environ: Mapping[str, str], named: Collection[str]) -> dict[str, str]:
    """Return the environment for a build whose wheel may be cached."""
    return {
        name: value
        for name, value in environ.items()
        if name not in _OF_SHELL and (is_named(name, named) or not _NOISE.fullmatch(name))
    }


def of_scheduler(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables by which a command such as srun finds its cluster and its job."""
    return {name: value for name, value in environ.items() if re.fullmatch(_SCHEDULER, name)}


def hashed(environ: Mapping[str, str], named: Collection[str]) -> dict[str, str]:
    """Return the variables that must be the same for a wheel to be reused."""
    return {
        name: value
        for name, value in environ.items()
        if not _UNHASHED.fullmatch(name)
        and (is_named(name, named) or not _CREDENTIAL.fullmatch(name))
    }


def requests_among(environ: Mapping[str, str], named: Collection[str]) -> dict[str, str]:
    """Return the variables by which a user may be asking a build for something."""
    return {
        name: value
        for name, value in without_noise(environ, named).items()
        if not (_UNHASHED.fullmatch(name) or _AMBIENT.fullmatch(name))
    }


def is_of_tools(name: str) -> bool:
    return bool(_OF_TOOLS.fullmatch(name))


def may_be_secret(name: str, value: object) -> bool:
    """Whether a declared variable or a setting must not be stored all the same."""
    names = re.findall(r"[\w.-]+(?==)|--[\w-]+", str(value))  # as in -DAPI_KEY=... or --token ...
    names = [name, *(each.removeprefix("-D") for each in names)]
    return any(map(_SECRET.search, names)) or redact(str(value)) != str(value)
