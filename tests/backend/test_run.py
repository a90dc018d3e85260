"""`run`: what the command sees, and torch's run-time compiles under it, with the real torch."""

import os
import signal
import subprocess
import sys
import time

import pytest

from backend.support import BACKEND, TOOLS, cli, environment

# A plain library, since a module with torch/extension.h takes half a minute to compile.
LOAD = """
import ctypes, os, sys
from torch.utils.cpp_extension import load
library = load("answer", ["answer.cpp"], is_python_module=False, **eval(sys.argv[1]))
path = next(line.split()[-1] for line in open("/proc/self/maps") if line.endswith("/answer.so\\n"))
print(ctypes.CDLL(path).answer(), os.stat(path).st_mtime_ns, path)
"""
ANSWER = """
#include <c10/macros/Macros.h>
#include "answer.h"
extern "C" int answer() { return ANSWER + _GLIBCXX_USE_CXX11_ABI; }
"""


class Job:
    """A script that compiles at run time, and a compiler that counts and can be held up."""

    def __init__(self, folder, target):
        self.folder, self.target = folder, target
        (folder / "answer.cpp").write_text(ANSWER)
        (folder / "answer.h").write_text("#define ANSWER 41\n")
        (folder / "g++").write_text(
            f'#!/bin/sh\ncase "$*" in *answer.cpp*) echo $$ >> {folder}/compiles\n'
            f"  while [ -e {folder}/hold ]; do sleep 0.05; done\n"
            f"  echo end >> {folder}/compiles;; esac\n"
            'exec c++ "$@"\n'
        )
        (folder / "g++").chmod(0o755)
        self.env = {
            "PYTHONPATH": BACKEND,
            "PATH": f"{TOOLS}:{os.environ['PATH']}",
            "CXX": folder / "g++",
            "CCACHE_DISABLE": "1",
            "TORCH_EXTENSIONS_DIR": folder / "modules",
            "TORCH_EXT_BUILD_CUDA": "off",
        }

    def start(self, stderr=None, **arguments):
        command = [sys.executable, "-m", "torch_ext_build", "run", "--", self.target.python]
        return subprocess.Popen(
            [*command, "-c", LOAD, repr(arguments)],
            env=environment(self.env),
            cwd=self.folder,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
        )

    def load(self, **arguments):
        return outcome(self.start(**arguments))

    def compiles(self):
        log = self.folder / "compiles"
        return (
            ["end" if w == "end" else "start" for w in log.read_text().split()]
            if log.exists()
            else []
        )

    def wait_for(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.05)


def outcome(process):
    output = process.communicate(timeout=180)[0]
    assert process.returncode == 0
    return output.split()


@pytest.fixture
def job(real_torch, tmp_path):
    return Job(tmp_path, real_torch)


def test_ranks_that_start_at_once_compile_once_and_follow_torchs_abi(job):
    ranks = [job.start(extra_cflags=["-D_GLIBCXX_USE_CXX11_ABI=0"]) for _ in range(3)]
    first, *others = map(outcome, ranks)
    assert first[0] == "42" and others == [first, first]
    assert job.compiles() == ["start", "end"]


def test_after_a_kill_the_next_run_waits_for_the_orphaned_compiler_and_builds_again(job):
    (job.folder / "hold").touch()
    victim = job.start()
    job.wait_for(job.compiles)
    victim.kill()
    victim.wait()
    with (log := job.folder / "log").open("w") as file:
        heir = job.start(stderr=file)
    job.wait_for(lambda: "waiting for another build" in log.read_text())
    time.sleep(1)
    (job.folder / "hold").unlink()
    assert outcome(heir)[0] == "42"
    assert job.compiles() == ["start", "end"] * 2


@pytest.mark.slow
@pytest.mark.parametrize("own_folder", [False, True])
def test_a_module_is_not_reused_for_another_build_of_torch(job, own_folder):
    # A torch of links, to which the test can add a library. Its path and version stay.
    installed = job.target.execute("import torch; print(torch.__path__[0])").stdout.strip()
    subprocess.run(["cp", "-rs", installed, job.target.site], check=True, timeout=120)
    arguments = {"build_directory": str(job.folder / "mine")} if own_folder else {}
    before = job.load(**arguments)
    (job.target.site / "torch/lib/libvendor.so").write_text("rebuilt")
    after = job.load(**arguments)
    assert after[1] != before[1] and (after[2] == before[2]) == own_folder
    assert job.compiles() == ["start", "end"] * 2


def run_with(target, *words, **how):
    return cli("run", target.setting, "--", *words, **how)


def test_words_the_status_and_signals_pass_through(venv, torches):
    torches.install(venv.site)
    words = ["--", "-C", "a b", "", "$HOME", "--help"]
    script = "import sys; print(sys.argv[1:], sys.prefix); sys.exit(7)"
    assert (
        run_with(venv, "python", "-c", script, *words, status=7).stdout == f"{words} {venv.root}\n"
    )
    run_with(venv, "sh", "-c", "kill -TERM $$", status=-signal.SIGTERM)
    run_with(venv, "sh", "-c", "kill -PIPE $$", status=-signal.SIGPIPE)


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [([], 2, "there is no command"), (["absent"], 127, "'absent'"), (["/"], 126, "denied")],
)
def test_a_command_that_cannot_run_gets_one_line(venv, torches, words, status, message):
    torches.install(venv.site)
    (line,) = run_with(venv, *words, status=status).stderr.splitlines()
    assert message in line


@pytest.mark.parametrize(
    "start",
    ["#!{}\n", "#!/bin/sh\n'''exec' \"{}\" \"$0\" \"$@\"\n' '''\n"],
    ids=["plain", "wrapped"],
)
def test_the_plan_is_for_the_torch_of_the_commands_own_interpreter(venv, torches, tmp_path, start):
    root = torches.install(venv.site, abi=0)
    script = tmp_path / "launcher"
    compile_it = f"c++ -I{root}/include -dM -E -x c++ /dev/null -include string | grep CXX11_ABI"
    script.write_text(f"{start.format(venv.python)}import os; os.system({compile_it!r})")
    script.chmod(0o755)
    assert "#define _GLIBCXX_USE_CXX11_ABI 0\n" in cli("run", "--", script).stdout


def test_a_cuda_source_under_a_cpu_torch_says_why_it_cannot_be_compiled(job):
    script = "from torch.utils.cpp_extension import load_inline; load_inline('k', '', 'int x;')"
    error = run_with(job.target, "python", "-c", script, env=job.env, status=1).stderr
    assert "k needs CUDA, but" in error.splitlines()[-1]


def test_plan_takes_a_folder(venv, torches, tmp_path):
    torches.install(venv.site)
    (tmp_path / "pyproject.toml").write_text("[tool.torch-ext-build]\njobs = 37\n")
    assert '"jobs": 37' in cli("plan", tmp_path, "--json", venv.setting).stdout
    assert "is not a folder" in cli("plan", tmp_path / "absent", status=2).stderr


def test_a_script_without_a_first_line_runs_as_in_a_shell(tiny, tmp_path):
    (script := tmp_path / "job").write_text("exit $1")
    script.chmod(0o755)
    cli("run", tiny.target.setting, "--", script, "7", status=7)


def test_run_works_inside_run(real_torch):
    inner = [sys.executable, "-m", "torch_ext_build", "run", "--", real_torch.python]
    code = "import os, torch.utils.cpp_extension; print(os.environ['PATH'].count('/launchers/'))"
    assert cli("run", "--", *inner, "-c", code).stdout == "1\n"
