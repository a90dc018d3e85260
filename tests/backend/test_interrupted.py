"""After a signal, a full disk or a second build, there is a good wheel or a clear error."""

import functools
import os
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

from backend.standins import write_script
from backend.support import BACKEND, environment, only, run


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def start(tiny, tmp_path):
    """Starts a build whose link leaves half a module, and then waits for the file `gate`."""
    linker = f"""for word in "$@"; do [ "$last" = -o ] && out=$word; last=$word; done
case $out in *.so) if [ ! -e {tmp_path}/gate ]; then
  mktemp; echo half > "$out"; touch {tmp_path}/linker.$$
  while [ ! -e {tmp_path}/gate ]; do sleep 0.02; done
fi;; esac
exec {shutil.which("g++")} "$@\""""
    (tmp_path / "tmp").mkdir()
    variables = {"CXX": write_script(tmp_path / "g++", linker), "TMPDIR": tmp_path / "tmp"}
    env = environment({**tiny.write().env, **variables, "PYTHONPATH": BACKEND})
    started = []

    def start_build():
        command = [sys.executable, "-m", "torch_ext_build", *tiny.arguments()]
        with (tmp_path / f"log{len(started)}").open("w") as log:
            # A shell starts a background job with SIGINT ignored.
            listen = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
            process = subprocess.Popen(command, env=env, stdout=log, stderr=log, preexec_fn=listen)
        started.append(process)
        wait_for(lambda: any(tmp_path.glob("linker.*")))
        return started[-1]

    yield start_build
    (tmp_path / "gate").touch()
    for process in started:
        process.wait(120)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_a_signal_ends_the_compilers_and_leaves_nothing(start, tiny, tmp_path, number, status):
    build = start()
    build.send_signal(number)
    assert build.wait(60) == status
    assert not is_running(int(only(tmp_path, "linker.*").suffix[1:]))
    assert [*(tmp_path / "tmp").iterdir(), *tiny.out.iterdir(), *tiny.root.glob(".*")] == []


def test_a_kill_ends_the_compilers_and_the_next_build_trusts_nothing_half_made(
    start, tiny, tmp_path
):
    build = start()
    build.kill()
    build.wait(60)
    wait_for(lambda: not is_running(int(only(tmp_path, "linker.*").suffix[1:])))
    assert not list(tiny.out.glob("*.whl"))
    (tmp_path / "gate").touch()
    assert start().wait(120) == 0
    assert only(tiny.out, "*").suffix == ".whl"
    tiny.install(env={"CXX": tmp_path / "g++"})
    assert tiny.value("tiny._C.standard") == "20"


def test_a_second_build_in_the_folder_waits_for_the_first(start, tiny, tmp_path):
    builds = [start(), start()]
    wait_for(lambda: "waiting for another build" in (tmp_path / "log1").read_text())
    assert len(list(tmp_path.glob("linker.*"))) == 1
    (tmp_path / "gate").touch()
    assert [build.wait(120) for build in builds] == [0, 0]
    run(sys.executable, "-m", "zipfile", "-t", only(tiny.out, "*"))


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting a small disk needs root")
@pytest.mark.parametrize("full", ["out", "tmp"])
def test_a_full_disk_is_named_and_leaves_no_wheel(tiny, tmp_path, full):
    (tmp_path / full).mkdir()
    tiny.write("options['package_data'] = {'': ['*.bin']}")
    (tiny.root / "tiny/data.bin").write_bytes(os.urandom(1 << 20))
    script = f'mount -t tmpfs -o size=512k small {full} && "$@"; echo "status $?"; ls -A out'
    command = ("unshare", "-m", "sh", "-c", script, "sh", sys.executable, "-m", "torch_ext_build")
    env = {**tiny.env, "PYTHONPATH": BACKEND, "TMPDIR": tmp_path / "tmp"}
    result = run(*command, *tiny.arguments(), env=env, cwd=tmp_path)
    assert result.stdout == "status 2\n"
    assert "Traceback" not in result.stderr
    message = result.stderr.partition("torch-ext-build: error: ")[2]
    assert " is full" in message
    assert str(tmp_path / full) in message
