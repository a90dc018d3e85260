"""The hooks for CMake projects, called directly, with real compilers and a stand-in torch."""

import importlib.metadata
import shutil
import sys
import tarfile
import zipfile

import pytest

from backend.standins import write_script
from backend.support import (
    BACKEND,
    Venv,
    append,
    copy_project,
    edit,
    only,
    run,
    runpath_of,
    unpack,
)
from backend.wheelhouse import link_packages


@pytest.fixture
def call(venv, project, offline, tmp_path):
    """Calls a hook as a front end without isolation does."""
    link_packages(venv, "scikit-build-core", "packaging", "pathspec")
    venv.see(BACKEND)

    def call_hook(hook, config=None, *, cwd=project, env=None, before="", **how):
        out = "" if hook.startswith("get_") else f"{str(tmp_path / 'out')!r}, "
        code = f"{before}\nimport torch_ext_build as b; print(b.{hook}({out}{config!r}))"
        return venv.execute(code, cwd=cwd, env={**offline, **(env or {})}, **how)

    return call_hook


def install_built(tmp_path, venv):
    wheel = only(tmp_path / "out", "*.whl")
    unpack(wheel, venv.site)
    wheel.unlink()


def test_sdist_and_metadata_need_no_torch(call, tmp_path):
    assert call("get_requires_for_build_sdist").stdout == "[]\n"
    call("build_sdist")
    assert only(tmp_path / "out", "*.tar.gz").name == "plain_module-1.0.tar.gz"
    for hook in ("prepare_metadata_for_build_wheel", "prepare_metadata_for_build_editable"):
        shutil.rmtree(tmp_path / "out")
        call(hook)
        assert "Requires-Dist: torch>=2.4\n" in only(tmp_path / "out", "*/METADATA").read_text()


@pytest.mark.parametrize("kind", ["wheel", "editable"])
def test_torch_is_requested_only_where_the_target_has_none(call, venv, torches, kind):
    assert call(f"get_requires_for_build_{kind}").stdout == "['torch>=2.4']\n"
    torches.install(venv.site)
    assert call(f"get_requires_for_build_{kind}").stdout == "[]\n"


def test_an_in_tree_backend_is_in_the_sdist_and_not_in_the_wheel(
    call, venv, torches, project, tmp_path
):
    torches.install(venv.site)
    shutil.copytree(BACKEND, project / "build_backend")
    call("build_sdist")
    with tarfile.open(only(tmp_path / "out", "*.tar.gz")) as sdist:
        assert any(name.endswith("TorchExt/TorchExtConfig.cmake") for name in sdist.getnames())
    loaded = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules))"
    assert call("build_wheel", before=loaded).stdout.endswith("False\n")
    with zipfile.ZipFile(only(tmp_path / "out", "*.whl")) as wheel:
        names = {name.partition(".")[0] for name in wheel.namelist() if "dist-info" not in name}
    assert names == {
        f"plain_module/{n}" for n in ("__init__", "_C", "_torch_guard", "_torch_stamp")
    }


def test_odd_paths_work_and_leave_no_trace_in_the_wheel(call, torches, project, tmp_path):
    odd = tmp_path / "données & 模型 (it's new)"
    target = Venv.create(odd / "my venv")
    torches.install(target.site)
    (odd / "tmp").mkdir()
    source = copy_project(project, odd / "my project")
    call("build_wheel", {"torch.python": str(target.root)}, cwd=source, env={"TMPDIR": odd / "tmp"})
    install_built(tmp_path, target)
    binary = only(target.site, "plain_module/_C*.so")
    assert runpath_of(binary) == ["$ORIGIN", "$ORIGIN/../torch/lib"]
    assert str(tmp_path).encode() not in binary.read_bytes()
    assert target.execute("import plain_module; print(plain_module.abi)").stdout == "1\n"
    # Without the guard, and before torch: the loader itself must find libc10.so.
    assert target.execute(f"import ctypes; print(ctypes.CDLL({str(binary)!r}))").stdout


