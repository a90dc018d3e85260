"""A package comes from where the user said, or the command refuses."""

import pytest

from backend.stacks import rows, serving, write
from backend.support import edit

STRANGER = "open(os.environ['RAN'], 'w')"


def tie(stack, url, needs="ops", extra=""):
    text = f"""
        [project]
        name = "app"
        dependencies = ["{needs}"]
        [tool.uv.sources]
        ops = {{ index = "corp" }}
        [[tool.uv.index]]
        name = "corp"
        url = "{url}"
        explicit = true
        {extra}
    """
    write(stack.root, {"pyproject.toml": text})


def move_to_private(stack, *files):
    for file in files:
        (folder := stack.root / "private" / file.name.partition("-")[0]).mkdir(
            parents=True, exist_ok=True
        )
        file.rename(folder / file.name)
        write(
            folder, {"index.html": "".join(f'<a href="{f.name}">x</a>' for f in folder.iterdir())}
        )
    return stack.root / "private"


@pytest.mark.parametrize(("needs", "version"), [("ops", "2"), ("ops<2", "1.0"), ("user", "2")])
def test_a_tied_package_comes_from_its_index_and_no_other_does(stack, needs, version):
    own = [stack.pure_wheel("ops", "lib", version=version) for version in ("1.0", "2")]
    private = move_to_private(stack, *own, stack.pure_wheel("lib", version="9"))
    stack.pure_wheel("ops", version="9"), stack.pure_wheel("ops", version="1.5")
    stack.pure_wheel("lib"), stack.pure_wheel("user", "ops")
    with serving(private, "me:secret") as host:
        tie(stack, f"http://{host}", needs)
        login = {"UV_INDEX_CORP_USERNAME": "me", "UV_INDEX_CORP_PASSWORD": "secret"}
        result = stack.install("-r", "pyproject.toml", env=login)
        assert "nothing to install" in stack.install("-r", "pyproject.toml", env=login).stderr
    assert (stack.versions()["ops"], stack.versions()["lib"]) == (version, "1.0")
    assert "secret" not in result.text + str(stack.origin("ops"))


def test_a_tied_sdist_is_built_and_a_strangers_is_never_run(stack):
    private = move_to_private(stack, stack.sdist("ops"))
    stack.sdist("ops", version="9", setup=STRANGER)
    tie(stack, (private / "ops").as_uri(), extra='format = "flat"')
    stack.install("-r", "pyproject.toml", env={"RAN": stack.root / "ran"})
    assert stack.versions()["ops"] == "1.0" and not (stack.root / "ran").exists()


def test_what_its_index_lacks_is_refused_but_only_if_it_is_needed(stack):
    tie(stack, move_to_private(stack, stack.pure_wheel("other")).as_uri())
    stack.pure_wheel("ops"), stack.pure_wheel("lib")
    assert "tied to the index corp" in stack.install("-r", "pyproject.toml", status=2).text
    stack.install("lib>=0")
    assert "ops" not in stack.versions()


@pytest.mark.slow
@pytest.mark.parametrize("installer", ["pip", "install"])
@pytest.mark.parametrize("command", [["repair", "--yes"], ["install", "user>=0"]])
def test_a_strangers_package_never_replaces_one_that_does_not_fit(
    stack, torches, installer, command
):
    stack.sdist("ops"), stack.pure_wheel("user", "ops")
    if installer == "pip":
        env = {**stack.env, "CXXFLAGS": "-D_GLIBCXX_USE_CXX11_ABI=0"}
        stack.target.pip("install", "--no-build-isolation", "--use-pep517", "ops", env=env)
    else:
        stack.install("ops==1.0")
    torches.install(stack.target.site, "2.9.0", abi=1)
    stack.sdist("ops", setup=STRANGER), stack.pure_wheel("ops")
    env = {"RAN": stack.root / "ran"}
    assert "someone else's" in stack.command(*command, env=env, status=(1, 2)).text
    assert not (stack.root / "ran").exists() and (stack.target.site / "ops").is_dir()
    stack.install("ops==1.0", env=env)
    assert "everything fits" in stack.command("repair").stderr


def test_uvs_build_variables_reach_the_build(stack):
    table = '[tool.uv.extra-build-variables]\nops = { TINY_VALUE = "4" }'
    write(stack.root, {"pyproject.toml": table})
    stack.install(stack.project("ops"))
    assert stack.value("ops") == 4


def test_a_wheels_file_name_may_have_a_label_that_its_metadata_lacks(stack):
    wheel = stack.pure_wheel("ops").rename(stack.root / "ops-1.0+cu12torch2.8-py3-none-any.whl")
    stack.install(wheel)
    assert stack.versions()["ops"] == "1.0"


@pytest.mark.slow
def test_a_tied_wheel_that_does_not_fit_gives_way_to_its_sdist(stack, torches):
    wheel = stack.root / stack.command("wheel", sdist := stack.sdist("ops")).stdout.strip()
    tie(stack, move_to_private(stack, sdist, wheel).as_uri())
    torches.install(stack.target.site, "2.9.0", abi=1)
    assert rows(stack.install("-r", "pyproject.toml")) == {"ops": "built"}
    assert rows(stack.install("-r", "pyproject.toml")) == {"ops": "kept"}


