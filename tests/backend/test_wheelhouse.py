"""The folders of `wheelhouse`: what they hold, and when they are made again."""

import json
import os
import re
import signal
import subprocess
import sys
import time

import pytest

from backend.houses import (
    UV,
    folder_of,
    house,
    image,
    install,
    records,
    states,
    wheels_in,
    with_torches,
)
from backend.stacks import commit, serving, write
from backend.standins import write_script
from backend.support import TOOLS, cli, edit, environment, only, run
from backend.wheelhouse import pack_wheel
from support.manual import manual_block
from support.programs import needs


@pytest.fixture
def stack(stack, torches):
    return with_torches(stack, torches)


def test_each_torch_gets_a_folder_that_pip_and_uv_install_offline(stack):
    stack.sdist("ops", "torch", "pinned", "loose", "helper[more]")
    stack.pure_wheel("helper", "extra; extra == 'more'"), stack.pure_wheel("extra")
    result = house(stack, "ops==1.0", torches=("2.6", "2.8.0"), isolated=True)
    old, new = folder_of(stack, "2.6"), folder_of(stack)
    assert [stack.root / line for line in result.stdout.splitlines()] == [old, new]
    assert "fetching torch==2.6.* for Python 3" in result.stderr
    assert wheels_in(old) == wheels_in(new) == ["extra-1.0", "helper-1.0", "loose-2", "ops-1.0"]
    for number, (torch, folder, tool, listing) in enumerate(
        [
            ("2.6.0", old, "pip", "requirements.txt"),
            ("2.8.0", new, "uv", "requirements.txt"),
            ("2.8.0", new, "uv", "pylock.toml"),
        ]
    ):
        install(venv := image(stack, torch, str(number)), folder, tool=tool, listing=listing)
        venv.execute("import ops._C, helper, extra")
    install(venv := image(stack, "2.8.0"), old)
    error = venv.execute("import ops._C", status=1).stderr
    assert "2.6.0" in error and "2.8.0" in error and "undefined symbol" not in error
    assert "targets    2 (" in cli("cache", "info", env=stack.env).stdout
    for target in stack.cache.glob("*/targets/torch-2.6*"):
        os.utime(target, (0, 0))
    cli("cache", "prune", env=stack.env)
    assert "targets    1 (" in cli("cache", "info", env=stack.env).stdout


@pytest.mark.slow
def test_a_second_run_does_only_what_has_changed(stack):
    header = (
        write(stack.root / "include", {"value.h": "#undef VALUE\n#define VALUE 1\n"}) / "value.h"
    )
    stack.sdist("ops", setup=f"ext.extra_compile_args = ['-include', {str(header)!r}]")
    stack.sdist("other")
    sources, folder = ["other==1.0", "ops==1.0", "--json"], folder_of(stack)

    def again(*words, **how):
        return "".join(
            state[0] for _, state in sorted(states(house(stack, *sources, *words, **how)).items())
        )

    assert (again(), again(env={"GITHUB_RUN_ID": "2"})) == ("bb", "kk")
    edit(header, "1", "7")
    assert (again(), again()) == ("bc", "kk")
    only(folder, "other-*.whl").write_bytes(b"damaged")
    assert again() == "cc"
    stack.sdist("ops", setup=f"ext.extra_compile_args = ['-include{header}']")
    assert again() == "bc"
    assert again(env={"TINY_VALUE": "3"}) == again("--rebuild") == "bb"
    (folder / "mine-1-py3-none-any.whl").write_text("of the user")
    house(stack, "ops==1.0")
    assert wheels_in(folder) == ["mine-1", "ops-1.0"]
    install(venv := image(stack, "2.8.0"), folder)
    assert venv.execute("import ops._C as m; print(m.value)").stdout == "7\n"


@pytest.mark.slow
def test_a_folder_a_branch_and_an_open_version_are_never_taken_as_unchanged(stack):
    commit(repository := stack.project("ops"))
    stack.pure_wheel("lib")
    for source in (repository, f"git+{repository.as_uri()}@main", "lib>=1"):
        for _ in range(2):
            assert "kept" not in states(house(stack, source, "--json")).values()
    (repository / "more").touch()
    pinned = f"git+{repository.as_uri()}@{commit(repository)}"
    assert [states(house(stack, pinned, "--json"))["ops"] for _ in range(2)] == ["built", "kept"]


@pytest.mark.slow
def test_a_failure_spares_the_rest_and_leaves_no_folder_that_looks_whole(stack):
    stack.sdist("good"), stack.sdist("bad", setup="ext.sources.append('absent.cpp')")
    house(stack, "good==1.0")
    result = house(stack, "bad==1.0", "good==1.0", "absent==1", "--json", status=2)
    assert states(result) == {"bad": "failed", "good": "cached", "absent": "failed"}
    [target] = json.loads(result.stdout)["targets"]
    bad = next(each for each in target["packages"] if each["name"] == "bad")
    assert target["folder"] is None and bad["seconds"] > 0 and os.path.isfile(bad["log"])
    left = only(stack.root / "house", "*")
    assert left.name.startswith("incomplete-") and wheels_in(left / "incomplete-wheels") == [
        "good-1.0"
    ]
    assert not [*left.rglob("requirements.txt"), *left.rglob("pylock.toml")]
    result = house(stack, "good==1.0", torches=("2.7.0", "2.8.0"), status=2)
    assert "torch 2.7.0 for Python" in result.stderr and "--extra-index-url" in result.stderr
    assert sorted(p.name for p in folder_of(stack).iterdir())[1:] == [
        "pylock.toml",
        "requirements.txt",
    ]


