"""Seeded damage to our own binaries gives a verdict or a finding, quickly and in little memory."""

import json
import random
import struct
import sys
import zipfile

import pytest

from backend.standins import compile_library, write_driver
from backend.support import BACKEND, cli, run
from torch_ext_build._util.errors import BuildError
from torch_ext_build.wheel.merge.writer import merge

CODE = """
#include <string>
namespace c10 { int only_in_the_stand_in(); }
std::string use() { return std::to_string(c10::only_in_the_stand_in()); }
__attribute__((section(".nv_fatbin"), used)) const unsigned char code[] = {@FATBIN@};
"""
EXTREMES = (0, 1, 0x7F, 0xFF, 0xFFFF, 0x7FFFFFFF, 0xFFFFFFFF, 2**63 - 1, 2**63, 2**64 - 1)


def fatbin(*numbers):
    entries = b"".join(struct.pack("<HHIQ12xI8xQ16x", 2, 0, 64, 0, n, 0) for n in numbers)
    return b"\x50\xed\x55\xba\x01\x00\x10\x00" + struct.pack("<Q", len(entries)) + entries


@pytest.fixture
def binary(venv, torches, tmp_path):
    torch = torches.install(venv.site, cuda="12.8")
    code = CODE.replace("@FATBIN@", ",".join(map(str, fatbin(80, 90))))
    return compile_library(tmp_path / "_C.so", code, torch / "lib/libc10.so", "-Wl,-rpath,$ORIGIN")


def mutated(data, chance):
    """Aim at what is read: the headers and tables at the start, the device code, and the end."""
    data, code = bytearray(data), data.find(fatbin(80, 90))
    regions = [(0, 64), (0, 3000), (code, code + 150), (len(data) - 8000, len(data) - 8)]
    for _ in range(chance.randint(1, 6)):
        size = chance.choice((1, 2, 4, 8))
        start = chance.randrange(*chance.choice(regions)) // size * size
        value = chance.choice((*EXTREMES, chance.randrange(len(data)), chance.getrandbits(64)))
        data[start : start + size] = value.to_bytes(8, "little")[:size]
    return data[: chance.randrange(len(data))] if chance.random() < 0.05 else data


@pytest.mark.slow
def test_check_survives_mutated_binaries_and_libraries(binary, venv, tmp_path):
    chance, good = random.Random(1), binary.read_bytes()
    flags = [venv.site / "torch/lib/libc10.so", binary, "-Wl,-rpath,$ORIGIN"]
    user = compile_library(tmp_path / "user.so", "", *flags).read_bytes()
    for number in range(1500):
        (folder := tmp_path / f"all/{number}").mkdir(parents=True)
        (folder / "_C.so").write_bytes(mutated(good, chance))
        (folder / "user.so").write_bytes(user)
    limited = ("sh", "-c", 'ulimit -v 1000000 && ulimit -n 256 && exec "$@"', "sh")
    command = (sys.executable, "-m", "torch_ext_build", "check", venv.setting, tmp_path / "all")
    env = {"PYTHONPATH": BACKEND, "PYTHONIOENCODING": "utf-8"}
    result = run(*limited, *command, env=env, status=1, seconds=300)
    assert result.stderr == "" and "Too many open files" not in result.stdout
    for outcome in ("ok  ", "unreadable: ", "machine: ", "library: ", "version: ", "symbol: "):
        assert outcome in result.stdout


@pytest.mark.slow
def test_merge_survives_mutated_binaries(binary, tmp_path):
    torch = {"version": "2.8.0", "git_version": None, "cxx11_abi": True, "cuda": None}
    stamp = {"torch": torch, "cuda": {"enabled": False, "archs": []}, "binaries": {}}
    chance, outcomes = random.Random(2), set()
    for _ in range(200):
        with zipfile.ZipFile(wheel := tmp_path / "p.whl", "w") as archive:
            archive.writestr("p/_C.so", mutated(binary.read_bytes(), chance))
            archive.writestr("p/__init__.py", "CDLL")
            archive.writestr("p/_torch_stamp.json", json.dumps(stamp))
            archive.writestr("p-1.dist-info/METADATA", "Name: p\nVersion: 1\n")
            archive.writestr("p-1.dist-info/WHEEL", "Tag: py3-none-any\n")
        try:
            outcomes.add(merge([wheel], tmp_path / "out").name)
        except BuildError as error:
            outcomes.add("refused" if "\n" not in str(error) else error)
    assert outcomes == {"p-1-py3-none-any.whl", "refused"}


def test_the_gpus_of_a_binary_are_given_and_a_lacking_one_is_a_warning(binary, venv, tmp_path):
    assert "_C.so (GPU code for 8.0 9.0)\n1 of 1" in cli("check", venv.setting, binary).stdout
    visible = {"LD_LIBRARY_PATH": write_driver(tmp_path / "driver", 86, 120)}
    text = cli("check", venv.setting, "-Ctorch.archs=7.5", binary, env=visible).stdout
    assert "warning: gpu: it has no code for GPU 7.5 12.0." in text
