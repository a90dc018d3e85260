"""`install`, with a stand-in torch, and the real pip, git and compiler."""

import os
import pty
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from backend.stacks import commit, git, rows, serving, write
from backend.standins import compile_library
from backend.support import BACKEND, append, edit, environment, only


def test_a_stack_is_built_in_order_installed_and_then_left_alone(stack):
    stack.pure_wheel("plain")
    stack.sdist("base", "plain", "torch>=2")
    top = stack.project("top", "base", setup="import base._C, plain")
    write(top, {"pyproject.toml": '[build-system]\nrequires = ["setuptools", "torch"]'})
    repository = stack.project("third", "top")
    revision = commit(repository)
    sources = [f"git+{repository.as_uri()}@main", top, "base==1.0"]
    # A source whose setup.py needs another can be read only once that one has been built.
    result = stack.install(*sources, isolated=True)
    assert stack.builds() == ["base", "top", "third"]
    assert rows(result) == {"base": "built", "top": "built", "third": "built"}
    assert stack.versions() == {
        **dict.fromkeys(("plain", "base", "top", "third"), "1.0"),
        "torch": "2.8.0",
    }
    assert stack.value("third") == 0
    assert (stack.origin("base"), stack.origin("top")["url"]) == (None, top.as_uri())
    assert stack.origin("third")["vcs_info"]["commit_id"] == revision
    assert "m.cpp" not in result.text

    again = stack.install(sources[0], sources[2])
    assert set(rows(again).values()) == {"kept"} and "reading" not in again.stderr
    stack.target.pip("uninstall", "--yes", "base", "top", "third", "plain")
    assert stack.versions() == {"torch": "2.8.0"}
    stack.install(*sources, isolated=True)
    assert stack.builds() == ["top"] and stack.value("third") == 0


def test_a_dry_run_says_what_and_why_and_changes_nothing(stack):
    stack.pure_wheel("plain")
    stack.sdist("base", "plain")
    result = stack.install("base>=1", "--dry-run")
    assert rows(result) == {"plain": "download", "base": "build"}
    assert "index   no wheel for this torch" in result.stdout
    assert stack.builds() == [] and stack.versions() == {"torch": "2.8.0"}


@pytest.mark.slow
def test_one_failure_hides_no_other_and_a_second_run_does_what_is_left(stack):
    good, bad = stack.sdist("good"), stack.project("bad")
    append(bad / "m.cpp", "int broken = undeclared;")
    unread = stack.project("unread", setup="raise ValueError('set the DIAL')")
    result = stack.install(bad, unread, "absent==1", good, status=2)
    assert "'undeclared' was not declared" in re.sub("[\u2018\u2019]", "'", result.stdout)
    assert "set the DIAL" in result.stdout and "no index has absent==1" in result.stdout
    assert sorted(rows(result).values()) == ["FAILED", "FAILED", "FAILED", "built"]
    logs = [Path(path).read_text() for path in re.findall(r"The log is (.*)", result.stdout)]
    assert "m.cpp" in logs[0] and "DIAL" in logs[1]
    assert stack.versions() == {"torch": "2.8.0"}

    edit(bad / "m.cpp", "undeclared", "0")
    stack.builds()
    assert rows(stack.install(bad, good)) == {"bad": "built", "good": "reused"}
    assert stack.builds() == ["bad"]


