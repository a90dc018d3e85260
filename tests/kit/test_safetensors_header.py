"""Our reading of a header beside the safetensors library's, on damaged and healthy files."""

import json
import random
from collections import Counter

import pytest
from safetensors import SafetensorError, safe_open

from shm_tensor._checks.export.header import DTYPE_BITS, Damaged, read_header

ODD_VALUES = [None, True, -1, 0, 1, 3, 1.0, 2**61, 2**64 - 1, 2**64, "U8", "f32", "\ud800", [], {}]
ODD_VALUES += [[0], [1, 2], [0, 2**63, 4], [2**63, 4, 0], {"a": "b"}, {"a": 1}, float("nan")]
ENTRY = '{"dtype":"U8","shape":[1],"data_offsets":[0,1]}'


def healthy(generator):
    entries, end = [], 0
    for index in range(generator.randrange(4)):
        dtype, rows = generator.choice(list(DTYPE_BITS)), generator.randrange(3)
        offsets = [end, end := end + rows * 4 * DTYPE_BITS[dtype] // 8]
        entries.append((f"é{index}", {"dtype": dtype, "shape": [rows, 4], "data_offsets": offsets}))
    entries += [("__metadata__", {"format": "pt"})] * generator.randrange(2)
    generator.shuffle(entries)
    return dict(entries), end


def places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def sample(generator):
    """Returns a file with at most one kind of damage."""
    header, size = healthy(generator)
    kind = generator.choice(["none", "value", "value", "key", "byte", "byte", "length"])
    if kind in ("value", "key") and header:
        holder, key = generator.choice(list(places(header)))
        holder[key] = generator.choice(ODD_VALUES)
        if kind == "key":
            del holder[key]
    text = json.dumps(header).encode()
    content = bytearray(len(text).to_bytes(8, "little") + text + bytes(size))
    if kind == "byte":
        content[generator.randrange(8 + len(text))] = generator.choice(b'\0\n -019.e"\\,{}[]\xff')
    elif kind == "length":
        content = (content + b"  ")[: generator.randrange(len(content) + 3)]
    return content


def ours(path):
    try:
        tensors, metadata = read_header(path)
    except Damaged:
        return None
    return {name: (t.dtype, list(t.shape)) for name, t in tensors.items()}, metadata


def theirs(path):
    try:
        with safe_open(path, "numpy") as file:
            views = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            shapes = {name: (view.get_dtype(), view.get_shape()) for name, view in views.items()}
            return shapes, file.metadata() or {}
    except SafetensorError:
        return None


def test_random_files_get_the_librarys_verdict(tmp_path):
    generator, path, accepted = random.Random(0), tmp_path / "sample", Counter()
    for _ in range(2000):
        path.write_bytes(content := sample(generator))
        verdict = theirs(path)
        assert ours(path) == verdict, content
        accepted[verdict is not None] += 1
    assert min(accepted[True], accepted[False]) > 250


@pytest.mark.parametrize(
    "text",
    [
        ' {"a":@}\n',
        '\ufeff{"a":@}',
        '{"a":@}\0',
        '{"\\ud800":@}',
        '{"a":@,"a":@}',
        '{"a":1,"a":@}',
        '{"a":@,"b":@}',
        '{"a":@,"__metadata__":{},"__metadata__":{}}',
        '{"a":{"dtype":"U8","shape":[1],"shape":[1],"data_offsets":[0,1]}}',
        '{"a":{"dtype":"U8","shape":[1],"data_offsets":[-0,1]}}',
        '{"a":{"dtype":"U8","shape":[1],"data_offsets":[0,1],"more":[1.5]}}',
        '{"a":{"dtype":"U8","shape":[1],"data_offsets":[0,1],"more":NaN}}',
        '{"a":{"dtype":"F4","shape":[3],"data_offsets":[0,1]}}',
    ],
)
def test_unusual_json_gets_the_librarys_verdict(tmp_path, text):
    header, path = text.replace("@", ENTRY).encode(), tmp_path / "sample"
    path.write_bytes(len(header).to_bytes(8, "little") + header + b"\0")
    assert ours(path) == theirs(path)
