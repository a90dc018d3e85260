import os
from pathlib import Path

import pytest
from explain.made_up import causes, explain
from explain.traces import read_timeline

from support.commands import ROOT, python
from support.megatron_versions import NEWEST, megatron_path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("megatron")
    path = [megatron_path(NEWEST), ROOT / "examples" / "megatron_gpt", ROOT / "tests"]
    script = Path(__file__).with_name("megatron_jobs.py")
    python(script, folder, PYTHONPATH=os.pathsep.join(map(str, path)), CUDA_VISIBLE_DEVICES="")
    return folder


@pytest.mark.slow
def test_a_stage_that_evaluates_while_the_other_trains_is_named(folder):
    report = explain(folder / "one_stage_evaluates")
    assert not report["ok"]
    assert "the stages disagree on the number of microbatches" in report["text"], report["text"]


def test_a_stuck_chunk_of_the_interleaved_schedule_is_named(folder):
    report = explain(folder / "one_chunk_is_stuck")
    assert causes(report) == [("not-waiting", [1])], report["text"]
    assert "in read_from_a_dead_disk" in report["text"]
    assert "for forward microbatch 3 of chunk 1 from stage 1 (rank 1)" in report["text"]


def test_a_healthy_schedule_gives_its_slowest_stage_and_an_arrow_for_each_tensor(folder):
    report = explain(folder / "one_stage_is_slow")
    assert report["ok"] and report["slowest"]["stage"] == 2, report["text"]
    steps, microbatches, hops = 3, 8, 3
    assert len(read_timeline(report)[1]) == steps * microbatches * hops * 2