@pytest.mark.parametrize(
    ("wanted", "sides"),
    [
        ("needy==1.0", ["needy 1.0 depends on torch>=2.9", "the target has torch 2.8.0"]),
        ("deep==1.0", ["needy 1.0 depends on torch>=2.9", "the target has torch 2.8.0"]),
        ("old==1.0", ["old 1.0 depends on helper<2", "the target's torch needs helper>=2"]),
        ("torch==2.9.0", ["you ask for torch==2.9.0", "the target has torch 2.8.0"]),
        ("blas==1.0", ["depends on nvidia-cublas-cu12>=13", "has nvidia-cublas-cu12 12.0"]),
        (
            "nvidia-cublas-cu13==13",
            ["overwrite nvidia/lib/libcublas.so", "nvidia-cublas-cu12 12.0"],
        ),
    ],
)
def test_torch_and_its_libraries_never_change(stack, wanted, sides):
    library = ["nvidia/lib/libcublas.so"]
    stack.target.pip(
        "install", stack.pure_wheel("nvidia-cublas-cu12", version="12.0", files=library)
    )
    stack.pure_wheel("nvidia-cublas-cu12", version="13", files=library)
    stack.pure_wheel("nvidia-cublas-cu13", version="13", files=library)
    stack.pure_wheel("torch", version="2.9.0")
    stack.pure_wheel("blas", "nvidia-cublas-cu12>=13")
    stack.pure_wheel("deep", "needy")
    stack.pure_wheel("old", "helper<2"), stack.pure_wheel("helper")
    stack.target.pip("install", stack.pure_wheel("helper", version="2"))
    with only(stack.target.site, "torch-*/METADATA").open("a") as metadata:
        metadata.write("Requires-Dist: helper>=2\n")
    stack.env["PIP_CONSTRAINT"] = write(stack.root, {"own.txt": "torch<3"}) / "own.txt"
    stack.sdist("needy", "torch>=2.9")
    before = stack.versions()
    message = stack.install(stack.project("other"), wanted, status=2).stderr.splitlines()[-1]
    assert all(side in message for side in sides), message
    assert stack.versions() == before and stack.builds() == []


def test_an_older_release_that_accepts_this_torch_is_taken(stack):
    stack.sdist("ops", "torch>=2.9", version="2.0")
    stack.sdist("ops", "torch>=2.4", version="1.0")
    stack.install("ops>=1")
    assert stack.versions()["ops"] == "1.0"


@pytest.mark.slow
def test_a_published_wheel_is_taken_only_if_it_fits(stack, torches):
    stack.sdist("ops")
    stack.command("wheel", "src/ops-1.0", "-o", stack.index, env={"TINY_VALUE": "7"})
    assert rows(stack.install("ops==1.0")) == {"ops": "reused"} and stack.value("ops") == 7

    torches.install(stack.target.site, "2.9.0", abi=1)
    assert "the published wheel does not fit" in stack.install("ops==1.0", "--dry-run").stdout
    assert rows(stack.install("ops==1.0")) == {"ops": "built"} and stack.value("ops") == 0

    torches.install(stack.target.site, "2.10.0", abi=1)
    only(stack.index, "*.tar.gz").unlink()
    assert "no index has an sdist" in stack.install("ops==1.0", status=2).stdout


@pytest.mark.slow
def test_a_repository_comes_with_its_submodules_and_history(stack):
    inner = write(stack.root / "inner", {"value.h": "#undef VALUE\n#define VALUE 5"})
    commit(inner)
    describe = (
        "options['version'] = subprocess.getoutput('git describe --tags').replace('-', '+', 1)"
    )
    project = stack.project("ops", setup=describe, folder="mono repo/python")
    edit(project / "m.cpp", "PyMODINIT", '#include "../inner/value.h"\nPyMODINIT')
    repository = project.parent
    commit(repository)
    git(repository, "submodule", "add", inner, "inner")
    commit(repository)
    git(repository, "tag", "--annotate", "--message=release", "3.1")
    url = f"git+{repository.as_uri()}@REF#subdirectory=python"
    stack.install(url.replace("REF", "3.1"))
    assert stack.value("ops") == 5 and stack.versions()["ops"] == "3.1"
    assert "reading" not in stack.install(url.replace("REF", "3.1")).stderr

    append(repository / "README", "news")
    commit(repository)
    assert rows(stack.install(url.replace("REF", "main"))) == {"ops": "built"}
    assert "no-such-ref" in stack.install(url.replace("REF", "no-such-ref"), status=2).stdout


def test_a_projects_uv_tables_give_the_packages_and_their_sources(stack):
    stack.sdist("ops", version="9.0")
    stack.sdist("more", version="1.0"), stack.sdist("more", version="2.0")
    fork = stack.project("ops", version="1.5")
    pinned = commit(fork)
    edit(fork / "setup.py", "1.5", "1.6")
    commit(fork)
    text = f"""
        [project]
        name = "trainer"
        optional-dependencies = {{ dev = ["more<2", "ops", "unwanted"] }}
        [tool.uv]
        no-build-isolation-package = ["Ops", "more"]
        [tool.uv.sources]
        ops = [
          {{ path = "nowhere", marker = "os_name == 'nt'" }},
          {{ git = "{fork.as_uri()}", rev = "{pinned}" }},
        ]
        torch = {{ url = "https://127.0.0.1:9/torch.whl" }}
        """
    write(stack.root, {"pyproject.toml": text})
    stack.install()
    assert stack.versions() == {"ops": "1.5", "more": "1.0", "torch": "2.8.0"}
    shutil.rmtree(fork)  # a commit needs no looking up
    assert rows(stack.install("ops")) == {"ops": "kept"}


