"""The `workers` setting with the manual's line, under a real Slurm."""

import re
import signal
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import pytest
from slurm.cluster import NODES, wait_for

from backend.projects import KERNEL, Tiny, cuda_extension
from backend.standins import write_script
from backend.support import BACKEND, Venv, environment, only, run
from matrix.binaries import gpu_code_in
from matrix.environments import CUDA_13_TORCH, with_torch
from support.manual import manual_block

SRUN = re.search(r'WORKERS="(.*)"', manual_block("install.md", "_WORKERS="))[1]
PARTS = {f"part{n}.cpp": f"int part{n}() {{ return {n}; }}" for n in range(7)}
SETUP = f"""
from torch.utils.cpp_extension import BuildExtension
options["cmdclass"] = dict(build_ext=BuildExtension)
options["ext_modules"] = [extension(sources=["m.cpp", *{[*PARTS]}])]
"""


@pytest.fixture
def project(cluster, tmp_path):
    """A project of eight files under a real torch, whose ninja compiles them at the same time."""
    env = {**cluster.env, "TORCH_EXT_BUILD_WORKERS": SRUN, "SOURCE_DATE_EPOCH": "1700000000"}
    env |= {"CCACHE_DIR": tmp_path / "ccache", "TORCH_EXT_BUILD_CACHE_DIR": tmp_path / "cache"}
    target = Venv.create(tmp_path / "venv").see(Path(sysconfig.get_path("platlib")))
    return Tiny(tmp_path / "tiny", target, env).write(SETUP, PARTS)


def held_compiler(tmp_path):
    """Return a compiler that notes its host, and then waits while a file `hold` exists."""
    (tmp_path / "hosts").mkdir()
    (tmp_path / "hold").touch()
    script = f"""case " $* " in *" -###"*) ;; *" -c "*) touch {tmp_path}/hosts/$(hostname).$$
        while [ -e {tmp_path}/hold ]; do sleep 0.1; done;; esac; exec g++ "$@" """
    return write_script(tmp_path / "bin/held-g++", script)


def start(project, *prefix, **variables):
    words = [*prefix, sys.executable, "-m", "torch_ext_build", *project.arguments()]
    env = environment({**project.env, "PYTHONPATH": BACKEND, **variables})
    return subprocess.Popen(words, env=env, stderr=subprocess.PIPE, text=True)


def hosts(tmp_path):
    return [path.stem for path in tmp_path.glob("hosts/*")]


def test_a_cuda_wheel_equals_a_local_one(project, tmp_path):
    project.target = Venv.create(tmp_path / "cuda").see(with_torch(CUDA_13_TORCH).site)
    project.write(cuda_extension("k.cu"), {"k.cu": KERNEL})
    wheels = []
    for workers in (SRUN, "off"):
        options = ["-Ctorch.archs=9.0", f"-Ctorch.workers={workers}"]
        result = project.install(
            *options, isolated=True, env={"CCACHE_DIR": tmp_path / workers[:3]}
        )
        assert ("on workers" in result.stderr) == (workers != "off")
        assert "0 of 2 files from ccache" in result.stderr
        wheels.append(only(project.out, "*.whl").read_bytes())
    assert wheels[0] == wheels[1] and "sm_90" in gpu_code_in(project.binary)


def test_a_worker_with_other_headers_poisons_no_cache(cluster, stack, tmp_path):
    headers = ["-include", str(cluster.headers / "system.h")]
    stack.sdist("ops", setup=f"ext.define_macros, ext.extra_compile_args = [], {headers}")
    stack.env |= {**cluster.env, "CCACHE_DIR": tmp_path / "ccache", "TMPDIR": cluster.local}
    result = stack.install("ops==1.0", f"-Ctorch.workers={SRUN} --partition=odd")
    assert "system.h is another file on odd" in result.stderr and stack.value("ops") == 2
    for workers, hits in ((SRUN, 0), ("off", 1)):
        stack.target.pip("uninstall", "--yes", "ops")
        result = stack.install("ops==1.0", f"-Ctorch.workers={workers}")
        assert f"{hits} of 1 file from ccache" in result.stderr and stack.value("ops") == 1
        assert "another file" not in result.stderr


def test_folders_that_the_workers_cannot_see_are_found_first(cluster, project):
    cache = f"-Ctorch.cache-dir={cluster.local}/cache"
    assert "the workers cannot see:\n  the cache, " in project.failure(cache)
    hidden = Tiny(cluster.local / "tiny", project.target, project.env).write()
    assert f"cannot see:\n  the project, {hidden.root}. " in hidden.failure()
    assert "Add --ntasks=1" in project.failure("-Ctorch.workers=srun", env={"SLURM_NTASKS": "2"})
    assert not list(project.root.glob("build/temp*"))


@pytest.mark.parametrize("inside", [False, True])
def test_ctrl_c_cancels_every_step(cluster, project, tmp_path, inside):
    variables = {"CXX": held_compiler(tmp_path)}
    if inside:
        said = run("salloc", "--no-shell", "-n6", "--mem=16G", env=cluster.env).stderr
        variables["SLURM_JOB_ID"] = re.search(r"allocation (\d+)", said)[1]
    with start(project, **variables) as build:
        wait_for(lambda: len(hosts(tmp_path)) == 6)  # and two wait for a core
        assert set(hosts(tmp_path)) == {"n1", "n2", "n3"}
        build.send_signal(signal.SIGINT)
        build.communicate(timeout=30)
    wait_for(lambda: not cluster.call("squeue", "-h", *["--steps"] * inside), 20)
    wait_for(lambda: all(len(cluster.processes_on(node)) == 1 for node in NODES), 20)
    assert build.returncode and len(hosts(tmp_path)) == 6 and not list(project.out.glob("*"))
    cluster.call("scancel", "--user=root")


def test_a_lost_node_costs_a_retry(cluster, project, tmp_path):
    with start(project, CXX=held_compiler(tmp_path)) as build:
        wait_for(lambda: len(hosts(tmp_path)) == 6)
        cluster.kill("n2")
        (tmp_path / "hold").unlink()
        said = build.communicate(timeout=300)[1]
    cluster.start_node("n2")
    assert build.returncode == 0, said
    assert said.count("was lost") >= 2 and "of 8 files from ccache" in said


def test_the_cost_of_a_step(project):
    """Prints the seconds that a step adds, with one at a time and every object cached."""
    seconds = {}
    for workers in ("off", "off", SRUN):
        began = time.monotonic()
        result = project.build(f"-Ctorch.workers={workers}", "-Ctorch.jobs=1")
        seconds[workers] = time.monotonic() - began
    assert "8 of 8 files from ccache" in result.stderr
    print(f"a step adds {(seconds[SRUN] - seconds['off']) / 9:.2f} s", result.stderr[-300:])
