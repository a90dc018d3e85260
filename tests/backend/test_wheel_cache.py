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
from backend.support import BACKEND, Venv, append, cli, environment, only, run
from backend.wheelhouse import link_packages


def uninstall(stack):
    for folder in stack.target.site.glob("ops*"):
        shutil.rmtree(folder)


def result_of(stack, source, *options, **how):
    """Return whether a source is built or reused for a target that lacks it."""
    uninstall(stack)
    return rows(stack.install(source, *options, **how))["ops"]


def forecast(stack, *options, **env):
    """Return what a dry run says of ops, for a target that lacks it."""
    uninstall(stack)
    return stack.install("ops==1.0", "--dry-run", *options, env=env).stdout


@pytest.mark.slow
def test_a_variable_is_hashed_or_the_build_does_not_get_it(stack):
    # No scan of this file can tell which variables it reads.
    setup = """
        seen = {name[::-1]: value for name, value in os.environ.copy().items()}
        ext.define_macros = [("VALUE", seen["elit"] + seen.get("di_boj_mruls".upper(), ""))]
        """
    stack.sdist("ops", setup=setup)
    assert result_of(stack, "ops==1.0", env={"SLURM_JOB_ID": "7", "tile": "1"}) == "built"
    assert stack.value("ops") == 1
    unhashed = {"SLURM_JOB_ID": "8", "MAX_JOBS": "1", "TERM": "dumb", "HF_TOKEN": "x"}
    assert result_of(stack, "ops==1.0", env={**unhashed, "tile": "1"}) == "reused"
    log = stack.command("wheel", "ops==1.0", "-v", env={"tile": "2"}).stderr
    assert "the cached build had another variable tile" in log
    assert result_of(stack, "ops==1.0", env={"tile": "2"}) == "reused" and stack.value("ops") == 2


def test_noise_that_the_build_files_name_is_passed_on_and_hashed(stack):
    stack.sdist("ops", setup="ext.define_macros = [('VALUE', os.environ['CI_PIPELINE_ID'])]")
    for value in (1, 2):
        stack.install("ops==1.0", env={"CI_PIPELINE_ID": value})
        assert stack.value("ops") == value


def test_a_miss_names_its_cause(stack, torches):
    stack.sdist("ops")
    stack.install("ops==1.0")
    compiler = write_script(stack.root / "c++", 'exec c++ "$@"')
    assert "another C++ compiler" in forecast(stack, CXX=compiler)
    assert "another setting guard" in forecast(stack, "-Ctorch.guard=false")
    assert "--rebuild asks for it" in forecast(stack, "--rebuild")
    assert "from the cache" in forecast(stack, "-Ctorch.guard=true")
    (loose := stack.target.site / "fast_kernels.py").touch()
    assert "another modules outside any package" in forecast(stack)
    loose.unlink()
    stack.target.pip("install", stack.pure_wheel("fast-kernels"))
    assert "another package fast-kernels" in forecast(stack)
    torches.install(stack.target.site, abi=0, standard=20, commit="a vendor's")
    assert "another torch" in forecast(stack)


def test_rebuild_builds_only_the_named_sources(stack):
    stack.sdist("base"), stack.sdist("ops", "base")
    stack.install("ops==1.0")
    stack.builds()
    assert rows(stack.install("ops==1.0", "--rebuild")) == {"ops": "built"}
    assert stack.builds() == ["ops"]


def test_rebuild_drops_the_wheel_that_it_replaces(stack):
    stack.sdist("ops", setup=f"ext.define_macros = [('VALUE', open('{stack.root}/value').read())]")
    for value in "12":
        write(stack.root, {"value": value})
        stack.install("ops==1.0", "--rebuild")
    assert only(stack.cache, "v2-*/wheels/*/*/*.whl")
    assert result_of(stack, "ops==1.0") == "reused" and stack.value("ops") == 2


