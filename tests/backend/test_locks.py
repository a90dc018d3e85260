"""Installing from a uv.lock that uv has made, and from a pylock.toml."""

import hashlib
import shutil

import pytest

from backend.stacks import commit, rows, serving, write
from backend.support import TOOLS, edit, run

PROJECT = """
    [project]
    name = "app"
    version = "1"
    requires-python = ">=3.10"
    dependencies = ["user"]
    optional-dependencies.fast = ["ops"]
    [dependency-groups]
    tools = ["tool"]
    [tool.uv]
    no-build-isolation-package = ["ops"]
    [[tool.uv.dependency-metadata]]
    name = "ops"
    version = "1.0"
    requires-dist = ["helper<2"]
    [tool.uv.sources]
    ops = { git = "@URL@", branch = "main" }
"""


def uv(stack, *arguments):
    program = shutil.which("uv", path=TOOLS)
    env = {**stack.env, "UV_PYTHON": stack.target.python, "UV_PYTHON_DOWNLOADS": "never"}
    return run(program, *arguments, cwd=stack.root, env=env)


@pytest.fixture
def locked(stack):
    """A locked project. The index and the branch have moved on since."""
    stack.first = commit(repository := stack.project("ops", "helper"))
    write(stack.root, {"pyproject.toml": PROJECT.replace("@URL@", repository.as_uri())})
    stack.pure_wheel("user", "lib"), stack.pure_wheel("tool"), stack.pure_wheel("lib")
    stack.pure_wheel("helper"), stack.pure_wheel("helper", version="2")
    del stack.env["UV_CONFIG_FILE"]
    edit(
        stack.root / "pyproject.toml",
        "[tool.uv]\n",
        '[tool.uv]\nno-index = true\nfind-links = ["index"]\n',
    )
    uv(stack, "lock")
    stack.pure_wheel("lib", version="2"), stack.pure_wheel("helper", version="1.5")
    commit(stack.project("ops", "helper", version="2.0"))
    return stack


def own(stack):
    return {name: version for name, version in stack.versions().items() if name != "torch"}


def test_a_lock_gives_its_versions_and_commits_for_the_extras_and_groups(locked):
    locked.install("-r", "uv.lock")
    assert own(locked) == {"user": "1.0", "lib": "1.0"}
    more = ["-r", "uv.lock", "--extra", "fast", "--group", "tools", "--no-install-package", "tool"]
    assert f"@{locked.first}" in locked.install(*more, "--dry-run").stdout
    assert "ops" not in own(locked)
    locked.install(*more)
    assert own(locked) == dict.fromkeys(("user", "lib", "ops", "helper"), "1.0")
    assert locked.origin("ops")["vcs_info"]["commit_id"] == locked.first
    assert "nothing to install" in locked.install(*more).stderr
    assert "`slow` is not defined" in locked.install("-r", "uv.lock", "--extra=slow", status=2).text


@pytest.mark.slow
@pytest.mark.parametrize("sources", [[], ["ops"]])
def test_the_projects_lock_is_used_unasked(locked, sources):
    locked.install(*sources)
    assert own(locked) == {"ops": "1.0", "helper": "1.0"}


@pytest.mark.slow
def test_it_also_holds_for_what_another_source_needs(locked):
    mine = locked.project("mine", "lib", "new")
    locked.pure_wheel("new")
    locked.install("-r", "pyproject.toml", mine)
    assert own(locked) == dict.fromkeys(("user", "lib", "mine", "new"), "1.0")
    locked.install(locked.project("top", "ops"))
    assert locked.origin("ops")["vcs_info"]["commit_id"] == locked.first
    assert own(locked)["helper"] == "1.5"  # the newest that dependency-metadata allows


def test_a_lock_that_is_out_of_date_is_refused_unless_it_is_frozen(locked):
    edit(locked.root / "pyproject.toml", '["user"]', '["user", "lib>=2"]')
    assert "is out of date" in locked.install("-r", "uv.lock", status=2).stderr
    locked.install("-r", "uv.lock", env={"UV_FROZEN": "1"})
    assert own(locked)["lib"] == "1.0"


def test_a_lock_never_breaks_an_installed_package(locked):
    locked.target.pip("install", locked.pure_wheel("old", "lib>=2"), env=locked.env)
    message = locked.install("-r", "uv.lock", status=2).stderr
    assert "the target's old needs lib>=2" in message and own(locked)["lib"] == "2"
    locked.install("-r", "uv.lock", "--override", "lib")
    assert own(locked)["lib"] == "1.0"


def pylock(stack, *files, **hashes):
    lines = ['lock-version = "1.0"', 'created-by = "test"']
    for file in files:
        name, version = file.name.removesuffix(".tar.gz").split("-")[:2]
        digest = hashes.get(name) or hashlib.sha256(file.read_bytes()).hexdigest()
        entry = f'{{ path = "index/{file.name}", hashes = {{ sha256 = "{digest}" }} }}'
        lines += ["[[packages]]", f'name = "{name.replace("_", "-")}"', f'version = "{version}"']
        lines.append(f"wheels = [{entry}]" if file.suffix == ".whl" else f"sdist = {entry}")
    write(stack.root, {"pylock.toml": "\n".join(lines)})
    return "-r", "pylock.toml"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lib", "ops"])
