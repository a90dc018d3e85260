"""Telling the cause from its consequences, on made-up records."""

import pytest
from explain.made_up import causes, channel, explain, label, record, recv, row, sent, unasked, write


@pytest.fixture
def run(tmp_path):
    return lambda *records: explain(write(tmp_path, *records))


def test_a_cycle_names_its_operations_and_not_those_of_the_rank_behind_it(run):
    report = run(
        record(0, channel(1, recv("waiting", 0, **label("backward", 0, 0)))),
        record(1, channel(0, recv("waiting", 1, **label("forward", 2, 1, chunk=1))), channel(2)),
        record(2, channel(1, recv("waiting", 2, **label("forward", 7, 2)))),
    )
    assert causes(report) == [("cycle", [0, 1])]
    assert report["text"].splitlines()[:4] == [
        "Deadlock: ranks 0-1 wait for each other in a cycle.",
        "  Stage 0 (rank 0) has waited 100.0 s for backward microbatch 0 from stage 1 (rank 1).",
        "  Stage 1 (rank 1) has waited 99.0 s for forward microbatch 2 of chunk 1 from stage 0 "
        "(rank 0).",
        "  Held up in turn: rank 2.",
    ]


def test_a_cycle_is_found_after_its_first_rank_has_timed_out_and_left(run):
    report = run(
        record(0, channel(1, recv("timeout", 0, 10), state="closed"), reason="exit", written=11),
        record(1, channel(0, recv("peer_lost", 1, 10.1), peer_state="closed"), written=11),
    )
    assert causes(report) == [("cycle", [0, 1])]


def test_a_rank_that_came_after_the_timeout_is_late_and_in_no_cycle(run):
    report = run(
        record(0, channel(1, recv("timeout", 0, 10), state="closed"), reason="exit", written=11),
        record(1, channel(0, recv("peer_lost", 15, 15, tag=4), peer_state="closed")),
    )
    assert causes(report) == [("not-waiting", [1])]
    assert "Rank 1 went on 5.0 s later, by receiving tag 4." in report["text"]
    assert "load_batch" not in report["text"]


def test_a_wait_that_succeeded_after_the_timeout_still_leads_to_the_slow_rank(run):
    report = run(
        record(0, channel(1, recv("timeout", 0, 10))),
        record(1, channel(0), channel(2, recv("done", 0, 20))),
        record(2, channel(1, sent(19.9))),
    )
    assert causes(report) == [("not-waiting", [2])]
    assert report["findings"][0]["blocked"] == [0]


def test_the_deaths_that_follow_a_timeout_are_no_causes(run):
    report = run(
        record(0, channel(1, recv("timeout", 0, 10)), written=10),
        record(1, channel(0), written=10),
        record(2, channel(3, recv("peer_lost", 10.9, 11), peer_state="died")),
    )
    assert causes(report) == [("not-waiting", [1])]
    assert "Rank 1 is at /job/train.py:1 in load_batch" in report["text"]
    assert "Rank 3 ended too, after the first failure." in report["notes"]


def test_a_dead_ranks_old_record_makes_no_cycle(run):
    report = run(
        record(0, channel(1, recv("peer_lost", 50, 51), peer_state="died")),
        record(1, channel(0, recv("waiting", 4.99)), written=5),
    )
    assert causes(report) == [("died", [1])]
    assert "It was pid 101 on h." in report["text"]


def test_the_first_death_is_the_cause_of_a_chain_of_lost_peers(run):
    report = run(
        record(0, channel(1, recv("peer_lost", 5, 9, **label("backward", 0)), peer_state="died")),
        record(
            1,
            channel(0, recv("done", 1, 2, **label("forward", 0))),
            channel(2, recv("peer_lost", 3, 8, **label("backward", 0)), peer_state="died"),
        ),
    )
    assert causes(report) == [("died", [2])]
    assert report["text"].startswith("Stage 2 (rank 2) died, and left no record.")


def test_a_death_is_reported_while_nobody_waits_but_an_exit_is_not(run):
    survivor = record(0, channel(1, sent(1), peer_state="died"))
    assert causes(run(survivor)) == [("died", [1])]
    assert run(survivor, record(1, channel(0), reason="exit"))["ok"]


def test_a_rank_that_exits_while_it_is_needed_is_the_cause_with_its_error(run):
    failure = recv("failed", 1, 2, error="the checksum differs")
    report = run(
        record(0, channel(1, recv("peer_lost", 1, 3), peer_state="closed")),
        record(1, channel(0, failure, state="closed"), reason="exit", written=3),
    )
    assert causes(report) == [("left", [1])]
    assert "exited while" in report["text"] and "failed: the checksum differs" in report["text"]


