"""--platform and --python-version, with conda-forge's real compilers, sysroot and Python."""

import json
import os
import re
import shutil
import sys
import sysconfig
from pathlib import Path

import auditwheel
import pytest

from backend.projects import module
from backend.stacks import write
from backend.standins import StandInTorches, compile_library
from backend.support import TOOLS, Venv, cli, edit, only, run, runpath_of, unpack
from support.megatron_versions import cache_folder
from torch_ext_build.spec import manylinux

TAG = manylinux.own_tag()
CACHE = {"TORCH_EXT_BUILD_CACHE_DIR": cache_folder() / "portable"}
SETUP = """
    import os, torch
    from setuptools import Extension, setup
    root, more = torch.__path__[0], os.environ.get("LIBRARIES", "").split()
    ext = Extension("ops._C", ["m.cpp"], libraries=["c10", *more], library_dirs=[root + "/lib"],
        include_dirs=[root + "/include"])
    setup(name="ops", version="1", packages=["ops"], ext_modules=[ext])
    """
# Each line needs something that gcc 7's libstdc++ lacks.
MODERN = """
#include <filesystem>
#include <memory>
#include <sstream>
#include <vector>
#include <infiniband/verbs.h>
#include <dlfcn.h>
void* self = dlopen(nullptr, RTLD_LAZY);  // in an old libdl, which is not linked
static std::string modern() {
  std::ostringstream text;
  std::string empty, grown(99, 'x');
  grown.clear(), grown.shrink_to_fit(), empty = grown;
  auto numbers = std::make_shared<std::vector<int>>(3, 4);
  std::exception_ptr error;
  try { std::filesystem::file_size("/absent"); } catch (...) { error = std::current_exception(); }
  try { std::rethrow_exception(error); } catch (const std::system_error& caught) {
    text << (caught.code() == std::errc::no_such_file_or_directory) << ' ' << 1.5 << ' ';
  }
  text << numbers->at(2) << std::filesystem::path("/a/b").filename().string() << empty;
  return text.str();
}
"""


def project(folder, declarations, statements):
    files = {
        "setup.py": SETUP,
        "m.cpp": module("_C", declarations, statements),
        "ops/__init__.py": "",
    }
    return write(folder / "ops", files)


def target(folder, abi=1):
    venv = Venv.create(folder / "venv").see(Path(sysconfig.get_path("platlib")))
    StandInTorches.compile(folder / "libraries").install(venv.site, abi=abi)
    return venv


def build(source, venv, *words, env=None, **how):
    words = ["wheel", source, "--platform", TAG, "--no-isolation", venv.setting, *words]
    return cli(*words, "-o", source.parent / "dist", env={**CACHE, **(env or {})}, **how)


def auditwheel_status(wheel, venv):
    env = {"LD_LIBRARY_PATH": venv.site / "torch/lib", "PATH": f"{TOOLS}:{os.environ['PATH']}"}
    words = [
        "repair",
        "--plat",
        TAG,
        "--only-plat",
        "--exclude=libc10.so",
        "-w",
        wheel.parent / "r",
    ]
    return run(sys.executable, "-m", "auditwheel", *words, wheel, env=env, status=(0, 1, 2)).status


@pytest.mark.parametrize("abi", [0, 1])
def test_modern_code_runs_on_the_old_libstdcxx_and_auditwheel_agrees(tmp_path, abi):
    venv = target(tmp_path, abi)
    source = project(
        tmp_path, MODERN, 'PyModule_AddStringConstant(module, "text", modern().c_str());'
    )
    wheel = Path(build(source, venv).stdout.strip())
    assert wheel.name.endswith(f"-{TAG}.whl") and auditwheel_status(wheel, venv) == 0
    site = unpack(wheel, tmp_path / "site")
    assert f"-{TAG}\n" in only(site, "*/WHEEL").read_text()
    assert all(entry.startswith("$ORIGIN") for entry in runpath_of(only(site, "ops/*.so")))
    old = only(CACHE["TORCH_EXT_BUILD_CACHE_DIR"], "*/toolkits/sysroot/*/sysroot/usr/lib64")
    for preload in ("", old / "libstdc++.so.6"):
        env = {"PYTHONPATH": site, "LD_PRELOAD": preload, "LD_BIND_NOW": "1"}
        assert venv.execute("import ops._C as m; print(m.text)", env=env).stdout == "1 1.5 4b\n"
    plain = cli("wheel", source, "--no-isolation", venv.setting, "-o", tmp_path / "plain").stdout
    assert auditwheel_status(Path(plain.strip()), venv) != 0