def test_a_file_with_another_hash_is_refused_before_any_of_it_runs(stack, name):
    files = stack.pure_wheel("lib"), stack.sdist("ops", setup="open(os.environ['RAN'], 'w')")
    env = {"RAN": stack.root / "ran"}
    assert (
        "HASHES"
        in stack.install(*pylock(stack, *files, **{name: "0" * 64}), env=env, status=2).text
    )
    assert own(stack) == {} and not (name == "ops" and env["RAN"].exists())
    assert rows(stack.install(*pylock(stack, *files), env=env)) == {"ops": "built"}
    assert own(stack) == {"lib": "1.0", "ops": "1.0"}


def test_a_lock_for_another_torch_is_explained_and_changes_nothing_of_torchs(stack):
    files = [stack.pure_wheel("torch", version="2.9.0"), stack.pure_wheel("nvidia-nccl-cu13")]
    log = stack.install(*pylock(stack, *files, stack.pure_wheel("user", "torch>=2.4"))).stderr
    assert "pylock.toml has torch 2.9.0, and the target has 2.8.0" in log
    assert stack.versions() == {"torch": "2.8.0", "user": "1.0"}
    needy = pylock(stack, *files, stack.pure_wheel("needy", "torch>=2.9"))
    assert "needy 1.0 needs torch>=2.9" in stack.install(*needy, status=2).stderr


def test_without_a_lock_extras_and_groups_come_from_the_project(stack):
    text = PROJECT.partition("    [tool.uv]")[0].replace('["ops"]', '["helper"]')
    write(stack.root, {"pyproject.toml": text})
    stack.pure_wheel("user"), stack.pure_wheel("tool"), stack.pure_wheel("helper")
    assert "select from a lock" in stack.install("user>=0", "--extra=fast", status=2).stderr
    stack.install("-r", "pyproject.toml", "--extra=fast", "--group=tools")
    assert own(stack).keys() == {"user", "tool", "helper"}


@pytest.mark.slow
def test_a_typed_name_extra_or_folder_is_never_lost_beside_a_lock(locked):
    message = locked.install("-r", "uv.lock", "ops", status=2).stderr
    assert "has ops only for another platform, extra or group" in message
    locked.install("-r", "uv.lock", locked.project("lib", version="1.1", folder="fork"))
    assert own(locked)["lib"] == "1.1"
    write(locked.root, {"pins.txt": "user>=2"})
    assert "user>=2" in locked.install("-r", "uv.lock", "-c", "pins.txt", status=2).text
    locked.install("-r", "uv.lock")
    assert own(locked)["lib"] == "1.0" and locked.origin("lib") is None


@pytest.mark.slow
def test_a_local_label_or_another_hash_is_no_match_for_the_lock(stack):
    stack.target.pip(
        "install", "--no-index", "-f", stack.pure_wheel("lib", version="1.0+cpu").parent, "lib"
    )
    stack.install(*pylock(stack, stack.pure_wheel("lib")))
    assert own(stack) == {"lib": "1.0"}
    with serving(stack.index, "me:word") as host:
        for file in ("first.py", "second.py"):
            wheel = stack.pure_wheel("lib", files=[file])
            digest = hashlib.sha256(wheel.read_bytes()).hexdigest()
            stack.install(f"lib @ http://me:word@{host}/{wheel.name}#sha256={digest}")
            assert (stack.target.site / file).exists()


@pytest.mark.slow
def test_a_member_of_a_workspace_follows_its_roots_lock(stack):
    first = commit(repository := stack.project("ops"))
    root = '[tool.uv]\nno-index = true\nfind-links = ["index"]\nworkspace.members = ["m*"]\n'
    root += '[[tool.uv.dependency-metadata]]\nname = "ops"\nversion = "1.0"'
    needs = ["lib", f"ops @ git+{repository.as_uri()}@main"]
    member = (
        f'[project]\nname = "m"\nversion = "1"\nrequires-python = ">=3.10"\ndependencies = {needs}'
    )
    write(stack.root, {"pyproject.toml": root, "m/pyproject.toml": member})
    stack.pure_wheel("lib")
    del stack.env["UV_CONFIG_FILE"]
    uv(stack, "lock")
    stack.pure_wheel("lib", version="2"), commit(stack.project("ops", version="2.0"))
    assert f"@{first}" in stack.install("./m", "--dry-run").stdout
    stack.install("-r", "pyproject.toml", cwd=stack.root / "m")
    assert own(stack) == {"lib": "1.0", "ops": "1.0"}


def test_dependencies_that_only_a_backend_knows_are_not_taken_for_none(stack):
    write(stack.root, {"pyproject.toml": "[project]\nname = 'a'\ndynamic = ['dependencies']"})
    assert "only its backend" in stack.install("-r", "pyproject.toml", status=2).stderr
