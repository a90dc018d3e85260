"""Each command line that a release's parsers took is still taken."""

import json
from pathlib import Path

DESCRIBE = Path(__file__).with_name("describe.py")
# What argparse's `nargs` may become, so that as many values are still accepted.
WIDER = {None: ("?", "+", "*"), "?": ("*",), "+": ("*",)}
# None leaves it to `connect`, whose default test_names.py checks.
LEFT_TO_CONNECT = ("--transport",)


def breaks(key, was, now):
    """Yields a sentence for each way in which a command line with this argument would differ."""
    if was is None:
        if now["required"]:
            yield "is new, and required"
    elif now is None:
        yield "is gone"
    else:
        wider = () if key.startswith("-") else WIDER.get(was["values"], ())
        if now["values"] not in (was["values"], *wider):
            yield "takes another number of values"
        if now["required"] and not was["required"]:
            yield "has become required"
        if now["choices"] and not set(was["choices"] or [None]) <= set(now["choices"]):
            yield f"takes only {now['choices']}"
        same = [was["default"], "None"] if key in LEFT_TO_CONNECT else [was["default"]]
        if not was["required"] and now["default"] not in same:
            yield f"has changed its default from {was['default']} to {now['default']}"


def test_every_command_and_flag_is_still_there(old, today):
    before, after = (
        json.loads(code.python(DESCRIBE, "flags", "torch_ext_build", "shm_tensor").stdout)
        for code in (old, today)
    )
    assert "--installed" in before["torch_ext_build check"]
    assert before.keys() - after.keys() == set()
    found = [
        f"{command}: {key} {how}"
        for command, was in before.items()
        for key in was | after[command]
        for how in breaks(key, was.get(key), after[command].get(key))
    ]
    assert found == []
