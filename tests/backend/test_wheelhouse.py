"""`wheelhouse`, and targets that are made from an index of stand-in torches."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest
from packaging.pylock import Pylock

from backend.stacks import commit, serving, write
from backend.standins import write_script
from backend.support import BACKEND, TOOLS, Venv, cli, edit, environment, only, run
from backend.wheelhouse import link_packages, pack_wheel
from support.manual import manual_block
from support.programs import needs
from torch_ext_build.install.targets import TargetChoice
from torch_ext_build.spec.pyproject import load_toml

SUFFIX = f"cp3{sys.version_info.minor}-linux_{os.uname().machine}"
UV = shutil.which("uv", path=TOOLS)


@pytest.fixture
def stack(stack, torches):
    """A stack whose index has two torches. Each pins `pinned`, and needs `loose` below 3."""
    for version, abi in (("2.6.0", 0), ("2.8.0", 1)):
        root = torches.install(site := stack.root / f"torch-{version}", version, abi=abi)
        info = only(site, "*.dist-info")
        with (info / "METADATA").open("a") as file:
            file.write("Requires-Dist: pinned==1\nRequires-Dist: loose<3\n")
            file.write("Provides-Extra: more\nRequires-Dist: tree; extra == 'more'\n")
        pack_wheel([root, info], stack.index)
    link_packages(tools := Venv.create(stack.root / "tools"), "setuptools")
    stack.env["PYTHONPATH"] = f"{BACKEND}:{tools.site}"  # for builds with no isolation
    for name, version in (("pinned", "1"), ("pinned", "2"), ("loose", "2"), ("loose", "3")):
        stack.pure_wheel(name, version=version)
    return stack


def house(stack, *words, torches=("2.8.0",), env=None, output="house", **how):
    options = [f"--torch={version}" for version in torches] or [stack.target.setting]
    options += [] if how.pop("isolated", False) else ["--no-isolation"]
    variables = {**stack.env, **(env or {})}
    result = cli("wheelhouse", *words, *options, "-o", output, env=variables, cwd=stack.root, **how)
    assert "Traceback" not in result.text
    return result


def folder_of(stack, torch="2.8.0", output="house"):
    return stack.root / output / f"torch{torch}-{SUFFIX}"


def wheels_in(folder):
    return sorted("-".join(path.name.split("-")[:2]) for path in folder.glob("*.whl"))


def states(result):
    [target] = json.loads(result.stdout)["targets"]
    return {each["name"]: each["state"] for each in target["packages"]}


def records(folder):
    lock = load_toml((folder / "pylock.toml").read_text(), folder)
    return {p.name: p.tool["torch-ext-build"] for p in Pylock.from_dict(lock).packages}


def image(stack, torch, name="image"):
    link_packages(venv := Venv.create(stack.root / name), "pip")
    venv.pip("install", f"torch=={torch}", env=stack.env)
    return venv


def install(venv, folder, *more, tool="pip", listing="requirements.txt"):
    """Install as the manual says, with no index and no compiler."""
    env = {
        "PATH": "/nowhere",
        "PIP_CONFIG_FILE": os.devnull,
        "UV_NO_CONFIG": "1",
        "UV_NO_CACHE": "1",
    }
    words = ["install", "--no-index", "--find-links", folder, "-r", folder / listing, *more]
    if tool == "pip":
        return venv.pip(*words, env=env)
    return run(
        UV, "pip", *words, "--python", venv.python, env=env | {"UV_PYTHON_DOWNLOADS": "never"}
    )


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
    for target in stack.cache.glob("*/targets/*/torch-2.6*"):
        os.utime(target, (0, 0))
    cli("cache", "prune", env=stack.env)
    assert "targets    1 (" in cli("cache", "info", env=stack.env).stdout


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


def test_a_folder_a_branch_and_an_open_version_are_never_taken_as_unchanged(stack):
    commit(repository := stack.project("ops"))
    stack.pure_wheel("lib")
    for source in (repository, f"git+{repository.as_uri()}@main", "lib>=1"):
        for _ in range(2):
            assert "kept" not in states(house(stack, source, "--json")).values()
    (repository / "more").touch()
    pinned = f"git+{repository.as_uri()}@{commit(repository)}"
    assert [states(house(stack, pinned, "--json"))["ops"] for _ in range(2)] == ["built", "kept"]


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


def test_the_current_environment_is_the_target_and_stays_as_it_is(stack):
    stack.pure_wheel("lib"), stack.sdist("ops", "lib", "torch")
    stack.install("ops==1.0")
    before = run("ls", "-lR", stack.target.site / "ops").stdout, stack.versions()
    house(stack, "ops==1.0", torches=())
    assert wheels_in(folder_of(stack)) == ["lib-1.0", "ops-1.0"]
    assert (run("ls", "-lR", stack.target.site / "ops").stdout, stack.versions()) == before


def test_torch_is_added_only_when_the_command_line_names_it(stack):
    stack.pure_wheel("user", "torch")
    write(stack.root, {"stack.txt": "torch\nuser\n"})
    house(stack, "-r", "stack.txt")
    assert wheels_in(folder_of(stack)) == ["user-1.0"]
    house(stack, "-r", "stack.txt", "torch")
    link_packages(empty := Venv.create(stack.root / "empty"), "pip")
    install(empty, folder_of(stack))
    empty.execute("import torch, pinned, loose, user")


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


def test_wheel_makes_its_target_and_an_images_own_torch_does_not_get_in(stack):
    project, other = stack.project("ops"), stack.root / "torch-2.8.0"
    env = {
        **stack.env,
        "PYTHONPATH": f"{stack.env['PYTHONPATH']}:{other}",
        "LD_LIBRARY_PATH": other / "torch/lib",
    }
    words = ["wheel", project, "--torch", "2.6.0", "--no-isolation"]
    wheel = stack.root / cli(*words, env=env, cwd=stack.root).stdout.strip()
    (venv := image(stack, "2.6.0")).pip("install", wheel, env=stack.env)
    venv.execute("import ops._C")
    only(stack.cache, "*/targets/*/torch-*/lib/*/*/torch/include/ATen/ATen.h").unlink()
    assert "fetching torch" in cli(*words, env=env, cwd=stack.root).stderr


def test_a_folder_that_is_not_ours_is_left_alone(stack):
    write(folder_of(stack), {"requirements.txt": "mine"})
    assert "is not replaced" in house(stack, "loose==2", status=2).stderr
    assert (folder_of(stack) / "requirements.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--torch=2.1"], 'quote it: "2.10"'),
        (["--torch=latest"], "name one version"),
        (["--torch="], "name one version"),
        (["--torch=2.8", "--python-version=3.1"], 'quote it: "3.10"'),
        (["--python-version=3.12"], "needs the torch too"),
        (["--torch=2.8", "-Ctorch.python=python3"], "both name the target"),
        (["--torch=2.8", "--python-version=3.99", "-Ctorch.fetch-toolkit=off"], "forbids"),
        (["--torch=2.8", "-r", "/dev/stdin"], "no plain file"),
        (["--platform=manylinux2014_x86_64"], "This machine builds manylinux_2_28_"),
        (["--platform=manylinux_2_28_s390x"], "For another CPU"),
    ],
)
def test_bad_options_are_refused(words, message, tmp_path):
    assert message in cli("wheelhouse", "a==1", "-o", tmp_path, *words, status=2).stderr


@pytest.mark.parametrize("torch", ["2.8.0+cu126", "v2.8.0+CU126", "torch==2.8.0+cu126"])
@pytest.mark.parametrize("python", ["3.12", "cp312", "python3.12", "3.12.4"])
def test_versions_are_taken_as_people_type_them(torch, python):
    assert TargetChoice.parse(torch, python) == TargetChoice("2.8.0+cu126", "3.12")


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
    script = manual_block("wheels.md", "wheelhouse -r") + manual_block("wheels.md", "--no-index")
    run("sh", "-ec", f"uv lock\n{script}", env=env, cwd=stack.root)
    assert wheels_in(folder_of(stack, "2.14.1")) == ["user-1.0"]
    venv.execute("import user")


def test_torch_is_the_one_that_the_project_names_for_that_python(stack, torches):
    root = torches.install(site := stack.root / "own", abi=0)
    (index := stack.root / "simple/torch").mkdir(parents=True)
    pack_wheel([root, only(site, "*.dist-info")], index)
    (index / "index.html").write_text(f'<a href="{only(index, "*.whl").name}">torch</a>')
    settings = f"""
        [[tool.uv.index]]
        name = "own"
        url = "{index.parent.as_uri()}"
        explicit = true
        [tool.uv.sources]
        torch = [{{index = "own", marker = "python_version == '3.{sys.version_info.minor}'"}}]
        """
    write(stack.root, {"pyproject.toml": settings})
    house(stack, "torch")
    run("cmp", only(index, "*.whl"), only(folder_of(stack), "*.whl"))
    write(stack.root, {"pyproject.toml": '[tool.uv.sources]\ntorch = {path = "own"}'})
    assert "leave out --torch" in house(stack, "loose==2", status=2).stderr
    (stack.root / "pyproject.toml").unlink()
    assert (
        "is another build than the target's" in house(stack, "torch", torches=(), status=2).stderr
    )


def test_what_torch_needs_follows_constraints_exclusions_and_extras(stack):
    stack.pure_wheel("loose", version="1"), stack.pure_wheel("tree")
    write(stack.root, {"c.txt": "loose==1"})
    house(stack, "torch[more]", "-c", "c.txt", "--no-install-package=pinned")
    assert wheels_in(folder_of(stack)) == ["loose-1", "torch-2.8.0", "tree-1.0"]


def test_what_only_the_builder_has_does_not_count_as_the_images(stack):
    stack.pure_wheel("nvidia-nvcomp-cu12"), stack.pure_wheel("user", "nvidia-nvcomp-cu12")
    stack.install("user==1.0")
    house(stack, "user==1.0", torches=())
    assert wheels_in(folder_of(stack)) == ["nvidia_nvcomp_cu12-1.0", "user-1.0"]
    assert "with --no-deps" in house(stack, "user==1.0", "--no-deps", torches=()).stderr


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


def test_pips_settings_do_not_shape_a_target_and_one_blocked_folder_stops_no_other(stack):
    write(stack.root, {f"house/{folder_of(stack, '2.6.0').name}": ""})
    env = {"PIP_NO_DEPS": "1", "PIP_TARGET": stack.root / "elsewhere"}
    house(stack, "loose==2", torches=("2.6.0", "2.8.0"), env=env, status=2)
    assert wheels_in(folder_of(stack)) == ["loose-2"] and not env["PIP_TARGET"].exists()
    assert only(stack.cache, "*/targets/*/torch-2.8*/lib/*/*/pinned.py")


@needs("ccache")
def test_a_second_torch_compiles_only_the_files_that_include_it(stack):
    setup = "open('plain.cpp', 'w').write('int plain;'); ext.sources.append('plain.cpp')"
    stack.sdist("ops", setup=setup)
    env = {"CCACHE_DIR": stack.root / "ccache"}
    log = house(stack, "ops==1.0", torches=("2.6.0", "2.8.0"), env=env).stderr
    assert re.findall(r"(\d) of 2 files from ccache", log) == ["0", "1"]
