"""Where settings come from, and what a wrong one is told."""

import sys
from pathlib import Path

import pytest

from backend.support import ROOT, edit, run
from torch_ext_build._util.errors import BuildError
from torch_ext_build.spec.archs import Arch
from torch_ext_build.spec.facts import Sourced
from torch_ext_build.spec.pyproject import load_project
from torch_ext_build.spec.settings import backend_settings, load_settings


@pytest.fixture
def read(tmp_path):
    def read_settings(config=None, env=None, table=""):
        (tmp_path / "pyproject.toml").write_text(f"[tool.torch-ext-build]\n{table}\n")
        return load_settings(config, env or {}, load_project(tmp_path), Path("/typed/here"))

    return read_settings


def test_the_command_line_beats_the_environment_which_beats_the_file(read):
    env = {"TORCH_EXT_BUILD_JOBS": "2", "MAX_JOBS": "4"}
    assert read({"torch.jobs": "1"}, env, "jobs = 3").jobs == Sourced(1, "-C torch.jobs")
    assert read(None, env, "jobs = 3").jobs == Sourced(2, "TORCH_EXT_BUILD_JOBS")
    assert read(None, {"MAX_JOBS": "4"}, "jobs = 3").jobs.value == 3
    assert read(None, {"MAX_JOBS": "4"}).jobs == Sourced(4, "MAX_JOBS")


def test_the_archs_setting_beats_torchs_variable_and_empty_values_count_as_unset(read):
    env = {"TORCH_CUDA_ARCH_LIST": "8.0", "TORCH_EXT_BUILD_ARCHS": '""', "MAX_JOBS": ""}
    assert read({"torch.archs": "9.0"}, env).archs.value == "9.0"
    assert read(None, env).archs == Sourced("8.0", "TORCH_CUDA_ARCH_LIST")
    assert read(None, {"TORCH_CUDA_ARCH_LIST": " "}).archs is None


def test_values_are_read_as_people_write_them(read):
    table = 'cuda = false\nmin_arch = 9.0\narchs = [8.0, "9.0a", 100]\nallow-cuda-mismatch = "Yes"'
    settings = read(table=table)
    assert (settings.cuda.value, settings.min_arch.value) == ("off", Arch(9, 0))
    assert (settings.archs.value, settings.allow_cuda_mismatch.value) == ("8.0 9.0a 100", True)
    repeated = read({"torch.cuda": ["off", ' "ON"\r'], "torch.archs": ["8.0", "9.0"]})
    assert (repeated.cuda.value, repeated.archs.value) == ("on", "8.0 9.0")


def test_a_relative_path_starts_where_it_was_written(read, tmp_path):
    assert read({"torch.python": "v/bin/python"}).python.value == "/typed/here/v/bin/python"
    assert read({"torch.python": "python3"}).python.value == "python3"
    assert read(table='cuda-home = "cuda"').cuda_home.value == str(tmp_path / "cuda")


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ({"config": {"torch.arch": "9.0"}}, "Did you mean -C torch.archs?"),
        ({"config": {"cuda": "off"}}, "Did you mean -C torch.cuda?"),
        ({"config": {"torch-ext-build.jobs": "1"}}, "Did you mean -C torch.jobs?"),
        ({"env": {"TORCH_EXT_BUILD_CUDAHOME": "/x"}}, "Did you mean TORCH_EXT_BUILD_CUDA_HOME?"),
        ({"table": "minarch = 80"}, "Did you mean min-arch in [tool.torch-ext-build]?"),
        ({"table": "[tool.torch_ext_build]"}, "Did you mean [tool.torch-ext-build]?"),
        ({"config": {"torch.cuda": "maybe"}}, "'maybe' for -C torch.cuda. Use auto, on or off"),
        ({"env": {"MAX_JOBS": "$(nproc)"}}, "'$(nproc)' for MAX_JOBS. Use a whole number"),
        ({"table": 'python = "a/\\u0000"'}, "holds a NUL character"),
        ({"config": {"torch.audit": "off"}}, "Use error or warn"),
        ({"table": "jobs = 0"}, "'0' for jobs in [tool.torch-ext-build]"),
        ({"table": "jobs = [1, 2]"}, "Give it a single value"),
        ({"table": "min-arch = 'new'"}, "'new' is not a GPU architecture"),
        ({"env": {"TORCH_EXT_BUILD_ARCHS": "8.0 9.x"}}, "TORCH_EXT_BUILD_ARCHS. '9.x' is not"),
        ({"table": "cuda = on"}, "not valid TOML: Invalid value (at line 2"),
    ],
)
def test_a_mistake_is_named_with_its_source(read, where, expected):
    with pytest.raises(BuildError) as error:
        read(**where)
    assert expected in str(error.value)


@pytest.mark.parametrize(
    ("encoding", "cause"),
    [("utf-8-sig", "byte order mark"), ("utf-16", "byte order mark"), ("cp1252", "not UTF-8")],
)
def test_a_file_in_another_encoding_is_told_so(tmp_path, encoding, cause):
    (tmp_path / "pyproject.toml").write_text("# déjà\n", encoding=encoding)
    with pytest.raises(BuildError, match=cause):
        load_project(tmp_path)


def test_other_settings_are_passed_on():
    assert backend_settings({"torch.cuda": "off", "build-dir": "b"}) == {"build-dir": "b"}


def test_the_manuals_table_is_up_to_date():
    run(sys.executable, ROOT / "tools/settings_table.py", "--check")


def test_a_stale_table_is_reported_with_its_cure_and_then_rewritten(tmp_path):
    page, current = tmp_path / "reference.md", (ROOT / "docs/reference.md").read_text()
    page.write_text(current)
    edit(page, "| `guard` |", "| `guards` |")
    script = (sys.executable, ROOT / "tools/settings_table.py", page)
    assert "Run: python tools/settings_table.py" in run(*script, "--check", status=1).stderr
    run(*script)
    assert page.read_text() == current