@pytest.mark.slow
@pytest.mark.parametrize("way", ["link", "response file", "linker script", "prefix", "bypass"])
def test_an_outside_input_counts_however_it_is_reached(stack, way):
    sdk = stack.root / "sdk"
    setups = {
        "link": f"ext.extra_compile_args = ['-include', '{sdk}/now/value.h']",
        "response file": f"ext.extra_compile_args = ['@{sdk}/flags']",
        "linker script": f"ext.extra_link_args = ['-Wl,--version-script,{sdk}/symbols']",
        "prefix": "",
        "bypass": f"""
            subprocess.run(["{shutil.which("cc")}", "-c", "{sdk}/a.c"], check=True)
            ext.extra_objects = ["a.o"]
            """,
    }
    stack.sdist("ops", setup=setups[way])
    write(sdk, {"1/value.h": "", "2/value.h": "int other;", "lib/cmake/A/a": ""})
    for value in "12":
        (sdk / "now").unlink(missing_ok=True)
        (sdk / "now").symlink_to(value)
        texts = {"flags": f"-DN={value}", "symbols": f"V{value} {{}};", "a.c": f"int a{value};"}
        write(sdk, {**texts, f"lib/cmake/A/{value}": ""})
        env = {"CMAKE_PREFIX_PATH": sdk} if way == "prefix" else {}
        assert result_of(stack, "ops==1.0", env=env) == "built"
    assert result_of(stack, "ops==1.0", env=env) == ("built" if way == "bypass" else "reused")


@pytest.mark.slow
def test_a_wheel_serves_another_venv_unless_that_has_another_header(stack, torches, tmp_path):
    setup = """
        ext.include_dirs.append(sys.prefix + "/include")
        ext.extra_compile_args = ["-include", "value.h"]
        """
    stack.sdist("ops", setup=setup)
    for name, value, expected in (("a", 1, "built"), ("b", 1, "reused"), ("c", 2, "built")):
        stack.target = Venv.create(tmp_path / name)
        torches.install(stack.target.site, abi=0, standard=20)
        link_packages(stack.target, "pip", "setuptools", "packaging")
        write(stack.target.root, {"include/value.h": f"#undef VALUE\n#define VALUE {value}"})
        assert result_of(stack, "ops==1.0") == expected and stack.value("ops") == value


@pytest.mark.slow
def test_a_folder_always_goes_to_its_build_system(stack):
    setup = "ext.define_macros = [('VALUE', subprocess.getoutput('sh build/scripts/value'))]"
    project = stack.project("ops", setup=setup)
    for value in (1, 2):
        stack.install(write(project, {"build/scripts/value": f"echo {value}"}))
        assert stack.value("ops") == value
    assert "a folder always goes to its build system" in stack.install(project, "--dry-run").stdout
    assert not list(stack.cache.glob("*/wheels/*/*/*.whl"))
    stack.install("-e", project)
    write(project, {"ops/__init__.py": "print('edited')"})
    assert stack.target.execute("import ops").stdout == "edited\n"


def test_no_object_of_an_earlier_build_is_left_for_a_tool_that_goes_by_dates(stack):
    setup = """
        from setuptools.command.build_ext import build_ext
        from os.path import exists, getmtime
        class ByDate(build_ext):  # as ninja goes
            def build_extension(self, ext):
                compile_one = self.compiler._compile
                def by_date(made, source, *rest):
                    if not exists(made) or getmtime(made) < getmtime(source):
                        compile_one(made, source, *rest)
                self.compiler._compile = by_date
                super().build_extension(ext)
        options["cmdclass"] = {"build_ext": ByDate}
        ext.extra_compile_args = ["-include", "../value.h"]
        """
    project = stack.project("ops", setup=setup)
    for value in (1, 2):
        write(project.parent, {"value.h": f"#undef VALUE\n#define VALUE {value}"})
        os.utime(project.parent / "value.h", (0, 0))
        stack.install(project)
        assert stack.value("ops") == value


