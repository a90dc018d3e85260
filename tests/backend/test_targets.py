"""The target of `wheelhouse` and `wheel`: how it is made, and what comes with its torch."""

import sys

import pytest

from backend.houses import folder_of, house, image, install, wheels_in, with_torches
from backend.stacks import write
from backend.support import Venv, cli, only, run
from backend.wheelhouse import link_packages, pack_wheel
from torch_ext_build.install.targets import TargetChoice


@pytest.fixture
def stack(stack, torches):
    return with_torches(stack, torches)


@pytest.mark.slow
def test_the_current_environment_is_the_target_and_stays_as_it_is(stack):
    stack.pure_wheel("lib"), stack.sdist("ops", "lib", "torch")
    stack.install("ops==1.0")
    before = run("ls", "-lR", stack.target.site / "ops").stdout, stack.versions()
    house(stack, "ops==1.0", torches=())
    assert wheels_in(folder_of(stack)) == ["lib-1.0", "ops-1.0"]
    assert (run("ls", "-lR", stack.target.site / "ops").stdout, stack.versions()) == before


@pytest.mark.slow
def test_torch_is_added_only_when_the_command_line_names_it(stack):
    stack.pure_wheel("user", "torch")
    write(stack.root, {"stack.txt": "torch\nuser\n"})
    house(stack, "-r", "stack.txt")
    assert wheels_in(folder_of(stack)) == ["user-1.0"]
    house(stack, "-r", "stack.txt", "torch")
    link_packages(empty := Venv.create(stack.root / "empty"), "pip")
    install(empty, folder_of(stack))
    empty.execute("import torch, pinned, loose, user")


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
    only(stack.cache, "*/targets/torch-*/lib/*/*/torch/include/ATen/ATen.h").unlink()
    assert "fetching torch" in cli(*words, env=env, cwd=stack.root).stderr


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


@pytest.mark.slow
def test_what_only_the_builder_has_does_not_count_as_the_images(stack):
    stack.pure_wheel("nvidia-nvcomp-cu12"), stack.pure_wheel("user", "nvidia-nvcomp-cu12")
    stack.install("user==1.0")
    house(stack, "user==1.0", torches=())
    assert wheels_in(folder_of(stack)) == ["nvidia_nvcomp_cu12-1.0", "user-1.0"]
    assert "with --no-deps" in house(stack, "user==1.0", "--no-deps", torches=()).stderr


def test_pips_settings_do_not_shape_a_target_and_one_blocked_folder_stops_no_other(stack):
    write(stack.root, {f"house/{folder_of(stack, '2.6.0').name}": ""})
    env = {"PIP_NO_DEPS": "1", "PIP_TARGET": stack.root / "elsewhere"}
    house(stack, "loose==2", torches=("2.6.0", "2.8.0"), env=env, status=2)
    assert wheels_in(folder_of(stack)) == ["loose-2"] and not env["PIP_TARGET"].exists()
    assert only(stack.cache, "*/targets/torch-2.8*/lib/*/*/pinned.py")