def test_a_kept_build_folder_is_reused_for_one_torch_and_never_for_another(
    call, venv, torches, project, tmp_path
):
    config = {"build-dir": "kept"}
    torches.install(venv.site, "2.6.0", abi=0)
    call("build_editable", config)
    assert "no work to do" in call("build_editable", config).text
    torches.install(venv.site, "2.6.0", abi=1)
    call("build_editable", config)
    install_built(tmp_path, venv)
    assert len(list((project / "kept").iterdir())) == 2
    assert venv.execute("import plain_module; print(plain_module.abi)").stdout == "1\n"


def test_a_build_folder_outside_the_project_may_have_nothing_to_do(call, venv, torches, tmp_path):
    torches.install(venv.site)
    call("build_wheel", config := {"build-dir": str(tmp_path / "kept/{wheel_tag}")})
    assert "no work to do" in call("build_wheel", config).text


def test_an_in_place_build_for_another_torch_is_refused(call, venv, torches):
    torches.install(venv.site, "2.6.0")
    call("build_editable", {"editable.mode": "inplace"})
    torches.install(venv.site, "2.7.0")
    log = call("build_editable", {"editable.mode": "inplace"}, status=None)
    assert "made for another torch" in log.text


def test_an_editable_install_can_configure_again_after_the_backend_is_gone(
    call, venv, torches, project, offline, tmp_path
):
    torches.install(venv.site)
    call("build_editable", {"build-dir": "kept", "editable.rebuild": "true"})
    install_built(tmp_path, venv)
    edit(project / "core.cpp", "__cplusplus / 100 % 100", "FROM_CMAKE")
    append(project / "CMakeLists.txt", "target_compile_definitions(core PRIVATE FROM_CMAKE=42)")
    env = {**offline, "CMAKE_INSTALL_ALWAYS": "1"}  # CMake's install sees only whole seconds
    report = venv.execute("import plain_module; print(plain_module.standard)", env=env)
    assert report.stdout.endswith("42\n")


def test_a_wheel_for_pythons_stable_abi_holds_a_module_for_it(
    call, venv, torches, project, tmp_path
):
    torches.install(venv.site)
    append(project / "module.cpp", "static_assert(Py_LIMITED_API == 0x030A0000);")
    assert "-cp310-abi3-" in call("build_wheel", {"wheel.py-api": "cp310"}).stdout
    install_built(tmp_path, venv)
    assert venv.execute("from plain_module import _C; print(_C.__file__)").stdout.endswith(
        "_C.abi3.so\n"
    )


def test_torchs_pybind11_comes_before_one_on_the_compilers_path(call, venv, torches, tmp_path):
    torches.install(venv.site)
    conda = tmp_path / "conda" / "include"
    (conda / "pybind11").mkdir(parents=True)
    (conda / "pybind11/pybind11.h").write_text('#define STAND_IN_PYBIND11 "conda"\n')
    call("build_wheel", env={"CXXFLAGS": f"-isystem {conda}"})
    install_built(tmp_path, venv)
    assert venv.execute("import plain_module as m; print(m.pybind11)").stdout.startswith("torch")


def test_a_module_without_torch_uses_pypis_pybind11_and_gets_no_guard(
    call, venv, torches, project, tmp_path
):
    torches.install(venv.site)
    (project / "free.cpp").write_text(
        "#include <pybind11/detail/common.h>\n"
        'extern "C" PYBIND11_EXPORT int major() { return PYBIND11_VERSION_MAJOR; }\n'
    )
    append(
        project / "CMakeLists.txt", "torch_add_extension(free free.cpp NO_TORCH DESTINATION a/b)"
    )
    assert "-m pip install pybind11" in " ".join(call("build_wheel", status=None).text.split())
    link_packages(venv, "pybind11")
    call("build_wheel")
    install_built(tmp_path, venv)
    module = only(venv.site / "a/b", "*")
    assert "libc10" not in run("readelf", "-d", module).stdout
    built = venv.execute(f"import ctypes; print(ctypes.CDLL({str(module)!r}).major())").stdout
    assert built.strip() == importlib.metadata.version("pybind11").split(".")[0]


