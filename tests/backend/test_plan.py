"""Decisions about CUDA, architectures and jobs, from facts written by hand."""

from dataclasses import replace
from pathlib import Path

import pytest

from backend.standins import CUDA_12, CUDA_13
from torch_ext_build._util.errors import BuildError
from torch_ext_build.probe.resources import measure_resources
from torch_ext_build.spec.archs import format_archs, merge, parse_arch_list
from torch_ext_build.spec.facts import Facts, Interpreter, Resources, Target, Toolkit, Torch
from torch_ext_build.spec.planning import GIB, make_plan
from torch_ext_build.spec.pyproject import Project
from torch_ext_build.spec.settings import load_settings

HERE = Path("/somewhere")


def archs(text):
    return merge(parse_arch_list(text)) if text else ()


def nvcc(version):
    known = archs(CUDA_13 if version.startswith("13") else CUDA_12)
    return Toolkit(HERE, HERE / "nvcc", version, known, "nvcc on PATH")


def plan(env=None, *, toolkit="13.0", torch_cuda="13.0", hip=None, gpus="", memory=64, **settings):
    own = archs("7.0 7.5 8.0 9.0 12.0+PTX" if torch_cuda else "")
    facts = Facts(
        Target(Interpreter(HERE, "abi", (), HERE, {}), "a test"),
        Torch(HERE, "2.9.0", "abc", True, 17, torch_cuda, hip, own, {}),
        Resources(cores=32, memory=memory * GIB),
        nvcc(toolkit) if isinstance(toolkit, str) else toolkit,
        archs(gpus),
    )
    config = {f"torch.{key}": value for key, value in settings.items()}
    return make_plan(load_settings(config, env or {}, Project(HERE, {}), HERE), facts)


def refusal(*args, **options):
    with pytest.raises(BuildError) as error:
        plan(*args, **options)
    return str(error.value)


def test_with_no_gpu_and_no_list_torchs_list_is_cut_to_what_nvcc_supports():
    made = plan()
    assert format_archs(made.cuda.archs) == "7.5 8.0 9.0 12.0+PTX"
    assert made.notices == ("left out 7.0: nvcc 13.0 cannot compile for it",)


def test_ptx_that_nvcc_cannot_make_moves_to_the_newest_it_can():
    assert format_archs(plan(toolkit="12.4", torch_cuda="12.8").cuda.archs) == "7.0 7.5 8.0 9.0+PTX"


def test_the_setting_beats_the_variable_which_beats_the_gpus():
    variable = {"TORCH_CUDA_ARCH_LIST": "8.9"}
    assert format_archs(plan(variable, gpus="8.6", archs="9.0").cuda.archs) == "9.0"
    assert format_archs(plan(variable, gpus="8.6").cuda.archs) == "8.9"
    assert format_archs(plan(gpus="9.0 8.6").cuda.archs) == "8.6 9.0"


def test_a_gpu_newer_than_nvcc_gets_ptx():
    assert (
        format_archs(plan(toolkit="12.4", torch_cuda="12.4", gpus="10.0").cuda.archs) == "9.0+PTX"
    )


def test_an_images_list_loses_what_is_under_min_arch_with_a_notice():
    made = plan({"TORCH_CUDA_ARCH_LIST": "7.0 7.5 8.0 9.0+PTX"}, min_arch="9.0")
    assert format_archs(made.cuda.archs) == "9.0+PTX"
    assert made.notices == ("left out 7.0 7.5 8.0: the project needs 9.0 (-C torch.min-arch)",)


@pytest.mark.parametrize(
    ("asked", "built"),
    [
        ("9.0a 10.0f 12.0a+PTX", "9.0a 10.0f 12.0a+PTX"),
        ("Ampere Hopper", "8.0 8.6+PTX 9.0+PTX"),
        ("native+PTX 8.0", "8.0 8.9+PTX"),
        ("all-major", "7.5 8.0 9.0 10.0 11.0 12.0+PTX"),
    ],
)
def test_suffixes_are_kept_and_names_expanded(asked, built):
    assert format_archs(plan(archs=asked, gpus="8.9").cuda.archs) == built


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ("8.0 7.0", "TORCH_CUDA_ARCH_LIST asks for 7.0, which this nvcc cannot"),
        ("8.0a", "TORCH_CUDA_ARCH_LIST asks for 8.0a"),
        ("9.0f", "TORCH_CUDA_ARCH_LIST asks for 9.0f"),
        ("Volta", "TORCH_CUDA_ARCH_LIST asks for 7.0+PTX"),
        ("8.5", "unknown GPU architecture 8.5 in TORCH_CUDA_ARCH_LIST"),
        ("8.0 Amper", "for TORCH_CUDA_ARCH_LIST. 'Amper' is not a GPU architecture"),
    ],
)
def test_a_bad_entry_is_named_with_its_source_and_the_valid_ones(asked, expected):
    message = refusal({"TORCH_CUDA_ARCH_LIST": asked})
    assert expected in message
    assert "nvcc 13.0 compiles for: 7.5 8.0 8.6 8.7 8.8 8.9 9.0 9.0a 10.0 10.0a 10.0f" in message


