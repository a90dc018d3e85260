"""`torch-ext-build wheel` with other projects' backends, requirements and failures."""

import sys
import tarfile

import pytest

from backend.projects import CMAKE, module
from backend.stacks import write
from backend.standins import write_script
from backend.support import BACKEND, TOOLS, cli, only, run, runpath_of
from backend.wheelhouse import link_packages, pack_wheel

PROJECT = '[project]\nname = "tiny"\nversion = "1.0"\n'
MESON = """
project('tiny', 'cpp', default_options: ['cpp_std=c++14'])
python = import('python').find_installation(pure: false)
asked = run_command(python, '-c', 'import torch; print(torch.__path__[0])', check: true)
torch = asked.stdout().strip()
python.extension_module('_C', 'm.cpp', cpp_args: ['-I' + torch / 'include'],
  link_args: ['-L' + torch / 'lib', '-lc10'], subdir: 'tiny', install: true)
python.install_sources('tiny/__init__.py', subdir: 'tiny')
"""


def pyproject(backend, *requires, more=""):
    return f"[build-system]\nrequires = {list(requires)}\nbuild-backend = {backend!r}\n{more}"


def distribution(site, name, version, *lines, entry_points=""):
    (site / f"{name}-{version}.dist-info").mkdir(parents=True)
    (site / f"{name}.py").write_text(f"version = {version!r}\n")
    metadata = "\n".join(["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *lines])
    (site / f"{name}-{version}.dist-info/METADATA").write_text(metadata + "\n")
    (site / f"{name}-{version}.dist-info/entry_points.txt").write_text(entry_points)
    return list(site.glob(f"{name}*"))


def test_scikit_build_core_is_honoured(tiny):
    text = pyproject("scikit_build_core.build", "scikit-build-core", "torch", more=PROJECT)
    tiny.write(None, {"pyproject.toml": text, "CMakeLists.txt": CMAKE}).install(isolated=True)
    assert tiny.value("tiny._C.standard") == "20"
    assert runpath_of(tiny.binary) == ["$ORIGIN/../torch/lib"]


def test_meson_python_is_honoured(tiny, real_torch, torches):
    torches.install(real_torch.site, abi=0, standard=20)
    tiny.target, tiny.env = real_torch, {"PATH": f"{TOOLS}:/usr/bin:/bin"}
    text = pyproject("mesonpy", "meson-python", more=PROJECT)
    tiny.write(None, {"pyproject.toml": text, "meson.build": MESON}).install()
    assert tiny.value("tiny._C.standard") == "20"


def test_setuptools_needs_no_setup_py(tiny):
    torch = tiny.target.site / "torch"
    extension = (
        f'{{name = "tiny._C", sources = ["m.cpp"], include-dirs = ["{torch}/include"], '
        f'library-dirs = ["{torch}/lib"], libraries = ["c10"]}}'
    )
    more = f'{PROJECT}[tool.setuptools]\npackages = ["tiny"]\next-modules = [{extension}]\n'
    text = pyproject("setuptools.build_meta", "setuptools", more=more)
    tiny.write(None, {"pyproject.toml": text}).install(isolated=True)
    assert tiny.value("tiny._C.standard") == "20"


@pytest.mark.parametrize("underneath", ["setuptools.build_meta", "torch_ext_build.setuptools"])
def test_an_in_tree_backend_wins_over_setup_py_and_gets_its_own_settings(tiny, underneath):
    backend = f"""
    import {underneath} as underneath
    class hooks:
        def build_wheel(folder, config, metadata=None):
            open("tiny/made.py", "w").write(f"config = {{config!r}}")
            return underneath.build_wheel(folder)
    """
    text = pyproject("own:hooks", "setuptools", more='backend-path = ["tools"]')
    tiny.write("", {"pyproject.toml": text, "tools/own.py": backend})
    tiny.install("-Cflavour=mild", "-Ctorch.jobs=1")
    assert tiny.value("__import__('tiny.made').made.config") == "{'flavour': 'mild'}"


def test_declared_requirements_win_and_the_target_supplies_the_rest(tiny, wheelhouse, tmp_path):
    index, site = tmp_path / "index", tiny.target.site
    index.mkdir()
    pack_wheel(distribution(tmp_path / "new", "declared", "2", "Requires-Dist: torch"), index)
    distribution(site, "declared", "1")
    broken = "[setuptools.finalize_distribution_options]\nbroken = undeclared:missing\n"
    distribution(site, "undeclared", "1", entry_points=broken)
    body = """
    import declared, undeclared, importlib.metadata as m
    code = "import torch; print(torch.__version__, end='')"
    child = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert child == subprocess.check_output([sys.executable, "-Ic", code], text=True, env={})
    names = {d.name for d in m.distributions()}
    print("SEEN", declared.version, m.version("declared"), m.version("torch"), child,
          {"torch", "undeclared"} <= names)
    """
    text = pyproject("setuptools.build_meta", "setuptools", "declared", "torch==2.4.0")
    tiny.write(body, {"pyproject.toml": text})
    log = tiny.build("-v", isolated=True, env=wheelhouse.environment(tmp_path, index)).stderr
    assert "SEEN 2 2 2.8.0 2.8.0 True" in log
    assert "asks to be built with torch==2.4.0, but the target has torch 2.8.0" in log


def test_a_setup_py_that_imports_pkg_resources_gets_a_setuptools_that_has_it(tiny):
    tiny.write("import pkg_resources")
    assert "'setuptools<82'" in tiny.failure()
    # The wheelhouse has only a newer one, so the installer's refusal shows what was asked for.
    assert "<82" in tiny.failure(isolated=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "files", "expected"),
    [
        (
            "",
            {"m.cpp": "#include <vec/vec.h>\n", ".gitmodules": '[submodule "v"]\n path = lib/vec'},
            ["m.cpp:1:10: fatal error: vec/vec.h", "lib/vec is empty. Run: git submodule update"],
        ),
        ("", {"m.cpp": "int a = b;\nint c = d;"}, ["m.cpp:1:9: error:"]),
        (
            "options['ext_modules'] = [extension(libraries=['gone'])]",
            {},
            ["-lgone", "LIBRARY_PATH"],
        ),
        ("import einops", {}, ["No module named 'einops'", "setup.py, line 12: import einops"]),
        (
            "CUDA_HOME = None\nsubprocess.run([CUDA_HOME + '/bin/nvcc'])",
            {},
            ["TypeError", "CUDA is off: torch 2.8.0 was built without CUDA"],
        ),
        ("", {"m.cpp": "#include <cuda_runtime.h>\n"}, ["CUDA is off: torch 2.8.0"]),
        ("print(bare_metal_version)", {"csrc/k.cu": ""}, ["NameError", "CUDA is off: torch"]),
        (
            r"raise RuntimeError('\nIt needs libfoo.\n\nSet FOO_HOME.')",
            {},
            ["RuntimeError:\n    It needs libfoo.\n    Set FOO_HOME.\n  at setup.py, line 12"],
        ),
        ("options['install_requires'] = ['a>=1.*b']", {}, ["'install_requires' must", "a>=1.*b"]),
        ("os.kill(os.getpid(), 9)", {}, ["Killed", "-C torch.jobs=1"]),
        ("", {"pyproject.toml": pyproject("absent.api")}, ["absent.api cannot be imported"]),
        ("", {"pyproject.toml": "[build-system]\nrequires = 1"}, ["Correct pyproject.toml"]),
    ],
)
def test_a_failure_ends_in_its_first_error_and_the_cure(tiny, setup, files, expected):
    message = tiny.write(setup, files).failure()
    assert [text for text in expected if text not in message] == []


def test_a_conflict_of_build_requirements_names_the_disputed_package(stack):
    stack.pure_wheel("base"), stack.pure_wheel("base", version="2.0")
    stack.pure_wheel("old", "base<2"), stack.pure_wheel("new", "base>=2")
    text = pyproject("setuptools.build_meta", "setuptools", "old", "new")
    project = write(stack.project("ops"), {"pyproject.toml": text})
    log = stack.command("wheel", project, isolated=True, status=2).stderr
    message = log.partition("torch-ext-build: error: ")[2]
    assert "old 1.0 depends on base<2" in message and "new 1.0 depends on base>=2" in message


def test_a_torch_that_cannot_be_imported_is_named_as_the_cause(tiny):
    (tiny.target.site / "torch/__init__.py").write_text("raise OSError('libcudart.so.12: absent')")
    message = tiny.write().failure()
    assert "libcudart.so.12: absent" in message
    assert message.endswith("cannot be imported. Reinstall it with its dependencies.\n")


def test_a_mistake_in_a_folder_named_cuda_is_not_blamed_on_cuda(tiny):
    body = "options['ext_modules'] = [extension(sources=['cuda/cuda_ops.cpp'])]"
    assert "CUDA is off" not in tiny.write(body, {"cuda/cuda_ops.cpp": "int a = b;"}).failure()


@pytest.mark.slow
def test_the_guards_advice_rebuilds_an_sdist_that_pip_cannot_build(tiny, torches, tmp_path):
    body = "options.update(packages=[], ext_modules=[extension('top')])"
    with tarfile.open(tmp_path / "tiny-1.0.tar.gz", "w:gz") as sdist:
        sdist.add(tiny.write(body, {"m.cpp": module("top")}).root, "tiny-1.0")
    target, env = tiny.target, tiny.env
    cli("wheel", sdist.name, "-o", tiny.out, target.setting, env=env)
    target.pip("install", only(tiny.out, "*.whl"), env=env)
    torches.install(target.site, "2.9.0", abi=1)
    lines = target.execute("import top", status=1).stderr.splitlines()
    assert lines[-4].endswith("Rebuild it, in the folder of tiny-1.0.tar.gz:")
    command = f'PYTHONPATH={BACKEND} exec {sys.executable} -m torch_ext_build "$@"'
    write_script(tmp_path / "bin/torch-ext-build", command)
    run("sh", "-c", lines[-3], cwd=tmp_path, env={**env, "PATH": f"{tmp_path}/bin:{env['PATH']}"})
    assert target.execute("import top; print(top.standard)").stdout == "17\n"
    target.pip("uninstall", "-y", "tiny", env=env)
    assert not list(target.site.glob("top*"))


def test_a_torch_that_setup_py_requires_stops_an_install_that_would_replace_torch(tiny):
    link_packages(tiny.target.see(BACKEND), "ninja")
    text = pyproject("torch_ext_build.setuptools")
    tiny.write("options['install_requires'] = ['torch==2.9.1']", {"pyproject.toml": text})
    pack_wheel(distribution(tiny.root / "other", "torch", "2.9.1"), tiny.root / "other")
    install = ("install", "--no-build-isolation", "-f", tiny.root / "other", tiny.root)
    assert "would replace torch 2.8.0" in tiny.target.pip(*install, env=tiny.env, status=None).text
