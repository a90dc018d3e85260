"""Ordinary ways to use channels that must not lead the verdict astray, on made-up records."""

import pytest
from explain.made_up import causes, channel, explain, label, record, recv, sent, unasked, write


@pytest.fixture
def run(tmp_path):
    return lambda *records: explain(write(tmp_path, *records))


@pytest.mark.parametrize("costs", [(1, 1.1, 5), (1, 5, 1), (5, 1, 1), (1, 4, 5), (4, 1, 5)])
def test_the_slowest_stage_of_a_forward_only_pipeline(run, costs):
    """Sends never wait, so every stage up to the slowest waits equally little."""
    records, departures = [], None
    for stage, cost in enumerate(costs):
        now, receives, sends = 0, [], []
        for n in range(10):
            if departures:
                arrived = max(now, departures[n]) + 0.01
                receives.append(recv("done", now, arrived, message=n + 1))
                now = arrived
            now += cost
            sends.append((now, sent(now, message=n + 1)))
        departures = [time for time, _ in sends]
        before = [channel(stage - 1, *receives)] if stage else []
        after = [channel(stage + 1, *(row for _, row in sends))] if stage < 2 else []
        records.append(record(stage, *before, *after, reason="exit"))
    assert run(*records)["slowest"]["ranks"] == [costs.index(5)]


def listener(peer, state="waiting", finished=None, **fields):
    return channel(peer, recv(state, 0, finished, tag=99), name="control", id="c", **fields)


def test_listening_threads_do_not_hide_the_rank_that_holds_up_the_pipeline(run):
    forward = label("forward", 0)
    waiting = recv("waiting", 2, **label("backward", 0))
    report = run(
        record(0, listener(1), channel(1, sent(1, **forward), waiting)),
        record(1, listener(0), channel(0, recv("done", 1, 1.1, **forward))),
    )
    assert causes(report) == [("not-waiting", [1])]
    assert "load_batch" in report["text"] and "tag 99" not in report["text"]


def test_threads_that_wait_for_each_other_are_a_cycle_when_nothing_else_is_stuck(run):
    report = run(
        record(0, listener(1), channel(1, sent(1))),
        record(1, listener(0), channel(0, recv("done", 1, 1.1))),
    )
    assert causes(report) == [("cycle", [0, 1])]


def test_a_listener_that_ends_with_the_job_is_no_finding(run):
    lost = listener(0, "peer_lost", 50, peer_state="closed")
    report = run(
        record(0, listener(1, "closed", 50), channel(1, sent(1)), reason="exit"),
        record(1, lost, channel(0, recv("done", 1, 1.1)), reason="exit"),
    )
    assert report["ok"], report["text"]


def test_an_old_stray_message_is_no_mismatch(run):
    def after(stray):
        rows = [recv("done", 2, 2.1, tag=1, message=2), recv("waiting", 3, tag=1)]
        receiver = record(1, channel(0, *rows, unasked(1, tag=50, message=stray)))
        return causes(run(record(0, channel(1)), receiver))

    assert after(stray=1) == [("not-waiting", [0])]
    assert after(stray=3) == [("mismatch", [1, 0])]


def test_a_receive_from_any_rank_may_wait_for_one_that_has_opened_no_channel(run):
    report = run(
        record(0, channel(1, recv("waiting", 0, any_source=True)), world_size=3),
        record(1, channel(0, recv("waiting", 0)), world_size=3),
    )
    assert report["text"].startswith("Ranks 0-1 wait for each other, unless rank 2 sends.")


def first_use(rank, peer):
    return record(rank, channel(peer, recv("waiting", 0), id=None, peer_state="unknown"))


def test_ranks_that_all_begin_by_receiving_are_told_to_send(run):
    report = run(*(first_use(rank, (rank + 1) % 3) for rank in range(3)))
    assert "has to send before it receives" in report["findings"][0]["remedy"]


def test_a_rank_that_never_connected_may_be_alive_elsewhere(run):
    assert "until it opens a channel" in run(first_use(0, 1))["findings"][0]["remedy"]


def test_ranks_that_have_all_stopped_transferring_are_shown_where_they_are(run):
    def rank(number, last, **fields):
        place = "load_batch" if number == 2 else "barrier"
        rows = channel((number + 1) % 3, sent(last))
        return record(number, rows, stack=[f"/job/train.py:1 in {place}"], **fields)

    assert run(*(rank(number, 40) for number in range(3)))["notes"] == [
        "No transfer has ended for 60.0 s. If the job hangs, it does so outside the channels.",
        "Rank 2 is at /job/train.py:1 in load_batch",
        "Ranks 0-1 are at /job/train.py:1 in barrier",
    ]
    assert run(*(rank(number, 99.5) for number in range(3)))["notes"] == []
    assert run(*(rank(number, 40, reason="exit") for number in range(3)))["notes"] == []


def test_the_size_of_a_backlog_is_left_out_when_most_of_its_rows_are(run):
    rows = [unasked(0, tag=1, bytes=16), recv("waiting", 0, tag=2, backlog_full=True)]
    report = run(record(0, channel(1)), record(1, channel(0, *rows, pending_omitted=999)))
    assert "It has not asked for 1000 messages (tag 1)." in report["text"]
