import json
import shutil
from pathlib import Path

import pytest
import torch

import shm_tensor
from shm_tensor.cli import main
from support.commands import python, torchrun
from support.megatron_versions import megatron_path
from support.tensors import DEVICES


def statuses(report):
    return {check["check"]: check["status"] for check in report["checks"]}


def test_info_shows_the_build(capsys):
    assert main(["info", "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert facts["torch"]["cxx11_abi"] == torch._C._GLIBCXX_USE_CXX11_ABI
    assert bool(facts["rdma"]["port"]) != bool(facts["rdma"]["reason"])
    assert main(["info"]) == 0
    assert f"torch {torch.__version__}" in capsys.readouterr().out


@pytest.mark.parametrize("device", DEVICES)
def test_selftest_passes(device):
    output = python("-m", "shm_tensor", "selftest", "--device", device).stdout
    assert output.count("ok  ") == 10 and output.endswith("selftest passed\n")


def test_selftest_fails_with_the_reason_when_the_transport_cannot_work():
    result = python(
        "-m", "shm_tensor", "selftest", "--transport=rdma", check=False, NCCL_IB_DISABLE="1"
    )
    assert result.returncode == 1
    assert "never falls back" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize("device", DEVICES)
def test_bench_reports_every_way_at_every_size(device):
    options = ["--quick", "--json", "--sizes", "100, 4 KiB", "--device", device]
    report = json.loads(python("-m", "shm_tensor", "bench", *options).stdout)
    assert [row["bytes"] for row in report["rows"]] == [100, 4096]
    for row in report["rows"]:
        assert all(row["one_way_us"][way] > 0 for way in ("recv", "pool", "gloo", "copy"))


def test_a_bad_size_is_named(capsys):
    with pytest.raises(SystemExit):
        main(["bench", "--sizes", "4KiB,lots"])
    assert "'lots' is not a size" in capsys.readouterr().err


def test_doctor_names_each_problem_with_a_remedy_and_prints_no_secret():
    launch = {"RANK": "3", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    extra = {"HF_TOKEN": "s3cret", "PYTHONPATH": str(megatron_path("0.12.3"))}
    result = python("-m", "shm_tensor", "doctor", "--json", check=False, **launch, **extra)
    report = json.loads(result.stdout)
    assert result.returncode == 1 and "s3cret" not in result.stdout
    expected = {
        "build": "ok",
        "shm": "ok",
        "distributed": "ok",
        "launch": "failure",
        "checkpoint": "warning",
    }
    assert expected.items() <= statuses(report).items()
    assert all(check["remedy"] for check in report["checks"] if check["status"] != "ok")


def test_doctor_tries_each_neighbour_under_torchrun():
    lines = torchrun(3, "-m", "shm_tensor", "doctor", "--json").stdout.splitlines()
    reports = {report["rank"]: statuses(report) for report in map(json.loads, lines)}
    for rank in range(3):
        assert [reports[rank][f"rank {peer}"] for peer in {0, 1, 2} - {rank}] == ["ok", "ok"]


def test_doctor_works_when_the_guard_refuses_the_import(tmp_path):
    package = tmp_path / "shm_tensor"
    for module in (shm_tensor, shm_tensor._C):  # Two folders, in an editable install.
        shutil.copytree(Path(module.__file__).parent, package, dirs_exist_ok=True)
    stamp = json.loads((package / "_torch_stamp.json").read_text())
    stamp["torch"]["version"] = "2.1.0"
    (package / "_torch_stamp.json").write_text(json.dumps(stamp))
    # Without site, so that an editable install's finder does not take the copy's place.
    path = f"{tmp_path}:{Path(torch.__file__).parents[1]}"
    assert (
        "ImportError"
        in python("-S", "-c", "import shm_tensor", check=False, PYTHONPATH=path).stderr
    )
    result = python("-S", "-m", "shm_tensor", "doctor", check=False, PYTHONPATH=path)
    first = result.stdout.splitlines()[0]
    assert result.returncode == 1 and first.startswith("failure build") and "2.1.0" in first
    assert "ok      launch" in result.stdout


def test_a_package_with_a_like_name_is_not_taken_for_the_command(tmp_path):
    package = tmp_path / "train_shm_tensor"
    package.mkdir()
    (package / "__init__.py").write_text("from shm_tensor import connect\n")
    (package / "__main__.py").write_text("print('ran')\n")
    assert python("-m", package.name, cwd=tmp_path).stdout == "ran\n"
