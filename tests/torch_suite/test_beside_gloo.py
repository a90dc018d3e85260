"""Torch's own distributed suite, from the installed torch: what passes on gloo must pass on ours.

The suite is imported as gloo's, so that the tests which it keeps for gloo by name run on ours too.
"""

import multiprocessing
import os
import unittest

import pytest
import torch

import shm_tensor  # noqa: F401

os.environ.update(BACKEND="gloo", WORLD_SIZE="4", GLOO_SOCKET_IFNAME="lo")
torch.set_num_threads(1)  # A thread pool does not survive a fork.

from torch.testing._internal.distributed import distributed_test as suite  # noqa: E402


class OursForGloo(str):
    """Our backend's name, which the suite's own comparisons take for gloo's too."""

    def __eq__(self, other):
        return other in ("gloo", "shm_tensor")

    def __ne__(self, other):
        return not self == other

    __hash__ = str.__hash__


class Case(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    __test__ = False

    def setUp(self):
        super().setUp()
        # Forked, since importing torch in each rank would take most of an hour in all.
        self._start_processes(multiprocessing.get_context("fork").Process)

    def run_test(self, *arguments):
        assert str(torch.distributed.get_backend()) == str(suite.BACKEND)
        super().run_test(*arguments)


def outcome(name, backend):
    """Returns None for a pass, and otherwise what happened."""
    suite.BACKEND = backend
    result = unittest.TestResult()
    unittest.TestSuite([Case(name)]).run(result)
    problems = [text for _, text in (*result.errors, *result.failures, *result.skipped)]
    assert result.testsRun == 1
    return "\n".join(problems) if problems else None


@pytest.mark.parametrize("name", unittest.TestLoader().getTestCaseNames(Case))
def test_what_passes_on_gloo_passes(name, monkeypatch):
    on_gloo = outcome(name, "gloo")
    if on_gloo is not None and "small world size" in on_gloo.lower():
        monkeypatch.setenv("WORLD_SIZE", "8")
        on_gloo = outcome(name, "gloo")
    if on_gloo is not None:
        pytest.skip(f"not on gloo either: {on_gloo.strip().splitlines()[-1][:80]}")
    assert (on_ours := outcome(name, OursForGloo("shm_tensor"))) is None, on_ours