@pytest.mark.slow
def test_a_run_that_is_killed_resumes(stack):
    sign = stack.root / "waiting"
    wait = f"if 'bdist_wheel' in sys.argv and not os.path.exists({str(sign)!r}):\n"
    wait += f"    open({str(sign)!r}, 'w'); import time; time.sleep(60)"
    stack.sdist("first"), stack.sdist("second", "first", setup=wait)
    words = [sys.executable, "-m", "torch_ext_build", "wheelhouse", "second==1.0", "--torch=2.8.0"]
    env = environment(stack.env)
    with subprocess.Popen(
        [*words, "--no-isolation", "-ohouse"], env=env, cwd=stack.root
    ) as process:
        deadline = time.monotonic() + 300
        while not sign.exists():
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.1)
        process.send_signal(signal.SIGKILL)
    assert not folder_of(stack).exists()
    assert states(house(stack, "second==1.0", "--json")) == {"first": "cached", "second": "built"}
    assert os.listdir(stack.root / "house") == [folder_of(stack).name]


@pytest.mark.slow
def test_the_lock_has_each_commit_patch_and_setting_and_no_secret_or_path(stack):
    revision = commit(repository := stack.project("ops", "private", setup="os.getenv('API_TOKEN')"))
    commit(local := stack.project("local"))
    (local / "local/untracked.py").touch()
    commit(clean := stack.project("clean"))
    (served := stack.root / "served").mkdir()
    wheel = stack.pure_wheel("private")
    wheel.rename(served / wheel.name)
    patch = "--- /dev/null\n+++ b/ops/new.py\n@@ -0,0 +1 @@\n+x = 1\n"
    settings = f"""
        [tool.torch-ext-build.packages.ops]
        patches = ["{stack.root}/fix.patch"]
        variables = {{TINY_VALUE = "5", OPS_HOME = "{stack.root}"}}
        """
    write(stack.root, {"fix.patch": patch, "pyproject.toml": settings})
    with serving(served, "me:hunter2") as host:
        sources = [
            f"git+{repository.as_uri()}@main",
            local,
            clean,
            f"http://me:hunter2@{host}/{wheel.name}",
        ]
        env = {"API_TOKEN": "hunter2", "NO_PROXY": "127.0.0.1"}
        house(stack, *sources, "-Ctorch.debug-info=true", env=env)
    found = records(folder := folder_of(stack))
    assert (found["ops"]["commit"], found["ops"]["patches"][0]["name"]) == (revision, "fix.patch")
    assert found["ops"]["variables"]["TINY_VALUE"] == "5"
    assert found["ops"]["settings"]["debug-info"].lower() == "true"
    assert {"API_TOKEN", "OPS_HOME"} <= set(found["ops"]["withheld"])
    assert len(found["clean"]["commit"]) == 40
    assert found["local"]["commit"].endswith("-dirty")
    for text in ((folder / name).read_text() for name in ("pylock.toml", "requirements.txt")):
        assert "hunter2" not in text and stack.root.parent.name not in text


@pytest.mark.slow
def test_two_machines_give_the_same_bytes(stack):
    stack.sdist("ops", "lib"), stack.sdist("lib", setup="options.pop('ext_modules')")
    house(stack, "ops==1.0")
    (temporary := stack.root / "other/tmp").mkdir(parents=True)
    other = {"TORCH_EXT_BUILD_CACHE_DIR": stack.root / "other/cache", "TMPDIR": temporary}
    umask = os.umask(0o077)
    try:
        house(
            stack, "ops==1.0", env={**other, "TZ": "Asia/Tokyo", "CCACHE_DISABLE": "1"}, output="b"
        )
    finally:
        os.umask(umask)
    assert sorted(stack.builds()) == ["lib", "lib", "ops", "ops"]
    run("diff", "-r", stack.root / "house", stack.root / "b")


