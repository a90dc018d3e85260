"""Gives the manual's blocks to the real parsers, as only the slow suites can run most of them."""

import importlib
import re
import shlex
import subprocess

import pytest

from shm_tensor.cli import _parser
from support.commands import ROOT
from support.manual import PAGES, blocks
from torch_ext_build.cli.parser import parse
from torch_ext_build.spec.kernels import parse_kernels
from torch_ext_build.spec.packages import load_package_settings
from torch_ext_build.spec.pyproject import load_project
from torch_ext_build.spec.settings import load_settings


def shown(language):
    found = [pytest.param(text, id=page) for page in PAGES for text in blocks(page, language)]
    assert found
    return found


@pytest.mark.parametrize("script", shown("sh"))
def test_commands_settings_and_paths_exist(script, tmp_path):
    subprocess.run(["bash", "-nc", script], check=True, timeout=60)
    for path in re.findall(r"\bexamples/[\w./]+", script):
        assert (ROOT / path).exists()
    for line in re.findall(r"""(?:#.*|"[^"]*"|'[^']*'|.)+""", script.replace("\\\n", " ")):
        program, *words = shlex.split(line, comments=True) or [""]
        config = dict(word.split("=", 1) for word in words if re.match(r"torch\.[\w-]+=", word))
        variables = dict(w.split("=", 1) for w in (program, *words) if re.match(r"TORCH_\w+=", w))
        if program == "torch-ext-build":
            config = parse(words).config
        elif program == "shm-tensor":
            _parser().parse_args(words)
        load_settings(config, variables, load_project(tmp_path), tmp_path)


@pytest.mark.parametrize("text", shown("toml"))
def test_project_files_are_accepted(text, tmp_path):
    (tmp_path / "pyproject.toml").write_text(text)
    for name in re.findall(r'"([\w./-]+\.patch)"', text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("--- a/x\n+++ b/x\n@@ -1 +1 @@\n-a\n+b\n")
    project = load_project(tmp_path)
    load_settings({}, {}, project, tmp_path)
    for package in load_package_settings(project).values():
        parse_kernels(package.kernels, package.kernel_rule)
    if backend := project.table("build-system").get("build-backend"):
        assert callable(importlib.import_module(backend).build_wheel)