@pytest.mark.slow
def test_an_outside_header_that_changes_during_the_build_keeps_the_wheel_out(stack):
    header = write(stack.root, {"value.h": "#undef VALUE\n#define VALUE 1\n"}) / "value.h"
    setup = f"""
        import atexit
        ext.extra_compile_args = ["-include", "{header}"]
        if "bdist_wheel" in sys.argv:
            atexit.register(lambda: open("{header}", "w").write("#undef VALUE\\n#define VALUE 2"))
        """
    stack.sdist("ops", setup=setup)
    for value in (1, 2):
        assert result_of(stack, "ops==1.0") == "built" and stack.value("ops") == value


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


@pytest.mark.slow
def test_a_damaged_entry_or_an_unusable_cache_costs_only_a_build(stack):
    stack.sdist("ops")
    stack.install("ops==1.0")
    append(only(stack.cache, "v2-*/wheels/*/*/*.whl"), "rot")
    assert result_of(stack, "ops==1.0") == "built"
    only(stack.cache, "v2-*/wheels/*/*/entry.json").write_text("[")
    assert result_of(stack, "ops==1.0") == "built"
    assert result_of(stack, "ops==1.0") == "reused"
    assert result_of(stack, "ops==1.0", "-Ctorch.cache-dir=/proc/none") == "built"


@pytest.mark.slow
@pytest.mark.parametrize("harm", ["emptied", "purged"])
def test_a_cache_whose_files_are_lost_costs_only_a_build(stack, harm):
    stack.sdist("ops")
    stack.install("ops==1.0", env={"TINY_VALUE": "3"})
    for path in [path for path in stack.cache.rglob("*") if path.is_file()]:
        path.write_bytes(b"") if harm == "emptied" else path.unlink()
    for expected in ("built", "reused"):
        assert result_of(stack, "ops==1.0", env={"TINY_VALUE": "3"}) == expected
        assert stack.value("ops") == 3


def test_a_full_cache_costs_only_a_build(stack):
    if run("unshare", "--mount", "true", status=(0, 1)).status:
        pytest.skip("needs a mount namespace")
    stack.sdist("ops"), stack.cache.mkdir()
    fill = 'mount -t tmpfs -o size=64k none "$0" && { cat /dev/zero > "$0/fill"; exec "$@"; }'
    command = [sys.executable, "-m", "torch_ext_build", "install", "ops==1.0", "--no-isolation"]
    env = {**stack.env, "PYTHONPATH": BACKEND, "TINY_VALUE": "3"}
    run(
        "unshare", "--mount", "sh", "-c", fill, stack.cache, *command, stack.target.setting, env=env
    )
    assert stack.value("ops") == 3


def test_a_cache_with_a_space_in_its_path_hits(stack):
    stack.sdist("ops")
    stack.env["TORCH_EXT_BUILD_CACHE_DIR"] = stack.root / "Ann Lee/cache"
    assert [result_of(stack, "ops==1.0") for _ in range(2)] == ["built", "reused"]


@pytest.mark.slow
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
    assert "wheels     1" in cache("info")
    cache("prune", "--days", "0")
    assert not list(stack.cache.glob("v2-*/wheels/*")) and stack.value("ops") == 0


@pytest.mark.slow
def test_a_project_on_our_own_backend_reports_its_outside_files(stack):
    header = stack.root / "value.h"
    backend = '[build-system]\nrequires = []\nbuild-backend = "torch_ext_build.setuptools"'
    write(stack.root, {"src/ops-1.0/pyproject.toml": backend})
    stack.sdist("ops", setup=f"ext.extra_compile_args = ['-include', '{header}']")
    for value in (1, 2):
        header.write_text(f"#undef VALUE\n#define VALUE {value}")
        assert result_of(stack, "ops==1.0") == "built" and stack.value("ops") == value
    assert result_of(stack, "ops==1.0") == "reused"
