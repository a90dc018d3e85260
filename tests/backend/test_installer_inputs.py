"""Reading an installer's command line, variables, configuration, requirements and locks."""

import shlex
from pathlib import Path

import pytest

from torch_ext_build._util.errors import BuildError
from torch_ext_build.probe.frontend import Frontend
from torch_ext_build.probe.installers import installer_for, pip_config
from torch_ext_build.probe.isolation import is_build_environment
from torch_ext_build.probe.pins import InstalledTorch
from torch_ext_build.probe.target import candidates


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Return the installer for a command line, in a folder that holds these files."""
    monkeypatch.setattr(pip_config, "SYSTEM_FILE", tmp_path / "etc/pip.conf")

    def read(line, files=(), **environ):
        for name, text in dict(files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        environ = {"HOME": str(tmp_path), "XDG_CONFIG_DIRS": str(tmp_path), **environ}
        return installer_for(Frontend(tuple(shlex.split(line)), environ, tmp_path))

    return read


def limits(installer):
    return [str(pin) for pin in installer.pins.locked or installer.pins.limits([])]


@pytest.mark.parametrize(
    ("argv", "environ", "first"),
    [
        ("uv pip install --python=/a/python .", {"VIRTUAL_ENV": "/v"}, "/a/python"),
        ("uv pip install .", {"UV_PYTHON": "/a/python"}, "/a/python"),
        ("uv pip install -p 3.12 .", {"VIRTUAL_ENV": "/v"}, "/v/bin/python"),
        ("uv pip install .", {"CONDA_PREFIX": "/c", "CONDA_DEFAULT_ENV": "ml"}, "/c/bin/python"),
        ("uv pip install .", {"CONDA_PREFIX": "/c", "CONDA_DEFAULT_ENV": "base"}, "/w/.venv/"),
        ("uv pip install --system .", {"VIRTUAL_ENV": "/v", "PATH": "/s"}, "/s/python3"),
        ("uv sync", {"VIRTUAL_ENV": "/v"}, "/w/.venv/bin/python"),
        ("uv sync --active", {"VIRTUAL_ENV": "/v"}, "/v/bin/python"),
        ("uv run --project p x.py", {}, "/w/p/.venv/bin/python"),
        ("uv sync", {"UV_PROJECT_ENVIRONMENT": "/opt/e"}, "/opt/e/bin/python"),
        ("uv --project run lock", {"VIRTUAL_ENV": "/v"}, "/w/run/.venv/bin/python"),
        ("uv run x.py --project p --active", {"VIRTUAL_ENV": "/v"}, "/w/.venv/bin/python"),
        ("v/bin/python -X dev -Impip install .", {}, "/w/v/bin/python"),
        ("v/bin/python -m pip install .", {"VIRTUAL_ENV": "/v"}, "/w/v/bin/python"),
    ],
)
def test_the_front_ends_own_rules_give_the_first_candidate(argv, environ, first):
    frontend = Frontend(tuple(argv.split()), environ, Path("/w"))
    build_environment = Path("/cache/builds-v0/.tmp1")
    candidate = next(candidates(frontend, build_environment, build_environment / "bin/python"))
    assert str(candidate.python).startswith(first)
    assert candidate.certain


def test_build_environments_are_told_from_venvs_of_similar_names(tmp_path, monkeypatch):
    (tmp_path / "build-env-torch280").mkdir(mode=0o755)
    (tmp_path / "build-env-a1b2c3_d").mkdir(mode=0o700)
    monkeypatch.setenv("_TORCH_EXT_BUILD_ENV", str(tmp_path / "ours"))
    throwaway = ["build-env-a1b2c3_d", "ours", "pdm-build-env-a1b2c3_d-overlay"]
    kept = ["build-env-torch280", "ours-too", "pip-build-env-mine", "tmpa1b2c3_d/.venv"]
    found = [name for name in throwaway + kept if is_build_environment(tmp_path / name / "lib")]
    assert found == throwaway


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_pin_is_found_in_nested_requirement_files(read, encoding):
    pins = "torch==2.8.0 \\\r\n  --hash=sha256:00\r\ntorch==2.2.0; sys_platform == 'darwin'\r\n"
    files = {
        "all.txt": "# torch==1\ntorchvision\n-r all.txt\n-c pins.txt  # shared\n",
        "pins.txt": pins.encode(encoding),
    }
    assert limits(read("pip install -rall.txt -r gone.txt .", files)) == ["torch==2.8.0"]


@pytest.mark.parametrize(
    "line",
    [
        "torch==${TORCH_VERSION}",
        '-r "my base.txt"',
        "--requirem=my\\ base.txt",
        "torch==2.8.0 --config-settings=a=b",
        "# not continued \\\ntorch==2.8.0",
        "torch==2.\\\n8.0",
        "wheels/torch-2.8.0-py3-none-any.whl ; sys_platform == 'linux'",
    ],
)
def test_a_requirement_file_is_read_as_pip_reads_it(read, line):
    files = {"all.txt": line, "my base.txt": "torch==2.8.0"}
    assert limits(read("pip install -qr all.txt .", files, TORCH_VERSION="2.8.0")) == [
        "torch==2.8.0"
    ]


PIP_CONF = "[global]\nconstraint = gone.txt\n[install]\nconstraint = pins.txt"
GROUPS = '[dependency-groups]\na = [{include-group = "b"}]\nb = ["torch==2.8.0"]'


@pytest.mark.parametrize(
    ("line", "files", "environ", "pinned"),
    [
        ("pip install .", {".config/pip/pip.conf": PIP_CONF}, {}, True),
        ("v/bin/python -m pip install .", {"v/pip.conf": PIP_CONF}, {}, True),
        ("pip install .", {".pip/pip.conf": PIP_CONF}, {"PIP_CONFIG_FILE": "/dev/null"}, False),
        ("pip install .", {}, {"PIP_REQUIREMENT": "gone.txt pins.txt"}, True),
        ("pip --isolated install .", {}, {"PIP_CONSTRAINT": "pins.txt"}, False),
        ("pip install --no-binary torch .", {}, {}, False),
        ("pip install --group a .", {"pyproject.toml": GROUPS}, {}, True),
        ("uv pip install .", {"uv.toml": 'constraint-dependencies = ["torch==2.8.0"]'}, {}, True),
        ("uv pip install -c pins.txt --excludes no.txt .", {"no.txt": "torch"}, {}, False),
        ("python /bin/poetry add pip torch==2.8.0", {}, {}, False),
    ],
)
def test_pins_come_from_variables_and_configuration(read, line, files, environ, pinned):
    installer = read(line, {"pins.txt": "torch==2.8.0", **files}, **environ)
    assert limits(installer) == (["torch==2.8.0"] if pinned else [])


@pytest.mark.parametrize(
    ("line", "environ", "option"),
    [
        ("pip install -U --upgrade-strategy eager .", {}, "--upgrade"),
        ("pip install -U .", {"PIP_UPGRADE_STRATEGY": "eager"}, "--upgrade"),
        ("pip install -U .", {}, None),
        ("pip install -vI .", {}, "--ignore-installed"),
        ("pip install -I --prefix elsewhere .", {}, None),
        ("pip install .", {"PIP_FORCE_REINSTALL": "yes"}, "--force-reinstall"),
        ("pip install .", {"PIP_FORCE_REINSTALL": "0"}, None),
        ("uv pip install --reinstall-package torch .", {}, "--reinstall"),
    ],
)
def test_the_options_that_choose_torch_anew(read, line, environ, option):
    assert read(line, **environ).reinstall_option == option


PDM_LOCK = '[[package]]\nname = "torch"\nversion = "2.8.0"\ngroups = ["dev"]'
PYLOCK = """
[[packages]]
name = "torch"
version = "2.7.0"
marker = '"default" in dependency_groups'
"""


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("pdm sync -p app", ["torch==2.8.0"]),
        ("pdm sync -p app --prod", []),
        ("pdm lock -p app", []),
        ("pdm install", ["torch==2.7.0"]),
    ],
)
def test_pdms_options_select_the_lock_and_its_torch(read, line, expected):
    assert limits(read(line, {"app/pdm.lock": PDM_LOCK, "pylock.toml": PYLOCK})) == expected


POETRY_LOCK = """
[[package]]
name = "torch"
version = "2.8.0+cpu"
groups = ["main"]
markers = 'extra == "cpu"'
source = { type = "legacy", url = "unused", reference = "cpu" }
[[package]]
name = "torch"
version = "2.7.0"
groups = ["train"]
"""
POETRY_PROJECT = """
[tool.poetry]
group.train.optional = true
source = [{ name = "cpu", priority = "explicit" }]
"""
POETRY = {"poetry.lock": POETRY_LOCK, "pyproject.toml": POETRY_PROJECT}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("poetry install -E cpu", ["torch==2.8.0+cpu"]),
        ("poetry sync --with train", ["torch==2.7.0"]),
        ("poetry install", []),
        ("poetry update --with train", []),
    ],
)
def test_poetrys_extras_and_groups_select_the_locked_torch(read, line, expected):
    assert limits(read(line, POETRY)) == expected


def test_a_torch_that_poetry_cannot_fetch_for_a_build_is_one_message(read):
    poetry = read("poetry install -E cpu", POETRY)
    with pytest.raises(BuildError, match=r"explicit source 'cpu'.*Install torch first"):
        poetry.build_requirement(poetry.pins.locked[0], Path("python"))


def test_a_torch_from_a_url_is_met_only_by_an_install_from_there(read, torches, tmp_path):
    (pin,) = read("pip install git+https://me:secret@host.invalid/pytorch@v2#egg=torch").pins.named
    root = torches.install(tmp_path / "site")
    assert not pin.accepts(InstalledTorch.at(root))
    origin = tmp_path / "site/torch-2.8.0.dist-info/direct_url.json"
    origin.write_text('{"url": "https://host.invalid/pytorch"}')
    assert pin.accepts(InstalledTorch.at(root))
    assert "secret" not in f"{pin} {pin!r}"
