"""The settings: from -C torch.KEY, then TORCH_EXT_BUILD_KEY, then [tool.torch-ext-build]."""

from __future__ import annotations

import difflib
import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from .._util.cache import user_cache_dir
from .._util.errors import BuildError
from . import ConfigSettings
from .archs import Arch, parse_arch, parse_arch_list
from .facts import Sourced
from .pyproject import Project

Mode = Literal["auto", "on", "off", "optional"]

CONFIG_PREFIX = "torch."
ENV_PREFIX = "TORCH_EXT_BUILD_"
TABLE = "torch-ext-build"
PACKAGES_KEY = "packages"  # the table of package settings within it
OVERRIDES_KEY = "overrides"  # like that table, only for the commands that resolve
# The settings that affect a wheel. The others only describe the build machine.
WHEEL_SETTINGS = (
    *("cuda", "archs", "min-arch", "allow-cuda-mismatch", "audit", "guard", "debug-info"),
    "stable-abi",
)
_YES = ("true", "on", "yes", "y", "1")
_NO = ("false", "off", "no", "n", "0")
_FIRST_STABLE_TORCH = (2, 9)

_AUTO: Sourced[Mode] = Sourced("auto", "the default")
_FALSE = Sourced(False, "the default")
_TRUE = Sourced(True, "the default")
_ERROR = Sourced("error", "the default")


def _boolean(text: str) -> bool:
    if text.lower() not in _YES + _NO:
        raise ValueError("Use true or false")
    return text.lower() in _YES


def _mode(text: str) -> Mode:
    if text.lower() == "auto":
        return "auto"
    if text.lower() not in _YES + _NO:
        raise ValueError("Use auto, on or off")
    return "on" if text.lower() in _YES else "off"


def _cuda_mode(text: str) -> Mode:
    if text.lower() not in ("auto", "optional", *_YES, *_NO):
        raise ValueError("Use auto, on or off, or optional to accept a build without kernels")
    return "optional" if text.lower() == "optional" else _mode(text)


def _audit_mode(text: str) -> str:
    if text.lower() not in ("error", "warn", "warning"):
        raise ValueError("Use error or warn")
    return text.lower().removesuffix("ing")


def _job_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ValueError("Use a whole number, 1 or more")
    return int(text)


def _torch_release(text: str) -> str:
    if text.lower() in _NO:
        return ""
    found = re.fullmatch(r"(?:torch\s*)?(?:>=\s*|v)?(\d{1,2})\.(\d{1,2})(?:\.0)?\+?", text.lower())
    if not found or (int(found[1]), int(found[2])) < _FIRST_STABLE_TORCH:
        # TOML and YAML read an unquoted 2.10 as 2.1.
        raise ValueError('Name the oldest torch, 2.9 or later, and in a file quote it: "2.10"')
    return f"{int(found[1])}.{int(found[2])}"


def _arch_list(text: str) -> str:
    # Kept as text, because what `native` or `Hopper` stand for depends on the machine.
    parse_arch_list(text)
    return text


def _command(text: str) -> str:
    try:
        words = shlex.split(text.replace("\xa0", " "))  # as copied from a web page
        if len(words) == 1 and not os.path.isfile(words[0]):  # quoted as a whole
            words = shlex.split(words[0])
    except ValueError as error:
        raise ValueError(f"It is not a command: {error}") from None
    return "off" if " ".join(words).lower() in (*_NO, "none", "") else shlex.join(words)


def _declare(
    parse: Callable[[str], object], meaning: str, default: Sourced[Any] | str = "None"
) -> Any:
    """Return a setting's field. A default that is text says what happens when it is unset."""
    shown = default if isinstance(default, str) else f"`{str(default.value).lower()}`"
    metadata = {"parse": parse, "meaning": meaning, "default": shown}
    return field(default=None if isinstance(default, str) else default, metadata=metadata)


