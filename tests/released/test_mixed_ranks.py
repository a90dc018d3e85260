"""A rank of a release and one of today's either work together, or both say why they cannot."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.megatron_versions import NEWEST, megatron_path

RANK = Path(__file__).with_name("mixed_rank.py")
REFUSAL = re.compile(r"the peer speaks protocol (\d+) and this rank protocol (\d+)")
PROMPTLY = 15  # Seconds: half of the ranks' timeout.
WAYS = [
    *(f"channel {transport}" for transport in ("auto", "shm", "distributed")),
    *(f"{way} auto" for way in ("pipeline", "process_group", "init_distributed", "megatron_app")),
]
# The release's rank, and whether it comes second.
ROLES = [(0, False), (0, True), (1, False), (1, True)]


def assert_worked_or_refused(outcomes):
    if outcomes != ["works", "works"]:
        first, second = (REFUSAL.search(outcome) for outcome in outcomes)
        assert first and second, outcomes
        assert first.groups() == second.groups()[::-1]
        assert all("Install the same shm-tensor on both" in outcome for outcome in outcomes)


def run_jobs(first, second, folder, ways):
    """Returns both sides' reports for each way and each of ROLES."""
    cases = [(way, *role) for way in ways for role in ROLES]

    def run_side(code, side):
        jobs = [
            dict(zip(("way", "transport"), way.split(), strict=True))
            | {"rank": rank ^ side, "late": late ^ side}
            for way, rank, late in cases
        ]
        return map(json.loads, code.python(RANK, folder, json.dumps(jobs)).stdout.splitlines())

    with ThreadPoolExecutor() as threads:
        sides = threads.map(run_side, (first, second), (0, 1))
        return dict(zip(cases, zip(*sides, strict=True), strict=True))


@pytest.fixture(scope="module")
def reports(old, today, tmp_path_factory):
    return run_jobs(old, today, tmp_path_factory.mktemp("stores"), WAYS)


@pytest.mark.parametrize("way", WAYS)
def test_both_ranks_work_or_refuse_by_name_at_once(reports, way):
    for role in ROLES:
        sides = reports[(way, *role)]
        assert_worked_or_refused([side["outcome"] for side in sides])
        assert max(side["seconds"] for side in sides) < PROMPTLY, (role, sides)


@pytest.mark.slow
def test_the_same_jobs_work_between_two_of_todays_ranks(today, tmp_path):
    """A refusal comes before most of a job's code, so this shows that the jobs are sound."""
    for case, sides in run_jobs(today, today, tmp_path, WAYS).items():
        assert [side["outcome"] for side in sides] == ["works", "works"], case


@pytest.mark.slow
def test_a_megatron_job_trains_or_is_refused_by_name(release, old, today, tmp_path):
    script = release.extract(tmp_path, "examples/megatron_gpt") / "train.py"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def train(code, rank):
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": 2, "RANK": rank}
        env |= {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": f"{code.path}:{megatron_path(NEWEST)}"}
        done = code.python("-m", "shm_tensor.megatron", script, env=env, status=(0, 1), seconds=200)
        return done.stderr if done.status else "works"

    with ThreadPoolExecutor() as threads:
        assert_worked_or_refused(list(threads.map(train, (old, today), (0, 1))))
