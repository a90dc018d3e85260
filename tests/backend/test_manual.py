"""The blocks of the backend's manual that are quick to run. matrix/test_manual.py has the others.

Where a block names a package that takes minutes to compile, a small one stands in for it.
"""

import json
import re
import shutil
import socket

import pytest

from backend.shell import Shell
from backend.stacks import write
from backend.support import BACKEND, EXAMPLES, ROOT, only
from backend.usage import USE_SCALED_ADD
from backend.wheelhouse import link_packages
from support.manual import manual_block
from support.programs import needs

COMMANDS_NEEDS = (
    "build",
    "pyproject_hooks",
    "rich",
    "markdown-it-py",
    "mdurl",
    "pygments",
    "tomli-w",
)


@pytest.fixture
def index(offline, wheelhouse, tmp_path):
    """Variables for an index that, like a public one, has the build tools and not the backend."""
    folder = tmp_path / "index"
    folder.mkdir()
    for wheel in wheelhouse.folder.glob("*.whl"):
        if not wheel.name.startswith("torch_ext_build"):
            (folder / wheel.name).symlink_to(wheel)
    return {**offline, "PIP_FIND_LINKS": str(folder), "TORCH_EXT_BUILD_CUDA": "off"}


@pytest.fixture
def clone(tmp_path):
    for folder in (BACKEND, EXAMPLES):
        ignored = shutil.ignore_patterns("__pycache__", "build", "*.egg-info")
        shutil.copytree(folder, tmp_path / "clone" / folder.relative_to(ROOT), ignore=ignored)
    return tmp_path / "clone"


@pytest.fixture
def shell(stack):
    """A shell in an empty folder, with the command and a stand-in torch."""
    link_packages(stack.target, *COMMANDS_NEEDS)
    (stack.target.site / "torch_ext_build").symlink_to(BACKEND / "torch_ext_build")
    made = Shell(stack.target, stack.root, stack.env)
    made.add_command("torch-ext-build", "torch_ext_build")
    return made


@pytest.mark.slow
def test_the_command_builds_the_cmake_example_with_no_wheelhouse(real_torch, clone, index):
    shell = Shell(real_torch, clone, index)
    output = shell.run(manual_block("backend.md", "pip install ./build_backend")).stdout
    assert output.endswith("tensor([3., 3.])\n")
    metadata = only(real_torch.site, "torch_ext_build-*/METADATA").read_text()
    assert "Requires-Dist: torch" not in metadata
    assert re.fullmatch(r"torch-ext-build [\d.]+\n", shell.run("torch-ext-build --version").stdout)
    assert "1 of 1 binaries fit" in shell.run("torch-ext-build check dist/*.whl").stdout


@pytest.mark.slow
def test_pip_builds_the_cmake_project_from_the_wheelhouse(real_torch, clone, index):
    shell, project = Shell(real_torch, clone, index), clone / "examples/cmake_extension"
    refusal = shell.run("pip install ./examples/cmake_extension", status=1).stderr
    assert "No matching distribution found for torch-ext-build" in refusal
    (project / "pyproject.toml").write_text(manual_block("backend.md", 'name = "scaled-add"'))
    cmake = manual_block("backend.md", "torch_add_extension")
    assert cmake == (project / "CMakeLists.txt").read_text()
    shell.run(manual_block("backend.md", "--find-links wheelhouse"))
    real_torch.execute(USE_SCALED_ADD)


@pytest.mark.slow
def test_pip_builds_a_setup_py_project_with_only_the_manuals_pyproject(tiny):
    tiny.write(files={"pyproject.toml": manual_block("backend.md", "torch_ext_build.setuptools")})
    tiny.target.pip("install", tiny.root, env=tiny.env)
    assert tiny.value("tiny._C.standard") == "20"


def test_a_vendored_backend_serves_a_setup_py_project(tiny, index):
    pyproject = """
        [build-system]
        requires = ["scikit-build-core>=1.1"]
        build-backend = "torch_ext_build.setuptools"
        backend-path = ["build_backend"]
        """
    shutil.copytree(BACKEND, tiny.write(files={"pyproject.toml": pyproject}).root / BACKEND.name)
    tiny.target.pip("install", tiny.root, env=index)
    assert tiny.value("tiny._C.standard") == "20"


def test_the_three_places_for_a_setting(shell):
    write(shell.cwd, {"pyproject.toml": manual_block("reference.md", "[tool.torch-ext-build]")})
    output = shell.run(manual_block("reference.md", "torch.jobs") + "torch-ext-build plan").stdout
    assert re.findall(r"(?m)^  jobs +(.*)", output) == [
        "4 (-C torch.jobs)",
        "4 (TORCH_EXT_BUILD_JOBS)",
        "2 (jobs in [tool.torch-ext-build])",
    ]


def test_the_stable_abi_setting(shell, torches):
    text = manual_block("wheels.md", "stable-abi")
    assert text in (EXAMPLES / "stable_extension/pyproject.toml").read_text()
    write(shell.cwd, {"pyproject.toml": text})
    torches.install(shell.venv.site, "2.11.0")
    assert json.loads(shell.run("torch-ext-build plan --json").stdout)["stable_abi"] == "2.10"


@pytest.mark.slow
def test_install_and_repair(shell, stack, torches):
    stack.sdist("causal-conv1d", setup="assert os.environ['CAUSAL_CONV1D_FORCE_BUILD'] == 'TRUE'")
    shell.run(manual_block("install.md", "causal-conv1d --dry-run"))
    assert stack.builds() == ["causal-conv1d"] and stack.value("causal_conv1d") == 0
    torches.install(shell.venv.site, "2.9.0", abi=1)
    assert "do not fit torch 2.9.0" in shell.run(manual_block("install.md", "repair --yes")).stdout
    assert stack.builds() == ["causal-conv1d"] and stack.value("causal_conv1d") == 0


def test_package_settings_and_check(shell, stack):
    write(shell.cwd, {"pyproject.toml": manual_block("install.md", "packages.our-ops")})
    project = stack.project("our-ops", setup="assert os.environ['OPS_FORCE' + '_BUILD'] == '1'")
    write(project, {"PKG-INFO": "Metadata-Version: 2.1\nName: our-ops\nVersion: 1.0\n"})
    shell.run("torch-ext-build wheel src/our-ops --no-isolation -o dist; pip install dist/*.whl")
    output = shell.run(manual_block("install.md", "check --installed")).stdout
    assert output.count("1 of 1 binaries fit") == 2


@needs("ccache")
@needs("redis-server")
def test_a_build_shares_its_objects_through_redis(shell, stack, tmp_path):
    text = manual_block("wheels.md", "redis-server")
    port = int(re.search(r"--port (\d+)", text)[1])
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        pytest.skip(f"another program has port {port}")
    shell.cwd = stack.project("ops")
    shell.env["CCACHE_DIR"] = tmp_path / "ccache"
    another_machine = 'rm -r build dist "$CCACHE_DIR"; torch-ext-build wheel . --no-isolation'
    log = shell.run(text + another_machine).stderr
    assert re.findall(r"(\d) of 1 file from ccache", log) == ["0", "1"]


@pytest.mark.slow
def test_megatronapps_two_folders_are_installed_in_place(shell, stack):
    """Small projects stand in for them."""
    (shell.cwd / "megatron").mkdir()
    for name in (names := ("shm_tensor_new_rdma", "shm_tensor_new_rdma_pre_alloc")):
        stack.project(name).rename(shell.cwd / "megatron" / name)
    shell.run(manual_block("megatronapp.md", "install -e"))
    assert [stack.value(name) for name in names] == [0, 0]
