"""A release's example projects, and the project in its manual, build and run unchanged.

Its own tests run the rest: the manual's Python in test_docs.py, megatron_gpt in test_megatron.py,
and plain pip on the setuptools example in test_real_torch.py.
"""

import os
import shlex
import shutil

import pytest

from backend.support import BACKEND, only, run, unpack
from support.megatron_versions import NEWEST, megatron_path

CPU = {"TORCH_EXT_BUILD_CUDA": "off"}
USES = {
    "cmake_extension": """
import torch
from scaled_add import scaled_add
assert scaled_add(2, torch.arange(3.0), torch.ones(3)).tolist() == [1, 3, 5]
""",
    "setuptools_extension": """
import torch
from clipped import clip_norm
assert clip_norm(torch.tensor([6.0, 8.0]), 5).tolist() == [3, 4]
""",
    "megatron_helpers": """
import megatron_helpers, numpy
megatron_helpers.enable()
from megatron.core.datasets import helpers
which, where = numpy.zeros(4, numpy.int16), numpy.zeros(4, numpy.int64)
helpers.build_blending_indices(which, where, numpy.array([0.5, 0.5]), 2, 4, False)
assert sorted(which) == [0, 0, 1, 1]
""",
}


def test_no_example_project_is_left_out(release):
    projects = [path for path in release.files("examples") if path.endswith("/pyproject.toml")]
    assert {path.split("/")[1] for path in projects} <= USES.keys()


@pytest.mark.slow
@pytest.mark.parametrize("example", USES)
def test_the_example_builds_and_runs(release, today, real_torch, tmp_path, example):
    source = release.extract(tmp_path / example, f"examples/{example}")
    real_torch.see(megatron_path(NEWEST))
    today.backend("wheel", source, "-o", tmp_path, "--no-isolation", real_torch.setting, env=CPU)
    unpack(only(tmp_path, "*.whl"), real_torch.site)
    real_torch.execute(USES[example])


@pytest.mark.slow
def test_the_manuals_first_commands_run(release, real_torch, tmp_path):
    tree = release.extract(tmp_path / "tree")
    shutil.rmtree(tree / "build_backend")
    shutil.copytree(BACKEND, tree / "build_backend")
    commands = release.blocks("docs/backend.md", "sh")[0]
    script = f'pip() {{ python -m pip "$@"; }}\n{commands}'
    env = {"PATH": f"{real_torch.python.parent}:{os.environ['PATH']}", **CPU}
    run("bash", "-ec", script, env=env, cwd=tree)
    assert only(tree / "dist", "*.whl")


@pytest.mark.slow
def test_pip_installs_the_manuals_project(release, real_torch, tmp_path):
    repository = tmp_path / "repository"
    shutil.copytree(BACKEND, repository / "build_backend")
    git = "git -c user.name=test -c user.email=test@example.invalid -c commit.gpgsign=false"
    for command in ("init", "add .", "commit -m today"):
        run(*shlex.split(f"{git} {command}"), cwd=repository)

    project = release.extract(tmp_path / "project", "examples/cmake_extension/csrc")
    (project / "my_ops").mkdir()
    files = {"toml": "pyproject.toml", "cmake": "CMakeLists.txt", "python": "my_ops/__init__.py"}
    url = f"file://localhost{repository}"  # An older pip refuses a requirement with no host.
    for language, name in files.items():
        text = release.blocks("docs/backend.md", language)[0]
        (project / name).write_text(text.replace("<repository>", url))
    real_torch.pip("install", "--no-deps", project, env=CPU)
    use = "import my_ops, torch; x = torch.ones(1); print(torch.ops.scaled_add.scaled_add(2, x, x))"
    assert real_torch.execute(use).stdout == "tensor([3.])\n"
