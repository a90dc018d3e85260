"""Installs packages from conda-forge with py-rattler, whose folder is the first argument."""

from __future__ import annotations

import asyncio
import importlib
import os
import shutil
import sys
from pathlib import Path
from typing import Any

CHANNEL = "conda-forge"
SECONDS_PER_REQUEST = 900


def conda_settings() -> dict[str, Any]:
    """Return conda's and mamba's settings. Later files override earlier ones, and variables all."""
    program = os.getenv("CONDA_EXE") or shutil.which("conda")
    base = os.getenv("CONDA_ROOT") or (program and str(Path(program).resolve().parents[1]))
    folders = ["/etc/conda", "/var/lib/conda", base, os.getenv("MAMBA_ROOT_PREFIX")]
    folders += [f"{os.getenv('XDG_CONFIG_HOME', '~/.config')}/conda", "~/.conda", "~"]
    names = (".condarc", "condarc", "condarc.d/*.y*ml", ".mambarc")
    files = [
        path
        for folder in filter(None, (*folders, os.getenv("CONDA_PREFIX")))
        for name in names
        for path in sorted(Path(folder).expanduser().glob(name))
    ]
    files += [Path(os.getenv("CONDARC", "")).expanduser()]
    settings: dict[str, Any] = {}
    yaml = importlib.import_module("yaml")
    for path in filter(os.path.isfile, files):
        try:
            text = os.path.expandvars(path.read_text(encoding="utf-8-sig"))
            settings.update(yaml.safe_load(text) or {})
        except (yaml.YAMLError, ValueError, TypeError) as error:
            raise RuntimeError(f"{path} does not hold conda's settings: {error}") from None
    for key in ("channel_alias", "offline", "ssl_verify"):
        if value := os.getenv(f"CONDA_{key.upper()}") or os.getenv(f"MAMBA_{key.upper()}"):
            settings[key] = value
    return settings


def channel_in(settings: dict[str, Any]) -> str:
    """Return the URL of the user's mirror of conda-forge, or else the channel's name."""
    if mirrors := (settings.get("mirrored_channels") or {}).get(CHANNEL):
        return str(mirrors[0])
    if base := (settings.get("custom_channels") or {}).get(CHANNEL):
        return f"{base.rstrip('/')}/{CHANNEL}"
    urls = (str(url).rstrip("/") for url in settings.get("channels") or ())
    alias = settings.get("channel_alias")
    default = f"{alias.rstrip('/')}/{CHANNEL}" if alias else CHANNEL
    return next((url for url in urls if url.endswith(f"/{CHANNEL}")), default)


async def fetch(folder: str, final_folder: str, scratch: str, *packages: str) -> None:
    """Install packages into `folder`, which the caller then renames to `final_folder`."""
    rattler, settings = importlib.import_module("rattler"), conda_settings()
    if str(settings.get("offline")).lower() in ("true", "yes", "1"):
        raise RuntimeError("conda's settings say offline")
    certificates = os.path.expanduser(str(settings.get("ssl_verify")))
    variables = {f"{k}_proxy": str(v) for k, v in (settings.get("proxy_servers") or {}).items()}
    variables |= {"SSL_CERT_FILE": certificates} if os.path.isfile(certificates) else {}
    if not variables.items() <= os.environ.items():  # the only way to tell rattler
        os.execve(sys.executable, [sys.executable, *sys.argv], {**os.environ, **variables})
    config = rattler.Config.load_from_default_locations("pixi")  # its mirrors and proxies
    client = rattler.Client.from_config(config, timeout=SECONDS_PER_REQUEST)
    records = await rattler.solve(
        [channel_in(settings)],
        packages,
        gateway=rattler.Gateway(cache_dir=Path(scratch, "index"), client=client),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(
        records,
        folder,
        alternative_target_prefix=final_folder,
        cache_dir=Path(scratch, "packages"),
        client=client,
        show_progress=False,
    )


if __name__ == "__main__":
    sys.path[0] = sys.argv[1]
    try:
        asyncio.run(fetch(*sys.argv[2:]))
    except Exception as error:
        print(f"error: {' '.join(str(error).split())}", flush=True)
        os._exit(1)
    os._exit(0)  # rattler's threads can crash an interpreter that is shutting down
