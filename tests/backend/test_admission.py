"""Jobs start when their memory is free. The limits here are the kernel's own."""

import os
import re
import select
import subprocess
import sys
from pathlib import Path

import pytest

from backend.projects import module
from backend.standins import write_script
from backend.support import BACKEND, environment, only
from support.cgroups import memory_limit
from torch_ext_build.launcher.command import Command
from torch_ext_build.launcher.job import threads_of

MIB = 1 << 20
NAMES = ("a", "b", "c", "d")
IN_PARALLEL = f"""
options["ext_modules"] = [extension(f"tiny.{{n}}", [f"{{n}}.cpp"]) for n in {NAMES}]
options["options"] = {{"build_ext": {{"parallel": 4}}}}
"""
# Reserves some of 10 GiB until its input is closed.
RESERVING = """
import sys, types
from torch_ext_build.launcher.admission import Reservation
name, gibibytes, alone = sys.argv[1:]
memory = types.SimpleNamespace(limits=[name], margin=0, available=lambda: 10 << 30)
held = Reservation(memory, int(gibibytes) << 30, alone=alone == "True")
print("!", end="", flush=True), sys.stdin.read()
"""


def taking(mebibytes):
    """Return a source on which gcc's preprocessor spends about that much memory."""
    terms = "+".join("1" * (mebibytes // 45 + 1))
    return f"#define T(x) x+x+x+x+x+x+x+x+x+x\n#if T(T(T(T(T(T({terms}))))))\n#endif\n"


def modules(mebibytes):
    return {f"{name}.cpp": module(name, taking(mebibytes)) for name in NAMES}


@pytest.fixture
def cache(tmp_path):
    return {"TORCH_EXT_BUILD_CACHE_DIR": tmp_path / "cache", "CCACHE_DISABLE": "1"}


@pytest.mark.parametrize(
    ("first", "second", "fit"),
    [
        ("4 False", "5 False", True),
        ("4 False", "7 False", False),
        ("99 False", "1 False", False),
        ("1 True", "1 False", False),
        ("1 False", "1 True", False),
    ],
)
def test_a_job_starts_if_it_fits_and_else_when_the_other_has_died(first, second, fit, tmp_path):
    def start(words):
        command = [
            sys.executable,
            "-c",
            RESERVING,
            tmp_path.name + str(os.getpid()),
            *words.split(),
        ]
        env = environment({"PYTHONPATH": BACKEND})
        return subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def has_started(job, seconds):
        return bool(select.select([job.stdout], [], [], seconds)[0]) and job.stdout.read1(1) == b"!"

    with start(first) as one:
        assert has_started(one, 60)
        with start(second) as two:
            assert has_started(two, 60 if fit else 1) == fit
            one.kill()
            assert fit or has_started(two, 60)
    only(Path("/dev/shm"), f"torch-ext-build-memory-*{tmp_path.name}{os.getpid()}").unlink()


@pytest.mark.parametrize(
    ("option", "archs", "expected"),
    [("", 3, 1), ("--threads 4", 3, 3), ("--threads=2", 3, 2), ("-t2", 3, 2), ("-t 8", 1, 1)],
)
def test_nvcc_counts_once_for_each_architecture_that_it_compiles_at_a_time(option, archs, expected):
    flags = [f"-gencode=arch=compute_80,code=sm_{arch}" for arch in (80, 86, 89)[:archs]]
    assert threads_of(Command([*option.split(), *flags, "-c", "k.cu"], is_nvcc=True)) == expected


@pytest.mark.slow
def test_a_build_finishes_under_a_limit_at_which_pips_is_killed(tiny, cache):
    tiny.write(IN_PARALLEL, modules(450))
    with memory_limit(800 * MIB) as group:
        options = ["--no-build-isolation", "--no-deps", "-w", tiny.out, tiny.root]
        pips = tiny.target.pip("wheel", *options, env=tiny.env, cgroup=group, status=None)
        assert "Killed" in pips.text
        log = tiny.install(env=cache, cgroup=group).stderr
    assert "ran out of memory" not in log
    tiny.target.execute("from tiny import a, b, c, d")


@pytest.mark.slow
def test_files_that_have_outgrown_their_record_are_run_again_and_the_build_finishes(tiny, cache):
    tiny.write(IN_PARALLEL, modules(0)).build(env=cache)
    with memory_limit(800 * MIB) as group:
        tiny.write(IN_PARALLEL, modules(450)).install(env=cache, cgroup=group)
    tiny.target.execute("from tiny import a, b, c, d")


@pytest.mark.slow
@pytest.mark.parametrize("was_built", [False, True])
def test_a_file_that_does_not_fit_alone_is_named_with_its_need(tiny, cache, was_built):
    tiny.write("", {"m.cpp": module(declarations=taking(900))})
    if was_built:
        tiny.build(env=cache)
        only(tiny.out, "*.whl").unlink()
        (tiny.root / "m.cpp").touch()
    with memory_limit(512 * MIB) as group:
        message = tiny.failure(env=cache, cgroup=group)
    assert "m.cpp: error: out of memory, even as the only job" in message
    assert "torch.jobs" not in message
    need = float(re.search(r"(?:needed|had taken) ([\d.]+) GiB", message)[1])
    assert need > 0.6 if was_built else 0.2 < need <= 0.5


def test_a_killed_compile_is_tried_again_and_its_first_failure_is_not_shown(tiny, cache, tmp_path):
    once = 'case "$*" in *m.cpp*) mkdir "$0.ran" 2>/dev/null && kill -9 $$;; esac; exec g++ "$@"'
    compiler = write_script(tmp_path / "own/c++", once)
    log = tiny.write().install(env={**cache, "CC": compiler, "CXX": compiler}).stderr
    assert "m.cpp ran out of memory: trying it again alone" in log
    assert tiny.value("tiny._C.standard") == "20"


def test_a_compile_error_is_no_lack_of_memory_though_the_kernel_kills_another(
    tiny, cache, tmp_path
):
    glutton = f"""case "$*" in *" -c "*) {sys.executable} -c 'bytearray(1 << 30)' 2>/dev/null &
    wait;; esac; exec g++ "$@" """
    compiler = write_script(tmp_path / "own/c++", glutton)
    tiny.write("", {"m.cpp": "#error a plain mistake"})
    with memory_limit(512 * MIB) as group:
        message = tiny.failure(env={**cache, "CC": compiler, "CXX": compiler}, cgroup=group)
    assert "a plain mistake" in message and "memory" not in message


@pytest.mark.slow
def test_files_that_are_known_to_be_small_run_side_by_side_under_a_limit(tiny, cache, tmp_path):
    # Once the folder is there, each compile waits until all four have begun.
    meeting = f"""case "$*" in *" -c "*) if [ -d {tmp_path}/met ]; then touch {tmp_path}/met/$$
    timeout 60 sh -c 'until [ $(ls {tmp_path}/met | wc -l) = 4 ]; do sleep 0.1; done' || exit 1
    fi;; esac; exec g++ "$@" """
    compiler = write_script(tmp_path / "own/c++", meeting)
    env = {**cache, "CC": compiler, "CXX": compiler}
    tiny.write(IN_PARALLEL, modules(0)).build(env=env)
    (tmp_path / "met").mkdir()
    with memory_limit(1024 * MIB) as group:
        tiny.write(IN_PARALLEL, modules(0)).build(env=env, cgroup=group)
    assert len(list((tmp_path / "met").iterdir())) == 4


@pytest.mark.slow
def test_a_build_ends_with_its_cost_and_lists_the_costliest_files_if_asked(tiny, cache):
    body = "options['ext_modules'] = [extension(sources=['m.cpp', 'sub/big.cpp'])]"
    tiny.write(body, {"sub/big.cpp": taking(900)})
    log = tiny.build("-v", env=cache).stderr
    _, first, _, _, last, *_ = log[log.index("The costliest files") :].splitlines()
    peak = re.fullmatch(r".* [\d.]+ s +([\d.]+) GiB  sub/big.cpp", first)[1]
    assert 0.6 < float(peak) < 1.5
    assert re.search(r"built in 0:\d\d:\d\d \(0:\d\d:\d\d of CPU\), peak memory \d\.\d GiB", last)
    quiet = tiny.write(body).build(env=cache).stderr
    assert "costliest" not in quiet
    assert "built in" in quiet
