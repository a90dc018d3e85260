"""Sources, requirements files, index settings and package settings, as people write them."""

import codecs
import hashlib
import os
from pathlib import Path

import pytest

from backend.stacks import rows, write
from backend.support import cli, edit
from torch_ext_build._util.errors import BuildError
from torch_ext_build._util.redact import redact, without_credentials
from torch_ext_build.install.sources.indexes import index_variables
from torch_ext_build.install.sources.requirements_file import read_file
from torch_ext_build.install.sources.source import parse_source
from torch_ext_build.install.sources.wanted import Wanted
from torch_ext_build.spec.archs import parse_arch
from torch_ext_build.spec.environment import may_be_secret
from torch_ext_build.spec.packages import load_package_settings, with_archs
from torch_ext_build.spec.project_files import force_build_variables
from torch_ext_build.spec.pyproject import Project, parse_toml


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, {"my ops/setup.py": "", "a==1/setup.py": ""}))


@pytest.mark.parametrize(
    ("typed", "line"),
    [
        ("Flash_Attn == 2.8.3", "flash-attn==2.8.3"),
        ("apex", "apex"),
        ("te[b, a]>=2;os_name=='posix'", 'te[a,b]>=2 ; os_name == "posix"'),
        ("my ops", "file://HERE/my%20ops"),
        ("./my ops[dev]", "HERE/my ops[dev]"),
        ("a==1", "file://HERE/a%3D%3D1"),
        ("ops @ ./my ops", "ops @ file://HERE/my%20ops"),
        (
            "git+ssh://git@host/a.git@v1#subdirectory=b",
            "git+ssh://git@host/a.git@v1#subdirectory=b",
        ),
        ("git+https://host/a.git#egg=A_b", "a-b @ git+https://host/a.git#egg=A_b"),
        (
            "a[x]@git+https://u:p@host/a@b ; os_name=='nt'",
            'a[x] @ git+https://u:p@host/a@b ; os_name == "nt"',
        ),
    ],
)
def test_a_source_reaches_pip_as_it_was_meant(typed, line):
    assert parse_source(typed, names={"apex"}).line == line.replace("HERE", os.getcwd())