@pytest.mark.parametrize(
    ("function", "libraries", "message"),
    [
        ("arc4random", "", "needs arc4random, from a newer C or C++ library"),
        ("ibv_fork_init", "ibverbs", "needs libibverbs.so.1, which is of this machine"),
    ],
)
def test_what_the_old_system_lacks_is_refused(tmp_path, function, libraries, message):
    source = project(tmp_path, f'int call() asm("{function}");', "call();")
    venv, env = target(tmp_path), {"LIBRARIES": libraries}
    assert message in build(source, venv, env=env, status=2).stderr
    assert not any((tmp_path / "dist").iterdir())
    assert "-linux_" in build(source, venv, "-Ctorch.audit=warn", env=env).stdout


def test_a_published_wheel_must_fit_the_platform_too(tmp_path):
    venv, index = target(tmp_path), tmp_path / "index"
    source = project(tmp_path, MODERN, "modern();")
    cli("wheel", source, "--no-isolation", venv.setting, "-o", index)
    words = ["wheelhouse", "ops==1", "--platform", TAG, "--no-index", "-f", index, venv.setting]
    assert "needs CXXABI_1.3.13" in cli(*words, "-o", tmp_path, env=CACHE, status=2).stderr
    wheel = only(index, "*.whl")
    wheel.rename(wheel.with_name(wheel.name.replace("-linux_", "-manylinux_2_34_")))
    shutil.move(build(source, venv).stdout.strip(), index)
    folder = Path(cli(*words, "-o", tmp_path, env=CACHE).stdout.strip())
    assert only(folder, "*.whl").name.endswith(f"-{TAG}.whl")


def test_the_static_part_of_libstdcxx_is_complete_and_has_no_handler_of_its_own(tmp_path):
    build(project(tmp_path, "", ""), target(tmp_path))
    root = only(CACHE["TORCH_EXT_BUILD_CACHE_DIR"], "*/toolkits/sysroot")
    whole = "-Wl,--whole-archive,-lstdc++new,--no-whole-archive,-z,defs"
    run(root / "plain/g++", "-shared", whole, "-pthread", "-o", tmp_path / "all.so")
    exported = run("nm", "-DC", "--defined-only", tmp_path / "all.so").stdout
    assert "exception_ptr::_M_release" in exported
    assert not re.search(r" std::(\w+_)?(terminate|unexpected)\(", exported)


def test_the_policy_is_auditwheels():
    policies = json.loads(
        only(Path(auditwheel.__path__[0]), "policy/manylinux-policy.json").read_text()
    )
    machine = os.uname().machine
    versions = {
        policy["name"]: {
            f"{k}_{v}" for k, vs in policy["symbol_versions"].get(machine, {}).items() for v in vs
        }
        for policy in policies
    }
    assert (
        set(filter(manylinux.has_version, set().union(*versions.values())))
        == versions["manylinux_2_28"]
    )


def test_a_python_that_is_missing_comes_from_conda_forge(tmp_path):
    version = "3.14"
    assert not shutil.which(f"python{version}")
    code = 'PyModule_AddIntConstant(module, "minor", PY_MINOR_VERSION);'
    words = ["wheel", project(tmp_path, "", code), "--torch=2.13.0", f"--python-version={version}"]
    wheel = Path(cli(*words, "-o", tmp_path, env=CACHE).stdout.strip())
    cache, site = CACHE["TORCH_EXT_BUILD_CACHE_DIR"], unpack(wheel, tmp_path / "site")
    assert not re.search(re.escape(os.fsencode(cache)), only(site, "ops/*.so").read_bytes())
    python = only(cache, f"*/targets/torch-2.13.0-{version}-*/bin/python")
    assert run(python, "-c", "import ops._C as m; print(m.minor)", cwd=site).stdout == "14\n"


def test_a_binary_among_the_data_counts_and_an_unused_copy_of_a_library_does_not(tmp_path):
    source, venv = (
        project(tmp_path, 'int call() asm("ibv_fork_init");', "call();"),
        target(tmp_path),
    )
    code = "#include <stdlib.h>\nint get() { return arc4random(); }"
    compile_library(source / "ops/stubs/libibverbs.so.1", code)
    edit(source / "setup.py", "packages=", 'package_data={"ops": ["stubs/*"]}, packages=')
    text = build(source, venv, env={"LIBRARIES": "ibverbs"}, status=2).stderr
    assert "needs libibverbs.so.1" in text
    edit(source / "setup.py", "[ext]", "[]")
    assert "GLIBC_2.36" in build(source, venv, status=2).stderr


def test_torchs_source_follows_the_markers_of_each_python(tmp_path):
    source = """torch = [{path = "own", marker = "python_version == '3.14'"}]"""
    write(tmp_path, {"pyproject.toml": f"[tool.uv.sources]\n{source}"})
    words = ["wheelhouse", "a==1", "--torch=2.13.0", "--python-version=3.14", "-o", tmp_path]
    assert "takes torch from own" in cli(*words, env=CACHE, cwd=tmp_path, status=2).stderr