def test_an_error_that_nobody_noticed_is_a_finding_unless_the_rank_went_on(run):
    assert causes(run(record(0, channel(1, recv("failed", 1, 2))))) == [("failed", [0])]
    assert run(record(0, channel(1, recv("failed", 1, 2), sent(3))))["ok"]


def test_a_record_from_before_the_wait_counts_as_none(run):
    report = run(
        record(0, channel(1, recv("waiting", 50))),
        record(1, channel(0, recv("waiting", 4.99)), written=5),
    )
    assert causes(report) == [("no-record", [1])]
    assert "its last is 95.0 s older" in report["text"]


def test_a_timeout_that_the_rank_survived_is_healthy(run):
    assert run(record(0, channel(1, recv("timeout", 0, 10), sent(11))), record(1, channel(0)))["ok"]


@pytest.mark.parametrize(
    ("earlier", "now", "is_hang"),
    [(0.01, 0.5, False), (0.01, 5, True), (9, 20, False), (9, 30, True)],
)
def test_a_wait_is_a_hang_by_the_runs_own_measure(run, earlier, now, is_hang):
    history = [recv("done", 0, 40, message=1), recv("done", 50, 50 + earlier, message=2)]
    report = run(record(0, channel(1, *history, recv("waiting", 100 - now))), record(1, channel(0)))
    assert causes(report) == [("not-waiting", [1])] * is_hang
    assert ("a hang begins at 27.0 s" in report["text"]) == (now == 20)


def test_polling_is_a_hang_only_once_nothing_else_moves(run):
    def polls(last_send):
        return run(
            record(0, channel(1, recv("polling", 0), sent(last_send))), record(1, channel(0))
        )

    assert polls(99.5)["ok"]
    assert causes(polls(50)) == [("not-waiting", [1])]


def test_a_peers_brief_wait_does_not_pass_the_blame_on(run):
    report = run(
        record(0, channel(1, recv("waiting", 0))),
        record(1, channel(0), channel(2, recv("waiting", 99.99))),
        record(2, channel(1)),
    )
    assert causes(report) == [("not-waiting", [1])]


def test_a_receive_from_any_rank_is_in_no_cycle_while_one_of_them_is_free(run):
    anyone = recv("waiting", 0, any_source=True)
    report = run(
        record(0, channel(1, anyone), channel(2, anyone)),
        record(1, channel(0, recv("waiting", 0))),
        record(2, channel(0)),
    )
    assert causes(report) == [("not-waiting", [2])]
    assert "for tag 0 from any rank" in report["text"]


@pytest.mark.parametrize(
    ("wanted", "message", "by"),
    [
        ({"tag": 7}, {"tag": 8}, "tag"),
        (label("forward", 3), label("forward", 4), "tag"),
        (label("forward", 3), label("forward", 3) | {"tag": 2}, "tag"),
        (label("forward", 3), label("backward", 3), "direction"),
        # These are only early.
        (label("forward", 3), label("backward", 1), None),
        (label("forward", 3, chunk=0), label("forward", 0, chunk=1), None),
        ({"tag": 1}, {"tag": 2}, None),
    ],
)
def test_a_message_that_nobody_asked_for_is_a_mismatch_unless_it_is_only_early(
    run, wanted, message, by
):
    usual = [recv("done", 0, 0.1, tag=1), recv("done", 0.2, 0.3, tag=2)]
    report = run(
        record(0, channel(1)),
        record(1, channel(0, *usual, recv("waiting", 1, **wanted), unasked(1, **message))),
    )
    assert causes(report) == [("mismatch", [1, 0]) if by else ("not-waiting", [0])]
    assert (f"miss each other by {by}." in report["text"]) == bool(by)


def test_a_message_that_went_to_the_wrong_neighbour_is_a_mismatch(run):
    report = run(
        record(0, channel(1, unasked(1, tag=5))),
        record(1, channel(0, sent(1, tag=5)), channel(2)),
        record(2, channel(1, recv("waiting", 0, tag=5))),
    )
    assert causes(report) == [("mismatch", [2, 1])]
    assert "Rank 1 sent tag 5 to rank 0, which has not asked for it." in report["text"]


