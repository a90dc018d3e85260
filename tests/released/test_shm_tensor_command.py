"""shm-tensor gives a release's exit statuses and JSON keys."""

import json
import struct

import pytest
from released.json_keys import lost_keys


def write_checkpoint(path, *names):
    entry = {"dtype": "U8", "shape": [1]}
    entries = {name: {**entry, "data_offsets": [n, n + 1]} for n, name in enumerate(names)}
    header = json.dumps(entries).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + bytes(len(names)))


@pytest.fixture
def folder(tmp_path):
    write_checkpoint(tmp_path / "whole.safetensors", "a.weight", "b.weight")
    write_checkpoint(tmp_path / "part.safetensors", "a.weight")
    return tmp_path


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("info", 0),
        pytest.param("doctor", 1, marks=pytest.mark.slow),
        pytest.param("bench --quick --sizes 4KiB", 0, marks=pytest.mark.slow),
        ("check-export whole.safetensors part.safetensors", 1),
    ],
)
def test_the_json_has_its_keys(old, today, folder, arguments, status):
    # A rank outside its world gives doctor a failure with a remedy.
    env = {"RANK": "3", "WORLD_SIZE": "2"} if arguments == "doctor" else {}
    how = {"cwd": folder, "status": status, "env": env}
    before, after = (
        json.loads(code.shm_tensor(*arguments.split(), "--json", **how).stdout)
        for code in (old, today)
    )
    if arguments == "info" and after["cuda"]["enabled"]:
        before["cuda"]["reason"] = None  # The release is built without CUDA.
    assert lost_keys(before, after) == []
    if arguments == "doctor":
        names = [{check["check"] for check in report["checks"]} for report in (before, after)]
        assert names[0] <= names[1]


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("--help", 0),
        ("check-export whole.safetensors whole.safetensors", 0),
        ("check-export gone whole.safetensors", 1),
        ("", 2),
        ("check-export whole.safetensors", 2),
        ("bench --sizes lots", 2),
        ("selftest --transport nccl", 2),
    ],
)
def test_the_exit_status_is_the_same(old, today, folder, arguments, status):
    for code in (old, today):
        code.shm_tensor(*arguments.split(), cwd=folder, status=status)


@pytest.mark.slow
@pytest.mark.parametrize(("arguments", "status"), [("--help", 0), ("", 1), ("gone.py", 1)])
def test_the_launchers_exit_status_is_the_same(old, today, tmp_path, arguments, status):
    for code in (old, today):
        code.python("-m", "shm_tensor.megatron", *arguments.split(), cwd=tmp_path, status=status)
