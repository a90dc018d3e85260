"""Whatever lies in the folder gets a note, and never a traceback."""

import json
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from explain.made_up import (
    causes,
    channel,
    command,
    explain,
    label,
    record,
    recv,
    sent,
    unasked,
    write,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from support.commands import ROOT, python
from support.ranks import eventually


def stuck():
    return [
        record(0, channel(1, sent(0, message=0, shape=[2]), recv("timeout", 1, 9)), world_size=3),
        record(
            1,
            channel(0, unasked(0, message=0), recv("waiting", 0, **label("forward", 1))),
            channel(2, recv("done", 0, 1, message=0), recv("done", 2, 3, message=1)),
            host="other",
        ),
        record(2, channel(1, sent(0.5, message=0), sent(2.5, message=1))),
    ]


@pytest.mark.parametrize("name", ["", "missing", "timeline.json"])
def test_with_no_records_it_says_how_to_get_them(tmp_path, name):
    (tmp_path / "timeline.json").touch()
    report = explain(tmp_path / name)
    assert not report["ok"] and report["timeline"] is None
    assert "SHM_TENSOR_TRACE_DIR" in report["text"]
    assert ("cannot be read" in report["text"]) == bool(name)


def changed(**fields):
    return lambda path: path.write_text(json.dumps(stuck()[0] | fields))


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (Path.touch, "cut short"),
        (lambda path: path.write_text(json.dumps(stuck()[0])[:-9]), "cut short"),
        (lambda path: path.write_bytes(b"\xff\x00\x80"), "not JSON"),
        (lambda path: path.write_text("[" * 100_000), "not JSON"),
        (lambda path: path.write_text('{"traceEvents": []}'), "not a record"),
        (changed(version=2), "version 2"),
        (changed(rank="0"), "'rank'"),
        (changed(columns=["direction"]), "no column 'state'"),
        (changed(channels=[channel(1, id=None, history=[[1]])]), "a row"),
        (changed(channels=[channel(1, sent(0, tag=[]), id=None)]), "'tag'"),
        (changed(channels=[channel(1, sent(0) | {"started": 10**400}, id=None)]), "impossible"),
        (Path.mkdir, "not a regular file"),
        (os.mkfifo, "not a regular file"),
        (lambda path: path.symlink_to("nowhere"), "cannot be read"),
    ],
)
def test_a_bad_file_gets_a_note_and_the_rest_is_read(tmp_path, make, why):
    make(tmp_path / "rank-9.h.1.json")
    report = explain(write(tmp_path, record(0)))
    (note,) = report["notes"]
    assert report["ranks"] == 1 and note.startswith("Skipped rank-9.h.1.json: ") and why in note


def test_only_foreign_names_are_noted_and_their_control_characters_are_escaped(tmp_path):
    for name in ("request", "rank-0.h.1.json.tmp", "timeline.json", "log\x1b[2J"):
        (tmp_path / name).touch()
    report = explain(write(tmp_path, record(0)))
    assert report["notes"] == ["Skipped what is not named like a record: log\x1b[2J."]
    assert "log\\x1b[2J" in report["text"]


def test_columns_are_found_by_name(tmp_path):
    expected = explain(write(tmp_path, *stuck()))
    records = stuck()
    for one in records:
        one["columns"] = ["new", *reversed(one["columns"])]
        for end in one["channels"]:
            for key in ("pending", "history"):
                end[key] = [[{}, *reversed(row)] for row in end[key]]
    assert expected["findings"] and explain(write(tmp_path, *records)) == expected


def test_the_newest_run_is_used_with_the_peers_whose_clocks_are_behind(tmp_path):
    write(tmp_path, *stuck())
    newer = {"run": "b", "pid": 7}
    write(tmp_path, record(0, channel(1), started=200, written=300, **newer))
    write(tmp_path, record(1, channel(0), started=110, written=120, host="behind", **newer))
    report = explain(tmp_path)
    assert report["ok"] and report["ranks"] == 2
    assert report["notes"][0].startswith("Skipped 3 records of earlier runs")


@pytest.mark.parametrize("name", ["missing/trace.json", "fifo"])
def test_a_timeline_that_cannot_be_written_is_only_a_note(tmp_path, name):
    os.mkfifo(tmp_path / "fifo")
    report = explain(write(tmp_path, record(0)), "--timeline", tmp_path / name)
    assert report["ok"] and report["timeline"] is None and "--timeline" in report["notes"][0]
    assert (tmp_path / "fifo").is_fifo() and len(os.listdir(tmp_path)) == 2


def test_asking_ends_with_a_note_when_no_rank_runs(tmp_path):
    status, text = command(write(tmp_path, record(0)), "--ask")
    assert status == 0 and "No running rank answered" in text and (tmp_path / "request").exists()
    assert "could not be asked" in command(tmp_path / "missing", "--ask")[1]


def test_asking_names_a_rank_that_did_not_answer(tmp_path):
    def answer():
        assert eventually((tmp_path / "request").exists)
        write(tmp_path, record(0))

    write(tmp_path, record(0), record(1), record(2, reason="exit"))
    with ThreadPoolExecutor() as pool:
        pool.submit(answer)
        assert "Note: Rank 1 did not answer" in command(tmp_path, "--ask")[1]


def test_the_timeline_never_replaces_a_record(tmp_path):
    [path] = write(tmp_path, record(0)).iterdir()
    before = path.read_bytes()
    assert "--timeline" in command(tmp_path, "--timeline", path)[1]
    assert path.read_bytes() == before


def test_it_works_with_the_standard_library_alone(tmp_path):
    arguments = ("-S", "-m", "shm_tensor", "explain", write(tmp_path, *stuck()), "--json")
    result = python(*arguments, check=False, PYTHONPATH=str(ROOT / "python"))
    assert result.returncode == 1 and not result.stderr
    assert causes(json.loads(result.stdout)) == [("mismatch", [1, 0])]


def places(value):
    """Yields every container inside a JSON value, with each of its keys."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


WORDS = "send recv done timeout peer_lost waiting polling unasked failed closed died exit forward"
ANY_VALUE = st.one_of(
    st.sampled_from([None, True, 0.5, float("nan"), [], [[]], {}, "\ud800", 10**400]),
    st.integers(),
    st.text(max_size=3),
)


def like(value):
    """Values that pass for this one, so that the damage gets past the reader."""
    if isinstance(value, str):
        return st.sampled_from(WORDS.split())
    if isinstance(value, bool):
        return st.booleans()
    near = (
        st.integers(-(10**11), 10**11).map(lambda n: value + n)
        if isinstance(value, int)
        else st.none()
    )
    return st.none() | st.integers(0, 3) | near


@pytest.mark.slow
@settings(max_examples=400, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_no_damage_gives_a_traceback_or_a_broken_timeline(data):
    records = stuck()
    spots = [spot for one in records for spot in places(one) if spot[0] is not one["columns"]]
    for _ in range(data.draw(st.integers(1, 6))):
        container, key = spots[data.draw(st.integers(0, len(spots) - 1))]
        container[key] = data.draw(
            like(container[key]) if data.draw(st.integers(0, 3)) else ANY_VALUE
        )
    with tempfile.TemporaryDirectory() as folder:
        for number, one in enumerate(records):
            Path(folder, f"rank-{number}.json").write_text(json.dumps(one))
        report = explain(folder)
        assert report["ranks"] == 3 or any("Skipped" in note for note in report["notes"])
        if report["ranks"]:
            assert json.loads(Path(report["timeline"]).read_text())["traceEvents"]
