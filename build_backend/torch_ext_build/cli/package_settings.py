"""Prints the settings of a package that is built under `run`, for that build's own Python.

The arguments are the folder of `run`, the architectures or `off` for no CUDA, the package's
folder, and that Python.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path

from packaging.utils import canonicalize_name

from .._util.errors import BuildError
from .._util.log import PREFIX
from .._util.run import run
from ..install.sources.package import Package
from ..spec.archs import named_archs
from ..spec.kernels import parse_kernels
from ..spec.packages import PackageSettings, load_package_settings, with_archs
from ..spec.project_files import force_build_variables
from ..spec.pyproject import load_project

_SECONDS = 200


def settings_of(folder: Path, archs: str, root: Path, python: str) -> dict[str, object]:
    name, cuda = _name_of(root, python), archs != "off"
    listed = load_package_settings(load_project(folder)).get(name, PackageSettings())
    if listed.patches or parse_kernels(listed.kernels, listed.kernel_rule):
        edits = "patches" if listed.patches else "`kernels`"
        raise BuildError(
            f"{name} has {edits}. Only `install` and `wheel` apply them, so use those."
        )
    variables = with_archs(listed.variables_for(cuda=cuda), named_archs(archs) if cuda else ())
    return {
        "variables": {**force_build_variables(root), **variables},
        "options": listed.options_for(cuda=cuda),
        "block_download": listed.block_download,
    }


def _name_of(root: Path, python: str) -> str:
    package = Package(root, None)
    if package.has_known_name or not (root / "setup.py").is_file():
        return package.name
    asked = run(["env", "-C", root, python, "setup.py", "--name"], seconds=_SECONDS)
    return canonicalize_name("".join(asked.output.split()[-1:])) if asked.ok else package.name


if __name__ == "__main__":
    try:
        print(
            json.dumps(settings_of(Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3]), sys.argv[4]))
        )
    except BuildError as error:
        sys.exit(f"{PREFIX}error: {error}")
