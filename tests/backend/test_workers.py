"""The `workers` setting, with scripts as the prefix. tests/slurm has the real Slurm."""

import shutil

import pytest

from backend.standins import write_script
from backend.support import only
from support.programs import needs

# Like ssh, it passes on no variable and no folder, and the words go through a shell.
LIKE_SSH = 'echo "$SLURM_JOB_ID $1" >> {log}; cd /; exec env -i PATH=/usr/bin:/bin sh -c "$*"'


@pytest.fixture
def tiny(tiny, tmp_path):
    tiny.env = {**tiny.env, "CCACHE_DIR": tmp_path / "ccache", "SOURCE_DATE_EPOCH": "1700000000"}
    return tiny.write()


def workers(tmp_path, script):
    return f"-Ctorch.workers={write_script(tmp_path / 'prefix', script)}"


@needs("ccache")
def test_the_wheel_equals_a_local_one_and_shares_its_objects(tiny, tmp_path):
    setting = workers(tmp_path, LIKE_SSH.format(log=tmp_path / "log"))
    assert "on workers), " in tiny.build(setting).stderr
    assert len((tmp_path / "log").read_text().splitlines()) == 2  # the check, and one compile
    remote = only(tiny.out, "*.whl").read_bytes()
    assert "1 of 1 file from ccache" in tiny.build().stderr
    tiny.build(env={"CCACHE_DISABLE": "1"})
    assert only(tiny.out, "*.whl").read_bytes() == remote


@pytest.mark.slow
@pytest.mark.parametrize("command", ["install", "wheel"])
def test_the_prefix_gets_the_jobs_variables_and_the_wheel_is_not_cached(stack, tmp_path, command):
    stack.sdist("ops", setup="assert 'slurm_job_id'.upper() not in os.environ")
    prefix = write_script(tmp_path / "a prefix", LIKE_SSH.format(log=tmp_path / "log"))
    (stack.root / "pyproject.toml").write_text(f"[tool.torch-ext-build]\nworkers = ['{prefix}']")
    stack.command(command, "ops==1.0", env={"SLURM_JOB_ID": "7"})
    assert [line.split()[0] for line in (tmp_path / "log").read_text().splitlines()] == ["7", "7"]
    assert not list(stack.cache.glob("*/wheels/*/*")) + list(stack.cache.glob("*/builds/*"))


def test_a_lost_worker_is_tried_again_and_a_failed_compile_is_not(tiny, tmp_path):
    lost = f'[ "$1" = /bin/sh ] || ! mkdir {tmp_path}/once 2>/dev/null || exit 0; exec "$@"'
    assert "was lost" in tiny.install(workers(tmp_path, lost)).stderr
    assert tiny.value("tiny._C.standard") == "20"
    only(tiny.out, "*.whl").unlink()
    gone = '[ "$1" = /bin/sh ] && exec "$@"; echo node down >&2; exit 1'
    assert "3 workers in turn gave no answer (node down) for m.cpp" in tiny.failure(
        workers(tmp_path, gone)
    )
    tiny.write(files={"m.cpp": "int x = y;"})
    assert "m.cpp:1:9: error" in tiny.failure(
        workers(tmp_path, LIKE_SSH.format(log=tmp_path / "n"))
    )
    assert len((tmp_path / "n").read_text().splitlines()) == 2


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ('"$@"; "$@"', "runs each command 2 times. Add --ntasks=1"),
        ("echo invalid partition >&2; exit 1", "(invalid partition)"),
        ('grep -v site-packages/torch "$2" | sh', "the workers cannot see:\n  torch, /"),
        ('"$1" "/elsewhere$2"', "Name a shared folder in -C torch.cache-dir"),
    ],
)
def test_a_prefix_that_cannot_work_is_found_before_the_build(tiny, tmp_path, script, cause):
    assert cause in tiny.failure(workers(tmp_path, script))
    assert not list(tiny.root.glob("build/temp*"))


def test_off_undoes_the_setting(tiny):
    env = {"TORCH_EXT_BUILD_WORKERS": "no-such-srun -n1"}
    assert "no-such-srun, of the `workers` setting, was not found" in tiny.failure(env=env)
    tiny.build("-Ctorch.workers=off", env=env)


def test_a_probe_that_fails_only_on_a_worker_fails_the_build(tiny, tmp_path):
    probe = "subprocess.call([os.environ['CXX'], '-c', 'probe.cpp', '-o', 'probe.o'])"
    tiny.write(probe, {"probe.cpp": f'#include "{tmp_path}/feature.h"'})
    (tmp_path / "feature.h").touch()
    lacks = f'cd {tmp_path}; mv feature.h away; "$@"; mv away feature.h'
    assert "feature.h, for probe.cpp. Install it there" in tiny.failure(workers(tmp_path, lacks))
    busy = '! grep -qs probe.cpp "$3/job" && exec "$@"'
    assert "no answer (status 1) for probe.cpp" in tiny.failure(workers(tmp_path, busy))


def test_no_secret_is_written_and_a_prefix_may_be_relative_and_label_its_lines(tiny, tmp_path):
    write_script(tmp_path / "pre", f'cat "$3/job" >> {tmp_path}/jobs; "$@" | sed "s/.*/0: &\\r/"')
    tiny.build("-Ctorch.workers=./pre", env={"HF_TOKEN": "hunter2"}, cwd=tmp_path)
    assert "m.cpp" in (jobs := (tmp_path / "jobs").read_text()) and "hunter2" not in jobs


def test_the_workers_of_an_sdists_author_are_not_used(stack):
    folder = stack.project("ops", folder="ops-1.0")
    (folder / "pyproject.toml").write_text("[tool.torch-ext-build]\nworkers = 'false'")
    stack.install(shutil.make_archive(str(folder), "gztar", stack.root, folder.name))
    assert stack.value("ops") == 0