def test_a_name_that_is_someone_elses_is_never_run(stack):
    stack.sdist("apex", setup=f"open({str(stack.root / 'ran')!r}, 'w')")
    stack.pure_wheel("trainer", "apex")
    for wanted in ("apex", "trainer==1.0", "deep-ep"):
        stack.pure_wheel("deep-ep")
        result = stack.install(wanted, status=2)
        assert re.search(r"@ git\+https://github.com/\S+/(apex|DeepEP)", result.stderr)
    assert not (stack.root / "ran").exists() and stack.versions() == {"torch": "2.8.0"}


@pytest.mark.slow
def test_credentials_reach_no_output_log_stamp_or_cache(stack):
    served = stack.root / "served"
    (served / "simple/base").mkdir(parents=True)
    shutil.move(stack.sdist("base"), served / "simple/base")
    shutil.move(stack.pure_wheel("plain"), served)
    nosy = "print(os.environ.get('MIRROR_URL'), subprocess.getoutput('git remote -v'))"
    commit(repository := stack.project("ops", "base", setup=nosy))
    git(served, "clone", "--bare", repository, "ops.git")
    git(served / "ops.git", "update-server-info")
    with serving(served, "me:hunter2") as host:
        lines = [
            f"--index-url http://me:${{SECRET}}@{host}/simple",
            f"git+http://me:${{SECRET}}@{host}/ops.git@main",
            f"plain @ http://me:hunter2@{host}/plain-1.0-py3-none-any.whl?token=hunter2",
        ]
        write(stack.root, {"r.txt": "\n".join(lines), "uv.toml": ""})
        env = {"SECRET": "hunter2", "MIRROR_URL": "http://me:hunter2@x", "PIP_NO_INDEX": "0"}
        env["UV_CONFIG_FILE"] = stack.root / "uv.toml"
        text = stack.install("-r", "r.txt", "-v", env=env).text
        text += stack.install(f"git+http://me:hunter2@{host}/none.git", env=env, status=2).text
    assert stack.value("ops") == 0 and {"base", "plain"} < stack.versions().keys()
    assert "origin\thttp://****@" in text and "hunter2" not in text
    kept = [*stack.cache.rglob("*"), *stack.target.site.glob("[obp][pal][sa]*/**/*")]
    assert not [path for path in kept if path.is_file() and b"hunter2" in path.read_bytes()]


@pytest.mark.slow
def test_an_editable_stays_in_its_folder(stack):
    project = stack.project("ops")
    write(stack.root, {"r.txt": "-e src/ops ; os_name == 'posix'\npip ; os_name == 'nt'"})
    stack.install("-r", "r.txt")
    where = stack.target.execute("import ops._C; print(ops._C.__file__)").stdout
    assert where.startswith(str(project)) and stack.origin("ops")["dir_info"] == {"editable": True}
    only(project, "ops/*.so").unlink()
    assert "is gone" in stack.command("repair", "--dry-run").stdout
    assert rows(stack.install("-e", project)) == {"ops": "built"}
    edit(project / "ops/_torch_stamp.json", "2.8.0", "2.9.0")  # as by another venv's build
    assert "built for torch 2.9.0" in stack.command("repair", "--dry-run").stdout


def test_wheel_takes_several_sources_and_installs_nothing(stack):
    stack.sdist("base", "absent-dependency")
    commit(repository := stack.project("ops"))
    result = stack.command(
        "wheel", "base==1.0", f"git+{repository.as_uri()}", stack.project("mine")
    )
    assert sorted(result.stdout.split()) == sorted(
        f"dist/{p.name}" for p in stack.root.glob("dist/*")
    )
    assert len(result.stdout.split()) == 3 and stack.versions() == {"torch": "2.8.0"}
    assert "base==VERSION" in stack.command("wheel", "base", status=2).stderr