@pytest.mark.parametrize(
    ("sabotage", "expected"),
    [
        ("target_compile_options(_C PRIVATE -include missing.h)", "missing.h"),
        (
            "target_compile_options(core PRIVATE -Dcore_abi=other)",
            "load: it cannot be loaded: ImportError: undefined symbol: core_abi()",
        ),
    ],
)
def test_a_failed_build_or_audit_leaves_no_wheel(
    call, venv, torches, project, tmp_path, sabotage, expected
):
    torches.install(venv.site)
    append(project / "CMakeLists.txt", sabotage)
    log = call("build_wheel", status=None)
    assert expected in log.text
    assert "Traceback" not in log.text
    assert not list(tmp_path.glob("out/*"))


def test_a_targets_wrong_abi_flag_and_its_rpath_to_the_build_folder_are_corrected(
    call, venv, torches, project, tmp_path
):
    torches.install(venv.site)
    append(
        project / "CMakeLists.txt",
        "target_compile_options(_C PRIVATE -D_GLIBCXX_USE_CXX11_ABI=0)\n"
        "set_property(TARGET _C PROPERTY INSTALL_RPATH ${CMAKE_BINARY_DIR} /opt/mpi/lib)",
    )
    call("build_wheel")
    install_built(tmp_path, venv)
    binary = only(venv.site, "plain_module/_C*.so")
    assert runpath_of(binary) == ["/opt/mpi/lib", "$ORIGIN/../torch/lib"]
    assert venv.execute("import plain_module; print(plain_module.abi)").stdout == "1\n"


def test_a_folder_that_cmake_cannot_use_is_one_message(call, venv, torches, project, tmp_path):
    torches.install(venv.site)
    log = call("build_wheel", cwd=project.rename(tmp_path / "a;b"), status=1)
    assert "holds a semicolon. Rename that folder" in one_line_error(log)


def one_line_error(result):
    assert "Traceback" not in result.text
    assert "CMake Error" not in result.text
    (message,) = result.stderr.split("torch-ext-build: error: ")[1:]
    assert len(message.splitlines()) <= 2
    return message


def test_missing_torch_is_one_message_with_the_command(call, venv):
    error = one_line_error(call("build_wheel", status=1))
    assert f"has no torch. Run: {venv.python} -m pip install 'torch>=2.4'" in error


def test_missing_scikit_build_core_is_one_message_with_the_command(venv, project):
    code = "import torch_ext_build as b; b.prepare_metadata_for_build_wheel('.')"
    error = one_line_error(venv.see(BACKEND).execute(code, cwd=project, status=1))
    assert f"Run: {venv.python} -m pip install 'scikit-build-core>=1.1'" in error


@pytest.mark.parametrize("hook", ["prepare_metadata_for_build_wheel", "build_wheel"])
def test_missing_cmake_and_ninja_are_one_message_with_the_command(call, venv, hook, tmp_path):
    error = one_line_error(call(hook, env={"PATH": tmp_path}, status=1))
    assert f"Run: {venv.python} -m pip install cmake ninja" in error


@pytest.mark.parametrize("hook", ["prepare_metadata_for_build_wheel", "build_wheel"])
def test_an_old_cmake_is_one_message_with_the_command(call, venv, torches, hook, tmp_path):
    torches.install(venv.site)
    answers = """case "$1" in -E) echo '{"version": {"string": "3.16.3"}}';; esac"""
    old = write_script(tmp_path / "old" / "cmake", answers)
    error = one_line_error(call(hook, env={"CMAKE_EXECUTABLE": old}, status=1))
    assert "-m pip install --upgrade cmake" in error


def test_a_missing_or_old_compiler_is_one_message_with_the_cure(call, venv, torches, tmp_path):
    torches.install(venv.site, "2.13.0", standard=20)
    assert "apt install g++" in one_line_error(call("build_wheel", env={"CXX": "g+++"}, status=1))
    old = write_script(tmp_path / "g++-7", "echo 'error: unrecognized option' >&2; exit 1")
    error = one_line_error(call("build_wheel", env={"CXX": old}, status=1))
    assert "needs C++20" in error
    assert "unrecognized option" in error


def test_missing_python_headers_are_one_message_with_the_command(call):
    hide = "import sysconfig; sysconfig.get_config_vars()['installed_base'] = '/nowhere'"
    error = one_line_error(call("build_wheel", before=hide, status=1))
    assert f"apt install python3.{sys.version_info.minor}-dev" in error
