"""Interprets each installer's command: where it installs, and which torch it leaves there.

A hook is not told where its wheel will go, so its parent's command line is read. A new installer
needs a subclass of `Installer`, a row in `installer_for`, and its build folder's name in
isolation.py. One that can change torch also overrides `pins`, as pdm.py does.
"""

from __future__ import annotations

from ..frontend import Frontend
from .base import Installer
from .pdm import Pdm
from .pip import Pip
from .poetry import Poetry
from .uv import Uv
from .uv_pip import UvPip


def installer_for(frontend: Frontend) -> Installer:
    """Return the `Installer` that interprets this front end's command."""
    if frontend.is_uv:
        uv = Uv(frontend)
        return UvPip(frontend) if uv.command == "pip" else uv
    if frontend.is_pip:
        return Pip(frontend)
    return {"poetry": Poetry, "pdm": Pdm}.get(frontend.program, Installer)(frontend)
