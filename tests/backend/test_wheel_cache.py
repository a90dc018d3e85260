"""The cache gives a wheel only if a build would give the same."""

import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from backend.stacks import rows, write
from backend.standins import write_script
from backend.support import BACKEND, append, cli, edit, environment, only
from torch_ext_build.install.sources.source_tree import SourceTree


def result_of(stack, source, *options, **how):
    """Return whether a source is built or reused for a target that lacks it."""
    for info in stack.target.site.glob("ops-*.dist-info"):
        shutil.rmtree(info)
    return rows(stack.install(source, *options, **how))["ops"]


def test_what_a_build_reads_is_in_the_key_and_nothing_else(stack, torches):
    setup = """
        subprocess.run(["true"], env={**os.environ.copy(), **os.environ})
        os.getenv("".join(["COM", "PUTED"]).lower())
        [name for name in os.environ if name.startswith("OPS_")]
        """
    project = stack.project("ops", setup=setup)
    write(project, {"tools/CMakeLists.txt": "message($ENV{OF_CMAKE})"})
    assert result_of(stack, project) == "built"
    unrelated = {"SLURM_JOB_ID": "1", "MAX_JOBS": "1", "TERM": "dumb"}
    assert result_of(stack, project, env=unrelated) == "reused"

    def action(*options, **env):
        shutil.rmtree(next(stack.target.site.glob("ops-*.dist-info"), ""), ignore_errors=True)
        return rows(stack.install(project, "--dry-run", *options, env=env))["ops"]

    compiler = write_script(stack.root / "c++", '[ "$1" = --version ] && echo 99 || exec c++ "$@"')
    for name in ("TINY_VALUE", "computed", "OPS_FAST", "OF_CMAKE", "LDFLAGS"):
        assert action(**{name: "1"}) == "build", name
    assert action(CXX=compiler) == action("-Ctorch.guard=false") == action("-Cx=y") == "build"
    assert action() == "reuse"
    torches.install(stack.target.site, abi=0, standard=20, commit="a vendor's")
    assert action() == "build"


def test_an_installed_package_is_rebuilt_when_its_source_or_a_given_variable_changes(stack):
    setup = """
        open("generated.txt", "w").write(str(os.getpid()))
        from setuptools.command.build_ext import build_ext
        from os.path import getmtime as date
        class ByDate(build_ext):  # as ninja goes
            def build_extension(self, ext):
                compile_one = self.compiler._compile
                def by_date(made, source, *rest):
                    flags = f"{made}.{os.environ['TINY_VALUE']}"
                    if not os.path.exists(flags) or date(made) < date(source):
                        compile_one(made, source, *rest), open(flags, "w")
                self.compiler._compile = by_date
                super().build_extension(ext)
        options["cmdclass"] = {"build_ext": ByDate}
        """
    project = stack.project("ops", setup=setup)
    stack.install(project, env={"TINY_VALUE": "1"})
    assert rows(stack.install(project)) == {"ops": "kept"} and stack.value("ops") == 1
    assert "another TINY_VALUE" in stack.install(project, env={"TINY_VALUE": "2"}).stdout
    assert stack.value("ops") == 2
    before = (project / "m.cpp").stat()
    edit(project / "m.cpp", ", VALUE)", ", 12345)")  # of the same size and date
    os.utime(project / "m.cpp", ns=(before.st_atime_ns, before.st_mtime_ns))
    stack.install(project)
    assert stack.value("ops") == 12345
    edit(project / "m.cpp", ", 12345)", ", VALUE)")
    stack.install(project)
    assert stack.value("ops") == 2


