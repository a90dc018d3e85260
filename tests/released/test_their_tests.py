"""Runs a release's own tests against today's code, one file in each test."""

import re
import shutil
import sys
from importlib.util import find_spec
from xml.etree import ElementTree

import pytest
from released.departures import departures
from released.releases import RELEASES, TOOLS, WITHOUT_CACHE_DIR

from backend.support import BACKEND, run
from support.megatron_versions import cache_folder

# The files that check the most for their time. The others are marked slow.
QUICK = ("tests/backend/test_guard.py", "tests/test_docs.py")


def files_to_run():
    for release in RELEASES:
        _, left_out = departures(release)
        for path in release.files("tests"):
            if re.search(r"/test_\w+\.py$", path) and not path.startswith(left_out):
                marks = () if path in QUICK else pytest.mark.slow
                yield pytest.param(release, path, marks=marks, id=f"{release}-{path}")


@pytest.fixture
def tree(release, tmp_path):
    """The release's tests, examples and manual, with today's backend in place of its code."""
    root = release.extract(tmp_path / "tree")
    for folder in ("build_backend", "csrc", "python"):
        shutil.rmtree(root / folder)
    shutil.copytree(BACKEND, root / "build_backend")
    edits, _ = departures(release)
    for edit in edits:
        path = root / "tests" / edit.path
        text, count = re.subn(edit.pattern, edit.replacement, path.read_text())
        assert count, f"nothing matches {edit}"
        path.write_text(text)
    return root


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("release", "path"), list(files_to_run()))
def test_the_file_passes(release, path, tree, tmp_path):
    env = {
        "SHM_TENSOR_CACHE": cache_folder(),
        "RELEASED_SITE": release.built() / "site",
        "TODAYS_GUARD": find_spec("shm_tensor._torch_guard").origin,
    }
    python = sys.executable
    if path.startswith("tests/backend/"):
        # They look for uv and ninja beside their Python, and must not find a fetched toolkit.
        python, env["XDG_CACHE_HOME"] = TOOLS / "python", tmp_path / "cache"
    report = tmp_path / "report.xml"
    options = [f"--junitxml={report}", f"--basetemp={tmp_path / 'tmp'}", "-q", "--tb=short"]
    _, left_out = departures(release)
    options += [f"--deselect={start}" for start in left_out]
    command = [*WITHOUT_CACHE_DIR, python, "-m", "pytest", path, *options]
    result = run(*command, env=env, cwd=tree, status=(0, 1))
    print(result.text)
    assert result.status == 0, f"{release}'s {path} fails: see its output"
    if skipped := ElementTree.parse(report).findall(".//skipped"):
        reasons = ", ".join(sorted({each.get("message") for each in skipped}))
        pytest.skip(f"{path}: {result.stdout.splitlines()[-1]} ({reasons})")