@pytest.mark.slow
def test_repair_obeys_a_tie(stack, torches):
    stack.install(stack.project("top"))
    stack.project("top", "ops")
    tie(stack, move_to_private(stack, stack.pure_wheel("ops")).as_uri())
    stack.pure_wheel("ops", version="9")
    torches.install(stack.target.site, "2.9.0", abi=1)
    stack.command("repair", "--yes")
    assert stack.versions()["ops"] == "1.0"


def test_an_index_that_depends_on_an_extra_is_never_guessed(stack):
    tie(stack, move_to_private(stack, stack.pure_wheel("ops")).as_uri())
    entries = '[{ index = "corp", extra = "a" }, { index = "other", extra = "b" }]'
    edit(stack.root / "pyproject.toml", '{ index = "corp" }', entries)
    assert "depends on an extra" in stack.install("-r", "pyproject.toml", status=2).text
    stack.target.pip("install", stack.pure_wheel("ops"))
    assert rows(stack.install("-r", "pyproject.toml")) == {"ops": "kept"}


def test_a_tied_package_goes_back_to_the_version_that_another_needs(stack):
    own = [stack.pure_wheel("ops", version=version) for version in ("1.0", "2")]
    tie(stack, move_to_private(stack, *own).as_uri(), "user")
    stack.pure_wheel("ops", version="1.5"), stack.pure_wheel("user", "ops<2")
    stack.install("-r", "pyproject.toml")
    assert stack.versions()["ops"] == "1.0"


def test_a_tie_holds_for_a_build_requirement(stack):
    tie(stack, move_to_private(stack, stack.pure_wheel("ops")).as_uri())
    stack.pure_wheel("ops", version="9")
    top = stack.project("top", setup="import ops; assert ops.version == '1.0'")
    write(top, {"pyproject.toml": '[build-system]\nrequires = ["setuptools", "ops"]'})
    assert rows(stack.install(top, isolated=True)) == {"top": "built"}


@pytest.mark.slow
def test_the_first_of_uvs_indexes_that_has_a_name_supplies_it(stack):
    stack.pure_wheel("ops", version="9"), stack.pure_wheel("lib")
    public = move_to_private(stack, *stack.index.iterdir()).rename(stack.root / "public")
    private = move_to_private(stack, stack.pure_wheel("ops", "lib"))
    env = {"PIP_NO_INDEX": "0", "PIP_INDEX_URL": public.as_uri()}
    with serving(private, "me:secret") as host:
        refused = stack.install("ops>=0", env={**env, "UV_INDEX": f"http://{host}"}, status=2)
        assert "which comes first, answers with 401" in refused.text
        env["UV_INDEX"] = f"http://me:secret@{host}"
        stack.install("ops>=0", env=env)
        assert (stack.versions()["ops"], stack.versions()["lib"]) == ("1.0", "1.0")
        stack.install("ops>1", env={**env, "UV_INDEX_STRATEGY": "unsafe-best-match"})
        assert stack.versions()["ops"] == "9"


def test_a_workspace_member_is_never_taken_from_an_index(stack):
    tie(stack, "unused")
    edit(stack.root / "pyproject.toml", 'index = "corp" }', "workspace = true }")
    stack.pure_wheel("ops")
    assert "member of a uv workspace" in stack.install("-r", "pyproject.toml", status=2).text


def test_an_extra_chooses_between_sources(stack):
    wheels = [stack.pure_wheel("ops", version=version) for version in ("1", "2", "3")]
    entries = ", ".join(
        f'{{ path = "{w}", extra = "{e}" }}' for w, e in zip(wheels, "ab", strict=False)
    )
    extras = "optional-dependencies = { a = ['ops'], b = ['ops'] }"
    text = f"[project]\nname = 'app'\n{extras}\n[tool.uv.sources]\nops = [{entries}]"
    write(stack.root, {"pyproject.toml": text})
    stack.install("-r", "pyproject.toml", "--extra=b")
    assert stack.versions()["ops"] == "2"


def test_a_projects_default_index_holds_in_its_subfolders_unless_another_is_typed(stack):
    public = move_to_private(stack, stack.pure_wheel("ops", version="9")).rename(stack.root / "pub")
    private = move_to_private(stack, stack.pure_wheel("ops"))
    index = f"[[tool.uv.index]]\nurl = '{private.as_uri()}'\ndefault = true"
    write(stack.root, {"pyproject.toml": index, "sub/README": ""})
    how = {
        "cwd": stack.root / "sub",
        "env": {"PIP_NO_INDEX": "0", "PIP_INDEX_URL": public.as_uri()},
    }
    del stack.env["UV_CONFIG_FILE"]
    assert "ops      1.0" in stack.install("ops>=0", "--dry-run", **how).stdout
    assert "ops      9" in stack.install("ops>=0", "--dry-run", "-i", public.as_uri(), **how).stdout
