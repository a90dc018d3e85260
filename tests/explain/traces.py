"""Reads a timeline, and checks the rules whose breach makes Perfetto drop an event."""

import itertools
import json
from decimal import Decimal
from pathlib import Path


def read_timeline(report):
    """Returns the slices, and for each arrow the slices at its two ends."""
    events = json.loads(Path(report["timeline"]).read_text(), parse_float=Decimal)["traceEvents"]
    slices = sorted((e for e in events if e["ph"] == "X"), key=lambda e: (e["tid"], e["ts"]))
    names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    slices = [one | {"track": names[one["tid"]]} for one in slices]
    assert all(one["ts"] >= 0 and one["dur"] >= 0 for one in slices)
    assert len({e["tid"] for e in slices}) == len({(e["pid"], e["tid"]) for e in slices})
    for first, second in itertools.pairwise(one for one in slices if one["dur"]):
        assert first["tid"] != second["tid"] or first["ts"] + first["dur"] < second["ts"]
    starts, ends = (
        sorted((one for one in slices if one.get(key)), key=lambda one: one["bind_id"])
        for key in ("flow_out", "flow_in")
    )
    assert sorted({one["bind_id"] for one in starts}) == [one["bind_id"] for one in ends]
    arrows = list(zip(starts, ends, strict=True))
    assert all(start["ts"] < end["ts"] for start, end in arrows)
    return slices, arrows
