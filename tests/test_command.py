import importlib.metadata
import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

import shm_tensor
from shm_tensor._native.stamp import read_stamp
from shm_tensor.cli import _parser, main, ranks
from shm_tensor.cli.doctor import environment, transfers
from support.commands import python, torchrun
from support.gpu import needs_gpu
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


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_bench_reports_every_way_at_every_size(device):
    options = ["--quick", "--json", "--sizes", "100, 4 KiB", "--device", device]
    report = json.loads(python("-m", "shm_tensor", "bench", *options).stdout)
    assert [row["bytes"] for row in report["rows"]] == [100, 4096]
    for row in report["rows"]:
        assert all(row["one_way_us"][way] > 0 for way in ("recv", "pool", "gloo", "copy"))
        assert all(row["p99_us"][way] >= median for way, median in row["one_way_us"].items())


def test_bench_leaves_out_the_queue_that_cannot_share_expandable_cuda_segments(monkeypatch):
    assert ranks._can_queue_cuda_tensors()
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:64, expandable_segments: True")
    assert not ranks._can_queue_cuda_tensors()


@needs_gpu
def test_doctor_finds_that_cuda_ipc_works():
    report = json.loads(python("-m", "shm_tensor", "doctor", "--json", check=False).stdout)
    assert {"gpu": "ok", "cuda": "ok"}.items() <= statuses(report).items(), report


def test_a_bad_size_is_named(capsys):
    with pytest.raises(SystemExit):
        main(["bench", "--sizes", "4KiB,lots"])
    assert "'lots' is not a size" in capsys.readouterr().err


@pytest.mark.slow
def test_doctor_names_each_problem_with_a_remedy():
    launch = {"RANK": "3", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    extra = {"NCCL_IB_DISABLE": "1", "PYTHONPATH": str(megatron_path("0.12.3"))}
    result = python("-m", "shm_tensor", "doctor", "--json", check=False, **launch, **extra)
    report = json.loads(result.stdout)
    assert result.returncode == 1
    expected = {
        "build": "ok",
        "shm": "ok",
        "distributed": "ok",
        "launch": "failure",
        "checkpoint": "warning",
    }
    assert expected.items() <= statuses(report).items()
    assert all(check["remedy"] for check in report["checks"] if check["status"] != "ok")
    (rdma,) = (check["detail"] for check in report["checks"] if check["check"] == "rdma")
    assert rdma and "no transport works" not in rdma and "falls back" not in rdma


def test_doctor_names_the_live_one_of_two_legacy_modules(tmp_path, monkeypatch):
    name = "shm_tensor_new_rdma"
    assert [each.status for each in environment.check_legacy_modules()] == ["ok", "ok"]
    monkeypatch.delitem(sys.modules, name, raising=False)
    (tmp_path / f"{name}-1.dist-info").mkdir()
    (tmp_path / f"{name}.py").touch()
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    assert "hides MegatronApp's own" in next(environment.check_legacy_modules()).detail
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    assert f"not the drop-in, but {tmp_path}" in next(environment.check_legacy_modules()).detail


def test_doctor_keeps_a_launch_problem_apart_from_its_remedy(monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "2. 5"}.items():
        monkeypatch.setenv(name, value)
    (finding,) = environment.check_launch()
    assert finding.detail == "WORLD_SIZE='2. 5' is not a whole number"
    assert finding.remedy == "Correct it where it is exported"


def test_doctor_keeps_a_gpus_problem_apart_from_its_remedy(monkeypatch):
    stamp = read_stamp() | {"cuda": {"enabled": True, "archs": ["8.0"]}}
    monkeypatch.setattr(transfers, "read_stamp", lambda: stamp)
    monkeypatch.setattr(transfers._torch_guard, "_stamp", lambda: stamp)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Acme Corp. X")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    finding = next(transfers.checks(deadline=0)["gpu"])
    assert finding.status == "failure" and finding.detail.endswith("Acme Corp. X is 9.0")
    assert "8.0 9.0" in finding.remedy and "Acme" not in finding.remedy


@pytest.mark.parametrize("command", ["info", "selftest", "bench", "doctor"])
@pytest.mark.parametrize(
    ("name", "value"),
    [("POOL_BYTES", "lots"), ("TIMEOUT", "0"), ("LOG", "a\nb"), ("LAUNCH_CHECK", "quiet")],
)
def test_a_bad_variable_gets_one_line(command, name, value, monkeypatch, capfd):
    monkeypatch.setenv(f"SHM_TENSOR_{name}", value)
    monkeypatch.setenv("LOCAL_RANK", "1")  # Spares doctor the checkpoint trial.
    assert main([command]) == 1
    lines = "".join(capfd.readouterr()).splitlines()
    (line,) = (line for line in lines if not line.startswith("ok "))
    assert f"SHM_TENSOR_{name}: " in line and "Correct or unset it" in line


def test_doctor_tries_each_neighbour_under_torchrun_and_leaves_a_jobs_records_alone(tmp_path):
    doctor = ["-m", "shm_tensor", "doctor", "--json"]
    lines = torchrun(3, *doctor, SHM_TENSOR_TRACE_DIR=str(tmp_path)).stdout.splitlines()
    assert list(tmp_path.iterdir()) == []
    reports = {report["rank"]: statuses(report) for report in map(json.loads, lines)}
    for rank in range(3):
        assert [reports[rank][f"rank {peer}"] for peer in {0, 1, 2} - {rank}] == ["ok", "ok"]


def test_doctor_works_when_the_guard_refuses_the_import_and_hides_a_password(tmp_path):
    package = tmp_path / "shm_tensor"
    for module in (shm_tensor, shm_tensor._C):  # Two folders, in an editable install.
        shutil.copytree(Path(module.__file__).parent, package, dirs_exist_ok=True)
    stamp = json.loads((package / "_torch_stamp.json").read_text())
    stamp["torch"]["version"] = "2.1.0"
    stamp["rebuild"] = "pip install git+https://ann:s3@cret@git.example/shm-tensor@main"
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
    assert "https://****@git.example/shm-tensor@main" in first
    assert "cret" not in result.stdout + result.stderr


def test_a_package_with_a_like_name_is_not_taken_for_the_command(tmp_path):
    package = tmp_path / "train_shm_tensor"
    package.mkdir()
    (package / "__init__.py").write_text("from shm_tensor import connect\n")
    (package / "__main__.py").write_text("print('ran')\n")
    assert python("-m", package.name, cwd=tmp_path).stdout == "ran\n"


def test_doctor_blames_a_missing_triton_and_not_megatrons_version(tmp_path):
    module = tmp_path / "megatron/core/__init__.py"
    module.parent.mkdir(parents=True)
    module.write_text("import sys; sys.modules['triton'] = None; import triton")
    trial = python("-m", "shm_tensor.cli.doctor.checkpoint_trial", PYTHONPATH=str(tmp_path))
    assert json.loads(trial.stdout)["remedy"] == "Install the package that provides triton"


def test_the_version_is_the_distributions(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"shm-tensor {importlib.metadata.version('shm-tensor')}\n"


@pytest.mark.parametrize(
    "command", ["", "info", "selftest", "bench", "doctor", "check-export", "explain"]
)
def test_each_help_has_examples_that_parse_and_names_the_settings(command, capsys):
    with pytest.raises(SystemExit):
        main([*command.split(), "--help"])
    text = capsys.readouterr().out
    examples = re.findall(r"(?m)^  shm-tensor (?!.*--help)(.*)", text)
    assert examples and "SHM_TENSOR_TIMEOUT" in text
    for example in examples:
        assert _parser().parse_args(example.split()).command.startswith(command)