def test_a_list_that_cannot_be_met_is_an_error():
    assert "no GPU is visible" in refusal(archs="native")
    assert "10.0 and 10.0f, which nvcc cannot combine" in refusal(archs="10.0+PTX 10.0f")
    assert "needs 9.0 or newer" in refusal(archs="8.0", min_arch="90")


def test_another_cuda_minor_is_a_notice():
    made = plan(toolkit="12.4", torch_cuda="12.1", archs="8.0")
    assert made.cuda.shares_runtime
    assert "CUDA 12.4" in made.notices[0]
    assert "CUDA 12.1" in made.notices[0]


@pytest.mark.parametrize(
    ("situation", "why"),
    [
        ({"torch_cuda": "12.8"}, "-C torch.allow-cuda-mismatch=true"),
        ({"toolkit": None}, "no nvcc was found. Install a CUDA 13 toolkit"),
        ({"toolkit": replace(nvcc("13.0"), problem="g++ is too new")}, "g++ is too new"),
        ({"torch_cuda": None}, "torch 2.9.0 was built without CUDA"),
        ({"torch_cuda": None, "hip": "6.4"}, "is a ROCm 6.4 build"),
        ({"gpus": "7.0"}, "left out 7.0: nvcc 13.0 cannot compile for it"),
    ],
)
def test_what_is_an_error_with_cuda_on_is_a_recorded_reason_with_auto(situation, why):
    made = plan(**situation)
    assert made.cuda is None
    assert why in made.why_no_cuda
    message = refusal(cuda="on", **situation)
    first, *cure = message.splitlines()
    assert first == f"CUDA is required by -C torch.cuda, but {made.why_no_cuda}."
    assert made.lacks_toolkit is ("toolkit" in situation or situation == {"torch_cuda": "12.8"})
    assert ["toolkit --fetch" in line for line in cure] == [True] * made.lacks_toolkit


def test_the_override_accepts_another_major_and_keeps_the_runtimes_apart():
    made = plan(torch_cuda="12.8", allow_cuda_mismatch="true")
    assert not made.cuda.shares_runtime
    assert "allowed by -C torch.allow-cuda-mismatch" in made.notices[0]


def test_a_cpu_build_ignores_the_images_architecture_list():
    made = plan({"TORCH_CUDA_ARCH_LIST": "gfx90a"}, cuda="off")
    assert made.why_no_cuda == "it was turned off by -C torch.cuda"


def test_jobs_follow_memory_and_cores_unless_they_are_given():
    assert [plan(memory=gib).jobs.value for gib in (1, 16, 512)] == [1, 16, 32]
    assert plan({"MAX_JOBS": "40"}, memory=1).jobs.value == 40


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        (
            "0::/pod/job",
            {
                "pod/cpu.max": "150000 100000",
                "pod/memory.max": str(6 * GIB),
                "pod/job/cpu.max": "max 100000",
                "pod/job/memory.max": "max",
            },
        ),
        (
            # Inside a container the groups are mounted without their path.
            "4:memory:/docker/1f\n2:cpu,cpuacct:/docker/1f",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "200000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": str(6 * GIB),
            },
        ),
    ],
    ids=["version 2", "version 1"],
)
def test_cgroup_limits_count_before_the_machines(tmp_path, monkeypatch, groups, files):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(96))
    texts = {"proc/self/cgroup": groups, "proc/meminfo": f"MemAvailable: {900 << 20} kB"}
    for name, text in (texts | {f"sys/fs/cgroup/{n}": t for n, t in files.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert measure_resources(tmp_path) == Resources(cores=2, memory=6 * GIB)
