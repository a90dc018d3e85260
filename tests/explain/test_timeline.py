from explain.made_up import channel, explain, label, record, recv, row, sent, unasked, write
from explain.traces import read_timeline


def test_each_message_with_both_ends_in_the_records_has_one_arrow(tmp_path):
    tensor = {"dtype": "bfloat16", "shape": [2, 3], "bytes": 12, "route": "ring"}
    forward = [label("forward", n) | tensor | {"message": n} for n in range(3)]
    backward = label("backward", 1) | {"message": 1}
    write(
        tmp_path,
        record(
            0,
            channel(1, *(sent(n, **forward[n]) for n in range(3)), recv("done", 3, 5, **backward)),
        ),
        record(
            1,
            channel(
                0,
                recv("done", 0, 1.5, **forward[1]),
                sent(4, **backward),
                unasked(2.1, **forward[2]),
            ),
        ),
    )
    slices, arrows = read_timeline(explain(tmp_path))
    assert [(start["name"], end["name"], end["ts"] - start["ts"]) for start, end in arrows] == [
        ("send forward microbatch 1", "recv forward microbatch 1", 500_000),
        ("send forward microbatch 2", "unasked: recv forward microbatch 2", 100_000),
        ("send backward microbatch 1", "recv backward microbatch 1", 1_000_000),
    ]
    assert arrows[0][0]["args"] == tensor | {"shape": "[2, 3]", "tag": 2, "peer": 1}
    waits = {one["name"]: one["dur"] for one in slices if one["name"].startswith("wait")}
    assert waits == {"wait for backward microbatch 1": 2e6, "wait for forward microbatch 1": 1.5e6}


def test_overlapping_operations_get_tracks_of_their_own_and_a_pending_one_lasts_to_the_dump(
    tmp_path,
):
    rows = [recv("done", 0, 2), row("send", "done", 1, 3), recv("waiting", 1.5, label='a "b"\\')]
    write(tmp_path, record(0, channel(1, *rows)), record(1, channel(0, *rows)))
    slices, _ = read_timeline(explain(tmp_path))
    assert len({one["tid"] for one in slices}) == 6
    assert [one["dur"] for one in slices if one["name"] == 'waiting: wait for a "b"\\'] == [
        98.5e6
    ] * 2


def test_a_clock_that_is_behind_is_put_forward_with_those_that_follow_it(tmp_path):
    write(
        tmp_path,
        record(0, channel(1, sent(50, message=0), sent(52, message=1)), host="a"),
        record(
            1,
            channel(0, recv("done", 9, 10, message=0), recv("done", 12, 12.5, message=1)),
            channel(2, sent(13, message=0)),
            host="b",
        ),
        record(2, channel(1, recv("done", 0, 3, message=0)), host="c"),
    )
    _, arrows = read_timeline(explain(tmp_path))
    assert [round(end["ts"] - arrows[0][0]["ts"]) for _, end in arrows] == [0, 2.5e6, 3e6]


def test_clocks_that_no_offset_can_reconcile_still_give_no_backward_arrow(tmp_path):
    def rank(number):
        rows = [recv("done", 0, 1, message=0), sent(2, message=0)]
        return record(number, channel(1 - number, *rows), host=str(number))

    assert len(read_timeline(explain(write(tmp_path, rank(0), rank(1))))[1]) == 2


def test_each_pipelines_ranks_lie_together_in_the_order_of_their_stages(tmp_path):
    records = [record(rank, channel(rank ^ 2, sent(0, stage=1 - rank // 2))) for rank in range(4)]
    slices, _ = read_timeline(explain(write(tmp_path, *records)))
    assert [one["track"] for one in slices] == [
        f"Stage {stage} (rank {rank}) on h, track"
        for stage, rank in ((0, 2), (1, 0), (0, 3), (1, 1))
    ]
    assert slices[0]["pid"] == slices[1]["pid"] != slices[2]["pid"]