def test_a_full_backlog_is_no_cause_when_its_rank_waits_for_a_third(run):
    sender = record(0, channel(1, row("send", "waiting", 0, backlog_full=True)))
    full = channel(0, unasked(0, backlog_full=True))
    assert causes(run(sender, record(1, full))) == [("backlog", [1, 0])]
    held_up = record(1, full, channel(2, recv("waiting", 0, tag=1)))
    assert causes(run(sender, held_up, record(2, channel(1)))) == [("not-waiting", [2])]


def test_ranks_that_connect_under_different_names_are_told_so(run):
    def connecting(rank, name):
        waiting = recv("waiting", 0, tag=None)
        return record(rank, channel(1 - rank, waiting, name=name, id=None, peer_state="unknown"))

    text = run(connecting(0, "a"), connecting(1, "b"))["text"]
    assert "to connect to rank 1 on channel 'a'" in text and "on channel 'b'" in text
    assert "one name" in text


def test_a_stack_deep_in_a_library_goes_on_with_the_users_frames(run):
    library = [f"/venv/lib/python3.11/site-packages/torch/{name}.py:1 in f" for name in "abcd"]
    waiter = record(0, channel(1, recv("waiting", 0)))
    text = run(waiter, record(1, stack=["/job/a.py:1 in a", "/job/b.py:2 in b", *library]))["text"]
    assert "is at torch/d.py:1" in text and "/job/b.py:2" in text and "torch/c.py" not in text
    assert "py-spy dump --native --pid 101" in run(waiter, record(1, stack=None))["text"]


def test_the_stack_of_a_rank_that_has_exited_since_is_shown_unless_it_is_the_exits_own(run):
    waiter = record(0, channel(1, recv("timeout", 0, 10)))
    assert "last seen at /job/train.py:1" in run(waiter, record(1, reason="exit"))["text"]
    at_exit = record(1, reason="exit", stack=["/venv/shm_tensor/channel.py:1 in close"])
    assert "Rank 1 has exited since.\n" in run(waiter, at_exit)["text"]


def test_a_stage_is_not_guessed_when_the_pipeline_may_begin_further_back(run):
    waiter = record(2, channel(1, recv("waiting", 0, **label("forward", 0))))
    assert run(waiter, record(1, channel(2), channel(0)))["text"].startswith("Rank 1 waits")
    assert run(waiter, record(1, channel(2)))["text"].startswith("Stage 0 (rank 1) waits")


def test_shares_leave_out_the_start_and_count_simultaneous_waits_once(run):
    def rank(number, *waits):
        rows = [recv("done", *times, **label("forward", 0, number % 2)) for times in waits]
        return record(number, channel(number ^ 1, *rows))

    report = run(
        rank(0, (0, 50), (51, 54), (52, 55), (59, 60)),
        rank(1, (0, 50), (59, 60)),
        rank(2, (0, 50), (53, 60)),
        rank(3, (49, 50), (57, 60)),
    )
    assert [one["waiting"] for one in report["stages"]] == pytest.approx([0.6, 0.2])
    assert report["text"].splitlines()[:4] == [
        "Nothing is stuck in the records of 4 ranks. The slowest is stage 1 (ranks 1, 3), which "
        "waits least.",
        "  stage 0 (ranks 0, 2)  waits  60% of the time",
        "  stage 1 (ranks 1, 3)  waits  20% of the time",
        "  Within stage 1, rank 1 waits least.",
    ]


def test_a_healthy_run_notes_missing_ranks_and_messages_that_were_never_received(run):
    report = run(record(0, channel(1, unasked(1, tag=3)), world_size=4, reason="exit"))
    assert report["ok"] and report["notes"] == [
        "There is no record of ranks 1-3.",
        "Rank 0 never asked for 1 message from rank 1, beginning with tag 3.",
    ]


@pytest.mark.parametrize(
    ("rows", "peer", "findings"),
    [
        ([recv("waiting", 0)], lambda rank: (rank + 1) % 1024, 1),
        ([recv("waiting", 0)], lambda rank: rank ^ 1, 512),
        ([recv("waiting", 0)], lambda rank: rank + 1, 1),
        ([recv("waiting", 0)], lambda rank: 2000, 1),
        ([recv("done", 96, 97), recv("done", 98, 99)], lambda rank: rank ^ 1, 0),
    ],
    ids=["ring", "pairs", "chain", "star", "healthy"],
)
def test_1024_ranks_get_a_few_short_lines(run, rows, peer, findings):
    report = run(*(record(rank, channel(peer(rank), *rows)) for rank in range(1024)))
    lines = report["text"].splitlines()
    assert len(report["findings"]) == findings
    assert len(lines) <= 12 and max(map(len, lines)) < 200