@pytest.mark.parametrize(
    ("typed", "cure"),
    [
        ("my-opz", "my-opz==VERSION"),
        ("./none", "does not exist"),
        ("", "does not exist"),
        ("ops=1.0", "Write =="),
        ("ops==1; python>3", "bad marker"),
        ("git@host:me/ops.git", "git+ssh://git@host/me/ops.git"),
        ("https://host/ops.git@v1", "git+https://host/ops.git@v1"),
    ],
)
def test_a_mistyped_source_gets_its_cure(typed, cure):
    with pytest.raises(BuildError) as error:
        parse_source(typed, names=())
    assert cure in str(error.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_requirements_file_is_read_as_pip_reads_it(tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("WHERE", "host")
    text = "# caf\u00e9 \\\n-i https://${WHERE}/s\n\t\none==1 \\\n  --hash=sha256:ab # why"
    text += "\n-r 'in/b c.txt'"
    (tmp_path / "r.txt").write_bytes(codecs.encode(text.replace("\n", "\r\n"), encoding))
    write(
        tmp_path, {"in/b c.txt": "two\n-c pins.txt\n--pre\n-e 'my ops'", "in/pins.txt": "three<2"}
    )
    wanted = Wanted()
    read_file(wanted, "r.txt")
    lines = ["one==1 --hash=sha256:ab", "two", (tmp_path / "my ops").as_uri()]
    assert [source.line for source in wanted.sources] == lines and wanted.sources[2].editable
    assert wanted.index_options == [("--index-url", "https://host/s")]
    assert (wanted.constraints, wanted.resolver_options) == (["three<2"], ["--pre"])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("-r r.txt", "recursively references itself"),
        ("-r none.txt", "No such file or directory: .*none.txt"),
        ("--upgrade", "no such option: --upgrade"),
        ("a @ https://${UNSET_TOKEN}@host/a.zip", "line 2: .*UNSET_TOKEN is not set"),
        ("pip install a", "line 2: .*no path, URL or requirement"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    write(tmp_path, {"r.txt": f"# first\n{line}"})
    with pytest.raises(BuildError, match=f"r.txt.*{cause}"):
        read_file(Wanted(), "r.txt")


@pytest.mark.slow
def test_hashes_are_checked(stack):
    wheel, sdist = stack.pure_wheel("plain"), stack.sdist("ops", "plain", "torch")
    one, two = (hashlib.sha256(path.read_bytes()).hexdigest() for path in (wheel, sdist))
    text = "plain==1.0 --hash=sha256:%s\nops==1.0 --hash=sha256:%s"
    write(stack.root, {"good.txt": text % (one, two), "bad.txt": text % (one, one)})
    assert "HASHES" in stack.install("-r", "bad.txt", status=2).text
    assert rows(stack.install("-r", "good.txt"))["ops"] == "built"
    assert set(rows(stack.install("-r", "good.txt")).values()) == {"kept"}

    stack.target.pip("uninstall", "--yes", "ops")
    mine = stack.project("mine", "ops")  # beside hashes, as in `uv export`
    assert "HASHES" in stack.install(mine, "-r", "bad.txt", "--dry-run", status=2).text
    assert rows(stack.install(mine, "-r", "good.txt", "--dry-run"))["mine"] == "build"


def test_uvs_indexes_join_pips(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    variables = {"PIP_CONFIG_FILE": os.devnull, "XDG_CONFIG_HOME": str(tmp_path)}
    variables |= {"UV_INDEX_OUR_OWN_PASSWORD": "a b", "PIP_EXTRA_INDEX_URL": "https://pips"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    write(tmp_path, {"uv/uv.toml": 'index-url = "https://users"\nfind-links = ["wheels"]'})
    indexes = [
        {"name": "our-own", "url": "https://own", "default": True},
        {"name": "pytorch", "url": "https://torch", "explicit": True},
    ]
    project = Project(tmp_path, {"tool": {"uv": {"index": indexes}}})
    assert index_variables(project, tmp_path, []) == {
        "PIP_INDEX_URL": "https://:a%20b@own",
        "PIP_EXTRA_INDEX_URL": "https://pips",
        "PIP_FIND_LINKS": (tmp_path / "uv/wheels").as_uri(),
    }
    from_file = index_variables(project, tmp_path, [("--index-url", "https://file")])
    assert (from_file["PIP_INDEX_URL"], from_file["PIP_EXTRA_INDEX_URL"]) == ("https://file", " ")


@pytest.mark.parametrize(
    ("url", "stored"),
    [
        ("https://token@host/a.git@v1", "https://host/a.git@v1"),
        ("https://me:p@ss@host/a.zip?key=token#sha256=1", "https://host/a.zip#sha256=1"),
        ("ssh://deploy@host/a.git", "ssh://deploy@host/a.git"),
    ],
)
def test_credentials_are_taken_out_of_urls(url, stored):
    assert without_credentials(url) == stored
    assert not any(secret in redact(f"cloning '{url}'") for secret in ("token", "p@ss", "@ss"))


def test_secrets_are_told_by_their_names_and_their_urls():
    secrets = ["HF_TOKEN", "GH_PAT", "MY_APIKEY", "DB_PASS", "SIGNING_KEY_B64"]
    names = [*secrets, "CUTLASS_PATH", "KEYWORDS", "BYPASS"]
    assert [name for name in names if may_be_secret(name, "1")] == secrets
    assert may_be_secret("cmake.define.PAT", "1") and may_be_secret("cmake.args", "-DPASS=1")
    assert may_be_secret("args", "--token 1") and not may_be_secret("args", "--fast -DPATH=1")
    assert may_be_secret("MIRROR", "https://me:word@host")


def settings_from(text):
    return load_package_settings(
        Project(Path(), parse_toml(f"[tool.torch-ext-build.packages.Apex]\n{text}"))
    )


def test_a_users_package_settings_extend_ours():
    apex = settings_from('cuda_variables = { APEX_FMHA = 1, GPUS = "{arch-numbers} {x}" }')["apex"]
    archs = [parse_arch("8.0"), parse_arch("9.0a")]
    assert with_archs(apex.variables_for(cuda=True), archs) == {
        **dict.fromkeys(("APEX_CPP_EXT", "APEX_CUDA_EXT", "APEX_FMHA"), "1"),
        "TORCH_CUDA_ARCH_LIST": "8.0;9.0a",
        "GPUS": "80;90 {x}",
    }
    assert "GPUS" not in with_archs(apex.variables_for(cuda=True), ())
    assert apex.variables_for(cuda=False) == {"APEX_CPP_EXT": "1"}


@pytest.mark.parametrize(
    ("text", "cure"),
    [
        ("variable = {}", "Did you mean variables?"),
        ("variables = { A = true }", 'NAME = "text"'),
        ('build-options = "--cpp_ext"', '["text", "text"]'),
        ('compiled = "no"', "true or false"),
        ('requires = ["a=1"]', "name>=1.0"),
    ],
)
def test_a_bad_package_setting_gets_its_cure(text, cure):
    with pytest.raises(BuildError) as error:
        settings_from(text)
    assert cure in str(error.value) and "packages.Apex" in str(error.value)


@pytest.mark.slow
def test_package_settings_make_a_package_compile_and_one_that_does_not_is_an_error(stack):
    shy = """
        if os.getenv("OPS_FORCE_BUILD") != "TRUE" and "bdist_wheel" in sys.argv:
            sys.exit("a guessed download")
        if not (os.getenv("OPS_EXT") and "--ext" in sys.argv):
            options["ext_modules"] = []
        sys.argv = [word for word in sys.argv if word != "--ext"]
        """
    project = stack.project("ops", setup=shy)
    table = "[tool.torch-ext-build.packages.ops]\nvariables = { TINY_VALUE = 4, OPS_EXT = 1 }\n"
    write(stack.root, {"pyproject.toml": table})
    assert "ended with no compiled module" in stack.install(project, status=2).stdout
    write(stack.root, {"pyproject.toml": f'{table}build-options = ["--ext"]'})
    stack.install(project)
    assert stack.value("ops") == 4
    stack.install(project, env={"TINY_VALUE": "5"})
    assert stack.value("ops") == 5


def test_a_guessed_download_that_no_variable_stops_is_blocked(stack):
    wheel = stack.pure_wheel("guessed").as_uri()
    guess = f"""
        import urllib.error, urllib.request
        try:
            urllib.request.urlretrieve("{wheel}", "guessed.zip")
            sys.exit("it was downloaded")
        except urllib.error.HTTPError:
            pass
        """
    project = stack.sdist("ops", setup=guess)
    assert "it was downloaded" in stack.install(project, status=2).stdout
    table = "[tool.torch-ext-build.packages.ops]\nblock-download = true"
    write(stack.root, {"pyproject.toml": table})
    assert rows(stack.install(project)) == {"ops": "built"}


@pytest.mark.parametrize(
    ("line", "value"),
    [('getenv("A_FORCE_BUILD") == "TRUE"', "TRUE"), ("int(getenv('A_FORCE_BUILD', '0'))", "1")],
)
def test_a_guessed_variable_gets_a_value_that_its_project_can_parse(tmp_path, line, value):
    assert force_build_variables(write(tmp_path, {"setup.py": line})) == {"A_FORCE_BUILD": value}


def test_what_people_type_for_pip_works(stack):
    asks = "if '--ext' in sys.argv: sys.argv.remove('--ext'); ext.define_macros = [('VALUE', 3)]"
    folder = stack.project("ops", "absent", setup=asks, folder="ops - Copy")
    stack.pure_wheel("lib"), stack.pure_wheel("lib", version="2")
    write(stack.root, {"pins.txt": "lib<2"})
    words = ["--no-deps", "--no-build-isolation", "-c", "pins.txt", "lib>=0", f"{folder}[dev]"]
    stack.install(*words, "--config-settings", "--build-option=--ext")
    assert stack.value("ops") == 3 and stack.versions()["lib"] == "1.0"


def test_an_editables_line_may_have_settings(stack):
    stack.project("ops")
    write(stack.root, {"r.txt": "-e ./src/ops --config-settings editable_mode=strict"})
    stack.install("-r", "r.txt")
    assert "__editable__" in stack.target.execute("import ops; print(ops.__file__)").stdout


def test_an_images_constraint_is_named_with_its_file(stack):
    stack.pure_wheel("lib", version="2"), write(stack.root, {"image.txt": "lib==1.0"})
    message = stack.install("lib==2", env={"PIP_CONSTRAINT": "image.txt"}, status=2).text
    assert "from image.txt, by PIP_CONSTRAINT" in message


@pytest.mark.slow
def test_run_gives_a_package_its_settings(stack):
    needs = "'bdist_wheel' in sys.argv and sys.argv.remove('--ext')"
    table = (
        "[tool.torch-ext-build.packages.ops]\nvariables.TINY_VALUE = 4\nbuild-options = ['--ext']"
    )
    write(stack.root, {"pyproject.toml": table, "a.patch": ""})
    folders = [stack.project("ops", setup=needs, folder="fork"), stack.project("other")]
    edit(folders[0] / "setup.py", 'name="ops"', 'name="op" + "s"')
    pip = [stack.target.python, "-m", "pip", "install", "--no-build-isolation", "--use-pep517"]
    words = ["run", stack.target.setting, "--", *pip, *folders]
    cli(*words, env=stack.env, cwd=stack.root)
    assert (stack.value("ops"), stack.value("other")) == (4, 0)
    write(stack.root, {"pyproject.toml": f"{table}\npatches = ['a.patch']"})
    assert "ops has patches" in cli(*words, env=stack.env, cwd=stack.root, status=1).text
