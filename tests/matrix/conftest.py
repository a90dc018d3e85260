"""Slow builds against real torches. Each test adds a row to build/matrix.md."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path

import pytest

from backend.support import ROOT, Venv, cli, run
from matrix.environments import CPU_TORCH, CUDA_13_TORCH, throwaway, with_torch

TABLE = ROOT / "build" / "matrix.md"
SECONDS_PER_TEST = 3600
_VERSIONS = """
import importlib.metadata as m, sys
print(m.version("torch"), "%d.%d" % sys.version_info[:2], sep=" | ")
"""


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.timeout(SECONDS_PER_TEST))


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    rows = []
    for outcome in ("passed", "failed", "error", "skipped"):
        for report in terminalreporter.stats.get(outcome, []):
            if "matrix/" in report.nodeid:
                cells = [value for key, value in report.user_properties if key == "row"]
                cells = cells or [f"{report.nodeid.partition('::')[2]} | ? | ?"]
                rows += [f"| {text} | {outcome} |" for text in cells]
    if rows:
        lines = ["| Build | torch | Python | Result |", "|---|---|---|---|", *rows]
        TABLE.parent.mkdir(exist_ok=True)
        TABLE.write_text("\n".join(lines) + "\n", encoding="utf-8")
        terminalreporter.write_line("\n".join([*lines, f"Written to {TABLE}"]))


@pytest.fixture
def row(request: pytest.FixtureRequest) -> Callable[[str, Venv], None]:
    def add(what: str, venv: Venv) -> None:
        versions = venv.execute(_VERSIONS).stdout.strip()
        request.node.user_properties.append(("row", f"{what} | {versions}"))

    return add


@pytest.fixture
def new_venv(tmp_path: Path) -> Callable[..., Venv]:
    def make(torch: str, python: str | None = None) -> Venv:
        number = len(list(tmp_path.glob("venv*")))
        return throwaway(with_torch(torch, python), tmp_path / f"venv{number}")

    return make


@pytest.fixture(scope="session")
def only_torch(tmp_path_factory: pytest.TempPathFactory) -> Venv:
    venv = Venv.create(tmp_path_factory.mktemp("only-torch"))
    run(sys.executable, "-m", "pip", "--python", venv.python, "install", f"torch=={CPU_TORCH}")
    return venv


@pytest.fixture
def users_venv(only_torch: Venv, tmp_path: Path) -> Venv:
    """A venv with pip and torch alone, so that a dependency that is not declared is missed."""
    run(sys.executable, "-m", "venv", tmp_path / "users-venv")
    return Venv(tmp_path / "users-venv").see(only_torch.site)


@pytest.fixture(scope="session")
def checkout(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A clone of HEAD: what users get, without files that were never committed."""
    folder = tmp_path_factory.mktemp("checkout")
    run("git", "clone", "--quiet", ROOT, folder)
    return folder


@pytest.fixture(scope="session")
def cuda_13() -> dict[str, str]:
    """Variables that lead to this machine's toolkit, which must be CUDA 13."""
    variables = {
        name: os.environ[name] for name in ("CUDA_HOME", "CUDA_PATH") if name in os.environ
    }
    plan = cli("plan", "--json", with_torch(CUDA_13_TORCH).setting, env=variables).stdout
    assert (json.loads(plan)["cuda"]["toolkit"] or "").startswith("13."), plan
    return variables