@dataclass(frozen=True)
class Settings:
    """Every setting. The command `settings` and the manual's table show these declarations."""

    python: Sourced[str] | None = _declare(str, "The Python or venv to build for", "Discovered")
    cuda: Sourced[Mode] = _declare(
        _cuda_mode,
        "`on` demands CUDA code, and `off` builds none. `auto` demands it if torch has CUDA and "
        "the project has `.cu` files. `optional` builds it if it can",
        _AUTO,
    )
    cuda_home: Sourced[str] | None = _declare(
        str, "The toolkit's root, which holds `bin/nvcc`", "Discovered"
    )
    archs: Sourced[str] | None = _declare(
        _arch_list,
        "The GPUs to compile for, in place of a project's own: `9.0`, `sm_90`, `9.0a`, `10.0f`, "
        "`9.0+PTX`, `H100`, `Hopper`, `native`, `all` or `all-major`",
        "`TORCH_CUDA_ARCH_LIST`, else the visible GPUs, else torch's",
    )
    min_arch: Sourced[Arch] | None = _declare(
        parse_arch, "The oldest GPU that the code supports. Any newer may replace the project's own"
    )
    allow_cuda_mismatch: Sourced[bool] = _declare(
        _boolean, "Accept another CUDA major than torch's, and link its runtime statically", _FALSE
    )
    jobs: Sourced[int] | None = _declare(
        _job_count,
        "The most compiles at a time. Fewer run if memory is short",
        "`MAX_JOBS`, else `CMAKE_BUILD_PARALLEL_LEVEL`, else the cores; with `workers`, 32",
    )
    workers: Sourced[str] | None = _declare(
        _command, "A command prefix under which each compile runs, or `off`"
    )
    fetch_toolkit: Sourced[Mode] = _declare(
        _mode, "Download a missing nvcc and ccache: `on`, `off`, or `auto` when it is needed", _AUTO
    )
    audit: Sourced[str] = _declare(
        _audit_mode, "With `warn`, a build that fails its checks still gives its wheel", _ERROR
    )
    guard: Sourced[bool] = _declare(_boolean, "Add the import check to the wheel", _TRUE)
    cache_dir: Sourced[str] | None = _declare(
        str, "The cache's folder", "`torch-ext-build` in `XDG_CACHE_HOME` or `~/.cache`"
    )
    debug_info: Sourced[bool] = _declare(_boolean, "Compile host code with `-g`", _FALSE)
    precompile_headers: Sourced[bool] = _declare(
        _boolean, "Precompile torch's headers if four files begin with them", _TRUE
    )
    stable_abi: Sourced[str] | None = _declare(
        _torch_release, "The oldest torch, from 2.9, for code on torch's stable ABI"
    )
    # True for the archs setting. TORCH_CUDA_ARCH_LIST yields to a project's flags, as in torch.
    archs_override_project: bool = False

    @property
    def worker_prefix(self) -> list[str]:
        text = self.workers.value if self.workers else "off"
        return [] if text == "off" else shlex.split(text)

    @property
    def cache_root(self) -> Path:
        return Path(self.cache_dir.value) if self.cache_dir else user_cache_dir() / TABLE


DECLARATIONS = {each.name.replace("_", "-"): each for each in fields(Settings) if each.metadata}
_PARSERS = {key: each.metadata["parse"] for key, each in DECLARATIONS.items()}

# Names such as audit or guard may well be another backend's own.
_DISTINCT_KEYS = _PARSERS.keys() - {
    "audit",
    "guard",
    "cache-dir",
    "debug-info",
    "precompile-headers",
    "stable-abi",
}


@dataclass(frozen=True)
class _Source:
    """One of the three places that hold settings."""

    values: Mapping[str, object]
    spell: Callable[[str], str]
    folder: Path  # what relative paths start from
    repeats: bool = True  # a list means that the key was given several times


def load_settings(
    config: ConfigSettings | None, environ: Mapping[str, str], project: Project, cwd: Path
) -> Settings:
    """Read every source. `cwd` is where the user typed the command."""
    _reject_missing_prefix(config, project)
    sources = [
        _Source(
            _table(project), lambda key: f"{key} in [tool.{TABLE}]", project.root, repeats=False
        ),
        _Source(
            _with_prefix(environ, ENV_PREFIX),
            _variable_name,
            cwd,
        ),
        _Source(_with_prefix(config or {}, CONFIG_PREFIX), lambda k: f"-C {CONFIG_PREFIX}{k}", cwd),
    ]
    values: dict[str, Any] = {}
    for source in sources:
        values.update(_read(source))
    if "stable_abi" in values and not values["stable_abi"].value:
        del values["stable_abi"]
    values["archs_override_project"] = "archs" in values
    if "archs" not in values and (text := _unquote(environ.get("TORCH_CUDA_ARCH_LIST", ""))):
        # Checked only if CUDA is used: images export it for every build, CPU ones included.
        values["archs"] = Sourced(text, "TORCH_CUDA_ARCH_LIST")
    for variable in ("MAX_JOBS", "CMAKE_BUILD_PARALLEL_LEVEL"):
        if "jobs" not in values and (text := _unquote(environ.get(variable, ""))):
            values["jobs"] = _parse("jobs", text, variable)
    return Settings(**values)


def backend_settings(config: ConfigSettings | None) -> dict[str, str | list[str]]:
    """The config settings meant for the backend underneath, which rejects ours."""
    return {k: v for k, v in (config or {}).items() if not k.startswith(CONFIG_PREFIX)}


def given_settings(config: ConfigSettings) -> dict[str, str]:
    """Return our config settings as text, by key."""
    source = _Source(_with_prefix(config, CONFIG_PREFIX), _variable_name, Path())
    return {_normal(k): _as_text(_normal(k), v, source) for k, v in source.values.items()}