@pytest.mark.parametrize("way", ["-I", "include", "include further", "open", "import"])
def test_files_beside_the_project_count(stack, way):
    uses = {
        "-I": "ext.include_dirs.append('../shared'); ext.extra_compile_args = ['-include', 'v.py']",
        "include": "",
        "include further": "",
        "open": "ext.define_macros = [('VALUE', open('../shared/v.py').read().split()[-1])]",
        "import": "sys.path.append('../shared'); import v; ext.define_macros = [('VALUE', v.n)]",
    }
    project = stack.project("ops", setup=uses[way])
    if way.startswith("include"):
        write(stack.root, {"src/near/n.h": '#include "../shared/v.py"'})
        header = "../shared/v.py" if way == "include" else "../near/n.h"
        edit(project / "m.cpp", "PyMODINIT", f'#include "{header}"\nPyMODINIT')
    text = "n = %d" if way in ("open", "import") else "#undef VALUE\n#define VALUE %d"
    for value in (1, 22):
        write(stack.root, {"src/shared/v.py": text % value})
        stack.install(project)
        assert stack.value("ops") == value
    assert rows(stack.install(project)) == {"ops": "kept"}


def test_build_folders_are_no_source_unless_they_hold_it(tmp_path):
    own = ["setup.py", "build/helper.sh", "csrc/CMakeCache.txt", "csrc/CMakeLists.txt", "csrc/a.c"]
    made = ["build/temp.x/a.o", "out/CMakeCache.txt", "csrc/CMakeFiles/a.o", "env/pyvenv.cfg"]
    write(tmp_path, dict.fromkeys([*own, *made], ""))
    assert list(SourceTree.read(tmp_path).files) == own


def test_a_source_that_changes_during_its_build_is_not_cached(stack):
    meddle = "if 'bdist_wheel' in sys.argv: open('m.cpp', 'a').write('//')"
    stack.install(stack.project("ops", setup=meddle))
    assert not list(stack.cache.glob("*/wheels/*/*/*.whl"))


def test_two_commands_build_once_and_a_killed_one_leaves_nothing_in_the_way(stack):
    gate = stack.root / "gate"
    wait = f"""
        import time
        if "bdist_wheel" in sys.argv and not os.path.exists("{gate}"):
            open("{gate}", "w").close(), time.sleep(60)
        """
    stack.sdist("ops", setup=wait)
    words = ["install", "ops==1.0", "--no-isolation", stack.target.setting]
    env = environment({**stack.env, "PYTHONPATH": BACKEND})
    with subprocess.Popen([sys.executable, "-m", "torch_ext_build", *words], env=env) as process:
        while not gate.exists():
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(signal.SIGKILL)
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda _: stack.install("ops==1.0"), range(2)))
    assert stack.builds() == ["ops"] and stack.value("ops") == 0


def test_a_damaged_entry_or_an_unusable_cache_costs_only_a_build(stack):
    stack.sdist("ops")
    stack.install("ops==1.0")
    append(only(stack.cache, "v1/wheels/*/*/*.whl"), "rot")
    assert result_of(stack, "ops==1.0") == "built"
    only(stack.cache, "v1/wheels/*/*/entry.json").write_text("[")
    assert result_of(stack, "ops==1.0") == "built"
    assert result_of(stack, "ops==1.0") == "reused"
    assert result_of(stack, "ops==1.0", "-Ctorch.cache-dir=/proc/none") == "built"


def test_the_cache_command_shows_and_prunes(stack):
    def cache(*words):
        return cli("cache", *words, env=stack.env).stdout

    assert cache("dir") == f"{stack.cache}\n" and "wheels     0" in cache("info")
    stack.sdist("ops")
    stack.install("ops==1.0")
    assert cache("prune").startswith("removed 0 ") and "wheels     1" in cache("info")
    for path in stack.cache.rglob("*"):
        os.utime(path, (0, 0), follow_symlinks=False)
    assert result_of(stack, "ops==1.0") == "reused"  # which counts as a use
    cache("prune")
    assert "wheels     1" in cache("info") and not list(stack.cache.glob("v1/launchers/*"))
    cache("prune", "--days", "0")
    assert not list(stack.cache.glob("v1/wheels/*")) and stack.value("ops") == 0


def test_a_project_on_our_own_backend_reports_what_it_reads(stack):
    project = stack.project("ops", setup="os.getenv('lower' + 'case')")
    backend = '[build-system]\nrequires = []\nbuild-backend = "torch_ext_build.setuptools"'
    stack.install(write(project, {"pyproject.toml": backend}))
    assert "another lowercase" in stack.install(project, "--dry-run", env={"lowercase": "1"}).stdout
