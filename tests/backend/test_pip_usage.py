"""What pip's users type and configure works with `install`, and pip's failures keep their cause."""

import hashlib
import shutil

import pytest

from backend.stacks import rows, write


def test_sources_may_stand_on_both_sides_of_an_option(stack):
    first, second = stack.pure_wheel("first"), stack.pure_wheel("second")
    result = stack.install(first, "--dry-run", "-C", "torch.jobs=1", second)
    assert rows(result) == {"first": "download", "second": "download"}
    assert "--dry-walk" in stack.install(first, "--dry-walk", second, status=2).stderr


@pytest.mark.slow
@pytest.mark.parametrize("place", ["variable", "pip.conf"])
def test_build_constraints_replace_the_others_for_build_requirements(stack, place):
    stack.pure_wheel("tool"), stack.pure_wheel("tool", version="2.0")
    project = stack.project("ops", setup="import tool; assert tool.version == '1.0'")
    write(project, {"pyproject.toml": "[build-system]\nrequires = ['setuptools', 'tool']"})
    write(stack.root, {"run.txt": "tool>2", "build.txt": "tool<2"})
    write(stack.root, {"pip.conf": "[install]\nbuild-constraint = build.txt"})
    env = {"PIP_CONSTRAINT": "run.txt", "PIP_CHECK_BUILD_DEPENDENCIES": "1"}
    if place == "variable":
        refusal = stack.install(project, "--dry-run", isolated=True, env=env, status=2).stdout
        assert "constraints in run.txt" in refusal and "PIP_BUILD_CONSTRAINT" in refusal
        env["PIP_BUILD_CONSTRAINT"] = "build.txt"
    else:
        env["PIP_CONFIG_FILE"] = "pip.conf"
    assert rows(stack.install(project, "--dry-run", isolated=True, env=env)) == {"ops": "build"}


def test_hashes_that_are_missing_or_wrong_are_listed_and_may_be_optional(stack):
    stack.pure_wheel("base")
    digest = hashlib.sha256(stack.pure_wheel("top", "base==1.0").read_bytes()).hexdigest()

    def install(text, **how):
        return stack.install("-r", write(stack.root, {"r.txt": text}) / "r.txt", "--dry-run", **how)

    assert "base==1.0 --hash=" in install(f"top==1.0 --hash=sha256:{digest}", status=2).stdout
    assert digest in install(f"top==1.0 --hash=sha256:{64 * '0'}", status=2).stdout
    optional = install(f"--no-require-hashes\ntop==1.0 --hash=sha256:{digest}")
    assert rows(optional) == {"base": "download", "top": "download"}


def test_a_crash_of_pip_gives_the_file_and_the_exception(stack):
    sdist = stack.sdist("ops")
    sdist.write_bytes(sdist.read_bytes()[:-200])
    table = stack.install("ops>0", status=2).stdout
    assert "ops-1.0.tar.gz" in table and "EOFError" in table


@pytest.mark.parametrize("env", [{"FORCE_COLOR": "1"}, {"PYTHONIOENCODING": "latin-1"}])
def test_the_terminals_settings_do_not_hide_pips_error(stack, env):
    project = write(stack.project("ops"), {"pyproject.toml": "[build-system]"})
    table = stack.install(project, env={"TERM": "xterm", **env}, status=2).stdout
    assert "missing the mandatory `requires` key" in table and "\x1b" not in table


def test_bad_toml_in_an_sdist_is_not_reported_at_its_unpacked_copy(stack):
    project = write(stack.project("ops"), {"pyproject.toml": "requires = ["})
    sdist = shutil.make_archive(stack.root / "ops-1.0", "gztar", project.parent, project.name)
    assert "its pyproject.toml is not valid TOML" in stack.command("wheel", sdist, status=2).text
    assert "while reading ./ops-1.0.tar.gz: " in stack.install(sdist, status=2).text


def test_a_release_that_pip_discards_is_not_called_missing(stack):
    stack.pure_wheel("ops", "base>=1.0.*foo")
    assert "ops>0: it has invalid metadata" in stack.install("ops>0", status=2).stdout
    misnamed = f"other @ {stack.project('real').as_uri()}"
    assert "expected 'other', but metadata has 'real'" in stack.install(misnamed, status=2).stdout