def chosen_settings(settings: Settings) -> dict[str, str]:
    """Return the settings that are not defaults as text, by key, whatever their source."""
    chosen = {key: getattr(settings, key.replace("-", "_")) for key in _PARSERS}
    if not settings.archs_override_project:
        del chosen["archs"]  # it came from TORCH_CUDA_ARCH_LIST, which means less
    return {k: str(v.value) for k, v in chosen.items() if v and v.source != _AUTO.source}


def wheel_settings(settings: Settings) -> dict[str, str]:
    """Return the settings that shape a wheel as text, by key. Defaults are included."""
    found = {key: getattr(settings, key.replace("-", "_")) for key in WHEEL_SETTINGS}
    return {key: str(setting.value) for key, setting in found.items() if setting}


def as_variables(config: ConfigSettings) -> dict[str, str]:
    """Return our config settings as variables, which reach us through another backend."""
    return {_variable_name(key): text for key, text in given_settings(config).items()}


def _variable_name(key: str) -> str:
    return ENV_PREFIX + _normal(key).upper().replace("-", "_")


def _reject_missing_prefix(config: ConfigSettings | None, project: Project) -> None:
    """setuptools ignores settings that it does not know, so `-C cuda=off` would do nothing."""
    declared = project.table("tool", "scikit-build", "config-setting")
    for typed in backend_settings(config).keys() - declared.keys():
        key = re.sub(r"^(tool\.)?torch(-ext-build)?[-.]", "", _normal(typed))
        if key in _PARSERS and (key in _DISTINCT_KEYS or key != _normal(typed)):
            raise BuildError(f"unknown setting -C {typed}. Did you mean -C {CONFIG_PREFIX}{key}?")


def _table(project: Project) -> Mapping[str, object]:
    for name in project.table("tool"):
        if name != TABLE and difflib.get_close_matches(_normal(name), [TABLE], cutoff=0.85):
            raise BuildError(f"unknown table [tool.{name}]. Did you mean [tool.{TABLE}]?")
    table = project.table("tool", TABLE)
    return {k: v for k, v in table.items() if k not in (PACKAGES_KEY, OVERRIDES_KEY)}


def _with_prefix(values: Mapping[str, object], prefix: str) -> dict[str, object]:
    return {k.removeprefix(prefix): v for k, v in values.items() if k.startswith(prefix)}


def _normal(key: str) -> str:
    return key.strip().lower().replace("_", "-")


def _unquote(text: str) -> str:
    # `docker run --env-file` and some CI systems pass quotes on as part of the value.
    return text.strip().strip("\"'\u2018\u2019\u201c\u201d").strip()


def _read(source: _Source) -> Iterator[tuple[str, Sourced[Any]]]:
    for typed, value in source.values.items():
        key = _normal(typed)
        if key not in _PARSERS:
            close = difflib.get_close_matches(key, _PARSERS, n=1, cutoff=0.5)
            hint = f"Did you mean {source.spell(close[0])}? " if close else ""
            if key in ("kernels", "patches"):
                hint = f"Put it into [tool.{TABLE}.{PACKAGES_KEY}.NAME] in pyproject.toml. "
            raise BuildError(
                f"unknown setting {source.spell(typed)}. {hint}"
                f"The settings are: {', '.join(_PARSERS)}."
            )
        text = _as_text(key, value, source)
        text = text.strip() if key == "workers" else _unquote(text)
        if not text:
            continue
        if "\0" in text:
            raise BuildError(f"{source.spell(key)} holds a NUL character. Remove it.")
        if key in ("cuda-home", "cache-dir") or (key == "python" and _is_path(text, source.folder)):
            text = os.path.abspath(source.folder / os.path.expanduser(text))
        setting = _parse(key, text, source.spell(key))
        if key == "workers" and "/" in (words := shlex.split(setting.value))[0]:
            words[0] = os.path.abspath(source.folder / os.path.expanduser(words[0]))
            setting = Sourced(shlex.join(words), setting.source)
        yield key.replace("-", "_"), setting


def _is_path(text: str, folder: Path) -> bool:
    return "/" in text or os.path.isfile(folder / text / "bin" / "python")


def _as_text(key: str, value: object, source: _Source) -> str:
    if isinstance(value, list) and key == "archs":
        return " ".join(map(str, value))
    if isinstance(value, list) and key == "workers" and not source.repeats:
        return shlex.join(map(str, value))
    if isinstance(value, list) and value and source.repeats:
        value = value[-1]  # a repeated -C: the last one wins
    if not isinstance(value, str | int | float):
        raise BuildError(f"{source.spell(key)} is {value!r}. Give it a single value.")
    return str(value)


def _parse(key: str, text: str, source: str) -> Sourced[Any]:
    try:
        return Sourced(_PARSERS[key](text), source)
    except ValueError as error:
        raise BuildError(f"bad value {text!r} for {source}. {error}.") from None
