"""Writes records by hand, with times in seconds, and runs the command on a folder."""

import contextlib
import io
import json

from shm_tensor.cli import main

EPOCH = 1_800_000_000 * 10**9
BLANK_ROW = {
    "direction": "recv",
    "state": "done",
    "tag": 0,
    **dict.fromkeys(["dtype", "shape", "bytes", "route", "message"]),
    **dict.fromkeys(["started", "wait_began", "finished"]),
    **dict.fromkeys(["stage", "phase", "chunk", "microbatch", "label"]),
    "any_source": False,
    "backlog_full": False,
    "error": None,
}
PENDING = ("posted", "waiting", "polling", "unasked")


def at(seconds):
    return None if seconds is None else EPOCH + round(seconds * 1e9)


def row(direction, state, started, finished=None, *, waits=True, **columns):
    times = {"started": started, "wait_began": started if waits else None, "finished": finished}
    times = {key: at(seconds) for key, seconds in times.items()}
    return BLANK_ROW | {"direction": direction, "state": state} | times | columns


def recv(state, started, finished=None, **columns):
    return row("recv", state, started, finished, **columns)


def sent(started, **columns):
    return row("send", "done", started, started + 0.001, waits=False, **columns)


def unasked(arrived, **columns):
    return row("recv", "unasked", arrived, waits=False, **columns)


def label(phase, microbatch, stage=None, chunk=None):
    """The columns of a row of shm_tensor.pipeline."""
    text = f"{phase} microbatch {microbatch}" + ("" if chunk is None else f" of chunk {chunk}")
    tag = 2 * microbatch + (phase == "backward") + 1000 * (chunk or 0)
    names = {"phase": phase, "microbatch": microbatch, "stage": stage, "chunk": chunk}
    return names | {"label": text, "tag": tag}


def channel(peer, *rows, **fields):
    pending = [one for one in rows if one["state"] in PENDING or one["finished"] is None]
    return {
        "peer": peer,
        "name": "default",
        "transport": "shm",
        "state": "open",
        "peer_state": "connected",
        "backlog_bytes": 0,
        "backlog_limit": 1 << 20,
        "pending": [list(one.values()) for one in pending],
        "pending_omitted": 0,
        "history": [list(one.values()) for one in rows if one not in pending],
    } | fields


def record(rank, *channels, started=-1, written=100, run="a", **fields):
    return {
        "format": "shm-tensor records",
        "version": 1,
        "rank": rank,
        "world_size": None,
        "host": "h",
        "pid": 100 + rank,
        "started": at(started),
        "written": at(written),
        "reason": "request",
        "stack": ["/job/train.py:9 in <module>", f"/job/train.py:{rank} in load_batch"],
        "columns": list(BLANK_ROW),
        "channels": [{"id": f"{run}{sorted([rank, one['peer']])}"} | one for one in channels],
    } | fields


def write(folder, *records):
    for one in records:
        name = f"rank-{one['rank']}.{one['host']}.{one['pid']}.json"
        (folder / name).write_text(json.dumps(one))
    return folder


def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = main(["explain", *map(str, arguments)])
    return status, output.getvalue()


def explain(folder, *options):
    """Returns the JSON report, with the plain one as its "text"."""
    status, text = command(folder, *options)
    json_status, output = command(folder, "--json", *[one for one in options if one != "--ask"])
    report = json.loads(output)
    assert status == json_status == (0 if report["ok"] else 1), text
    return report | {"text": text}


def causes(report):
    return [(finding["kind"], finding["ranks"]) for finding in report["findings"]]
