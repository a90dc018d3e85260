"""What `install` keeps the same when it meets an installed package, or a source that fails."""

import shutil

import pytest

from backend.stacks import commit, rows, write


@pytest.mark.slow
def test_a_setting_at_its_default_is_no_change(stack):
    project = stack.sdist("ops")
    stack.install(project)
    defaults = ["-Ctorch.guard=true", "-Ctorch.debug-info=no", "-Ctorch.cuda=auto"]
    assert rows(stack.install(project, *defaults)) == {"ops": "kept"}
    stack.target.pip("uninstall", "--yes", "ops")
    assert rows(stack.install(project, *defaults)) == {"ops": "reused"}
    stack.sdist("ops", setup="edited = True")
    assert "built from another source" in stack.install(project, "--dry-run").stdout


@pytest.mark.slow
def test_a_default_that_overrides_the_projects_own_setting_is_a_change(stack):
    table = "[tool.torch-ext-build]\nguard = false"
    write(stack.root, {"src/ops-1.0/pyproject.toml": table})
    stack.install(project := stack.sdist("ops"))
    assert rows(stack.install(project, "-Ctorch.guard=false")) == {"ops": "kept"}
    assert "another guard" in stack.install(project, "-Ctorch.guard=true").stdout


def test_requiring_cuda_twice_keeps_a_package_that_has_no_cuda_code(stack):
    stack.install(project := stack.sdist("ops"), "-Ctorch.cuda=on")
    assert rows(stack.install(project, "-Ctorch.cuda=on")) == {"ops": "kept"}


@pytest.mark.slow
def test_a_rebuild_keeps_the_installed_version_where_it_can(stack, torches):
    write(stack.root, {"pyproject.toml": "[tool.torch-ext-build.packages.ops]"})
    stack.sdist("ops", "base", "pinned"), stack.sdist("base"), stack.sdist("pinned", "torch<2.9")
    stack.install("ops")
    stack.sdist("ops", "base", "pinned", version="2.0")
    stack.sdist("base", version="2.0"), stack.sdist("pinned", version="2.0")
    torches.install(stack.target.site, "2.9.0", abi=1)
    stack.install("ops")
    assert stack.versions() == {"ops": "1.0", "base": "1.0", "pinned": "2.0", "torch": "2.9.0"}


@pytest.mark.slow
@pytest.mark.parametrize("form", ["sdist", "wheel"])
@pytest.mark.parametrize("failure", ["fetching", "setup.py", "requirement"])
def test_an_index_never_stands_in_for_a_source_that_has_failed(stack, failure, form):
    ran = stack.root / "ran"
    if form == "sdist":
        stack.sdist("ops", setup=f"open({str(ran)!r}, 'w')")
    else:
        stack.pure_wheel("ops")
    fork = stack.project("ops", "absent", folder="fork")
    if failure == "setup.py":
        write(fork, {"setup.py": "raise ValueError"})
    commit(fork)
    if failure == "fetching":
        shutil.rmtree(fork)
    sources = [
        f"git+{fork.as_uri()}@main",
        stack.pure_wheel("user", "ops"),
        stack.pure_wheel("free"),
    ]
    result = stack.install(*sources, "--dry-run", status=2)
    assert not ran.exists() and "it needs ops, which" in result.stdout
    assert (rows(result)["user"], rows(result)["free"]) == ("fail", "download")
