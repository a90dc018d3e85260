"""The parts of `make test-gpu` that a passing run does not reach."""

import os
import runpy

import pytest

from support.commands import ROOT, python

SCRIPT = ROOT / "tests/gpu/run.py"
script = runpy.run_path(str(SCRIPT))


def test_with_no_gpu_it_fails_at_its_first_step_and_writes_its_report(tmp_path):
    report = tmp_path / "new folder" / "report.md"
    result = python(SCRIPT, "--report", report, check=False, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 1 and "finds no GPU" in result.stdout
    assert "finds no GPU" in report.read_text() and "| build | not run |" in report.read_text()


@pytest.mark.parametrize(
    ("reason", "problem"),
    [("needs a second GPU", ""), ("needs a GPU", "skipped tests: needs a GPU")],
)
def test_a_skip_is_a_failure_unless_it_is_for_a_second_gpu(reason, problem, tmp_path):
    (tmp_path / "test_it.py").write_text(f"import pytest\ndef test(): pytest.skip({reason!r})\n")
    step = script["tests"]("", 60, "", str(tmp_path))
    assert script["run_step"](step, 60, os.environ)[0] == problem


@pytest.mark.slow
def test_a_step_that_hangs_is_stopped():
    problem, output = script["execute"](["sh", "-c", "echo here; sleep 500"], 1, os.environ)
    assert (problem, output) == ("stopped after 1 s", "here\n")