def test_a_lock_is_followed_and_an_override_says_how_to_install(stack):
    project = '[project]\nname = "app"\nversion = "1"\nrequires-python = ">=3.10"\n'
    project += 'dependencies = ["user"]\n[tool.uv]\nno-index = true\nfind-links = ["index"]\n'
    write(stack.root, {"pyproject.toml": project + 'override-dependencies = ["lib>=2"]\n'})
    stack.pure_wheel("user", "lib<2", "torch"), stack.pure_wheel("lib", version="2")
    del stack.env["UV_CONFIG_FILE"]
    run(
        UV,
        "lock",
        "-p",
        sys.executable,
        cwd=stack.root,
        env={**stack.env, "UV_PYTHON_DOWNLOADS": "never"},
    )
    stack.pure_wheel("lib", version="3")
    stack.env["PATH"] = f"{stack.env['PATH']}:{TOOLS}"
    assert "with --no-deps" in house(stack, "-r", "uv.lock", torches=("2.6.0",)).stderr
    folder = folder_of(stack, "2.6.0")
    assert {"lib-2", "user-1.0"} <= set(wheels_in(folder)) and not any(folder.glob("torch-*"))
    assert "--no-deps" in (folder / "requirements.txt").read_text()
    install(image(stack, "2.6.0"), folder, "--no-deps")
    assert set(states(house(stack, "-r", "uv.lock", "--json", torches=("2.6.0",))).values()) == {
        "kept"
    }


def test_a_folder_that_is_not_ours_is_left_alone(stack):
    write(folder_of(stack), {"requirements.txt": "mine"})
    assert "is not replaced" in house(stack, "loose==2", status=2).stderr
    assert (folder_of(stack) / "requirements.txt").read_text() == "mine"


def test_the_manuals_commands_work(stack, torches):
    root = torches.install(site := stack.root / "newer", "2.14.1")
    pack_wheel([root, only(site, "*.dist-info")], stack.index)
    stack.pure_wheel("user", "torch")
    project = '[project]\nname = "app"\nversion = "1"\ndependencies = ["user"]\n'
    write(
        stack.root,
        {"pyproject.toml": project + '[tool.uv]\nno-index = true\nfind-links = ["index"]\n'},
    )
    del stack.env["UV_CONFIG_FILE"]
    venv = image(stack, "2.8.0")
    write_script(stack.root / "bin/pip", f'exec {venv.python} -m pip "$@"')
    write_script(
        stack.root / "bin/torch-ext-build", f'exec {sys.executable} -m torch_ext_build "$@"'
    )
    env = {**stack.env, "PATH": f"{stack.root}/bin:{TOOLS}:/bin", "UV_PYTHON_DOWNLOADS": "never"}
    env["TORCH_EXT_BUILD_CUDA"] = "off"  # these torches have none
    script = manual_block("wheels.md", "wheelhouse -r") + manual_block("wheels.md", "--no-index")
    run("sh", "-ec", f"uv lock\n{script}", env=env, cwd=stack.root)
    assert wheels_in(folder_of(stack, "2.14.1")) == ["user-1.0"]
    venv.execute("import user")


@pytest.mark.slow
@pytest.mark.parametrize("variable", ["PIP_CONSTRAINT", "PIP_BUILD_CONSTRAINT"])
def test_pips_own_files_and_a_local_wheels_content_count_as_changes(stack, variable):
    wheel, limits = stack.pure_wheel("lib", files=["a.py"]), stack.root / "limits.txt"
    env = {variable: limits, "PIP_UPGRADE_STRATEGY": "only-if-needed"}

    def state(text):
        limits.write_text(text)
        return states(house(stack, "lib==1.0", "--json", env=env))["lib"]

    assert [state("a==1"), state("a==1"), state("a==2")] == ["published", "kept", "published"]
    before = wheel.stat()
    os.utime(stack.pure_wheel("lib", files=["b.py"]), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert state("a==2") == "published"


@pytest.mark.slow
@needs("ccache")
def test_a_second_torch_compiles_only_the_files_that_include_it(stack):
    setup = "open('plain.cpp', 'w').write('int plain;'); ext.sources.append('plain.cpp')"
    stack.sdist("ops", setup=setup)
    env = {"CCACHE_DIR": stack.root / "ccache"}
    log = house(stack, "ops==1.0", torches=("2.6.0", "2.8.0"), env=env).stderr
    assert re.findall(r"(\d) of 2 files from ccache", log) == ["0", "1"]


@pytest.mark.parametrize("command", [["wheelhouse", "-o", "house"], ["wheel"], ["install"]])
def test_an_empty_pipe_is_not_taken_for_no_requirements(stack, command):
    assert "gave nothing" in stack.command(*command, "-r", "/dev/stdin", status=2).stderr


def test_an_endless_file_is_refused(stack):
    assert "too large" in stack.command("install", "-r", "/dev/zero", status=2).stderr


def test_pipes_serve_every_target(stack):
    for name, version in (("a", "1"), ("a", "2"), ("b", "1"), ("c", "1")):
        stack.pure_wheel(name, version=version)
    write(stack.root, {"outer.txt": "-r /dev/stdin", "folder/beside.txt": "c"})
    script = """mkfifo folder/named; echo '-r beside.txt' > folder/named &
        echo a | "$@" -r outer.txt -r <(echo b) -r folder/named -c <(echo 'a<2')"""
    words = ["-m", "torch_ext_build", "wheelhouse", "--torch=2.6.0", "--torch=2.8.0", "-o", "house"]
    run("bash", "-c", script, "bash", sys.executable, *words, env=stack.env, cwd=stack.root)
    for torch in ("2.6.0", "2.8.0"):
        assert wheels_in(folder_of(stack, torch)) == ["a-1", "b-1", "c-1"]