@pytest.mark.slow
def test_output_is_quiet_plain_or_verbose(stack):
    project = stack.project("ops")
    assert stack.install(project, "-q").text == ""
    lines = stack.install(project, env={"TINY_VALUE": "1"}).stderr.splitlines()
    assert re.fullmatch(r"torch-ext-build: ops 1.0: built, 0:00:\d\d. The log is .+", lines[-3])
    assert "1 file" in lines[-4]
    assert "m.cpp" in stack.install(project, "-v", env={"TINY_VALUE": "2"}).stderr


def test_a_terminal_gets_one_line_for_each_package(stack):
    words = ["install", stack.project("one"), stack.project("two"), "--no-isolation"]
    env = environment({**stack.env, "PYTHONPATH": BACKEND, "TERM": "xterm", "COLUMNS": "100"})
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "torch_ext_build", *words, stack.target.setting]
    with subprocess.Popen(command, env=env, stderr=theirs, stdout=subprocess.DEVNULL) as process:
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError):  # the terminal's end
            while True:
                shown += os.read(ours, 1 << 16)
    os.close(ours)
    last = re.sub(r"\x1b\[[\d;?]*\w", "", shown.decode().rpartition("\x1b[2K")[2]).splitlines()
    assert process.returncode == 0
    assert [re.sub(r"\d\d$", "", line) for line in last[:2]] == [
        f"{name} 1.0 built 0:00:" for name in ("one", "two")
    ]


def test_a_package_is_built_before_one_that_builds_with_it_even_if_it_needs_that_one(stack):
    stack.pure_wheel("by-name")
    core = stack.project("core", "plugin")
    setup = "'bdist_wheel' in sys.argv and __import__('core._C')"
    plugin = stack.project("plugin", setup=setup)
    write(plugin, {"pyproject.toml": '[build-system]\nrequires = ["setuptools", "core"]'})
    stack.install(core, plugin, stack.pure_wheel("by-path", "by-name"))
    assert stack.builds() == ["core", "plugin"] and "by_name" in stack.versions()


def test_a_pip_that_is_set_to_install_elsewhere_is_refused_before_a_build(stack):
    result = stack.install(stack.project("ops"), env={"PIP_TARGET": stack.root / "t"}, status=2)
    assert "install elsewhere (--target=" in result.stderr and stack.builds() == []


@pytest.mark.slow
def test_what_was_built_with_a_package_follows_it(stack):
    base = stack.project("base")
    stack.install(base, top := stack.sdist("top", "base"))
    assert rows(stack.install(base, top)) == {"base": "built", "top": "kept"}
    edit(base / "m.cpp", ", VALUE)", ", 2)")
    stack.builds()
    assert "built with another base" in stack.install(base, top).stdout
    assert stack.builds() == ["base", "top"]


@pytest.mark.slow
def test_another_commit_of_the_same_version_replaces_the_installed_one(stack):
    first = commit(repository := stack.project("ops"))
    edit(repository / "m.cpp", ", VALUE)", ", 2)")
    second = commit(repository)
    fork = shutil.copytree(repository, stack.root / "fork")
    stack.install(f"git+{repository.as_uri()}@{first}")
    stack.install(f"ops @ git+{repository.as_uri()}@{second}")
    assert stack.value("ops") == 2
    stack.install(f"git+{fork.as_uri()}@{first}")
    assert stack.value("ops") == 0


def test_a_published_wheel_may_serve_several_torches_and_have_a_media_back_end(stack, torches):
    code = f'#include "{stack.target.site}/torch/include/ATen/ATen.h"'
    code += '\nvoid fail() { c10::detail::torchCheckFail("", "", 0, ""); }'
    codec = compile_library(stack.root / "libavcodec.so.1", "")
    with zipfile.ZipFile(stack.pure_wheel("addon"), "a") as wheel:
        for name, abi, more in (("torch28", 0, []), ("torch29", 1, []), ("video", 0, [codec])):
            flags = [f"-D_GLIBCXX_USE_CXX11_ABI={abi}", torches.libraries / f"{abi}/libc10.so"]
            library = compile_library(stack.root / f"lib{name}.so", code, *flags, *more)
            wheel.write(library, f"addons/{library.name}")
    result = stack.install("addon==1.0")
    assert rows(result) == {"addon": "reused"} and "libavcodec.so.1: cannot open" in result.stderr
    assert "everything fits" in stack.command("repair").stderr
