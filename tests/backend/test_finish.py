"""The step after the build: the RUNPATH, the trial load, the stamp and the guard."""

import base64
import csv
import hashlib
import shutil
import zipfile

import pytest

from backend.projects import module
from backend.standins import compile_library
from backend.support import cli, only, runpath_of
from torch_ext_build.elf.editor import rewrite_runpath
from torch_ext_build.elf.reader import SharedObject
from torch_ext_build.wheel.python_source import with_statement

TOP_LEVEL = "options['ext_modules'] = [extension('top')]"
NEEDS_HELPER = module(declarations="int helper();", statements="helper();")
REFUSAL = "tiny was built for torch 2.8.0, but torch 2.9.0 is installed"


def linking(folder, *flags):
    arguments = [f"-L{folder}", "-lhelper", *flags]
    return f"options['ext_modules'] = [extension(extra_link_args={arguments})]"


def test_an_rpath_into_site_packages_becomes_relative_and_the_users_own_stay(tiny, tmp_path):
    folder = tiny.target.site / "nvidia/helper/lib"
    compile_library(folder / "libhelper.so", "int helper() { return 1; }")
    tiny.write(linking(folder, f"-Wl,-rpath,{folder}"), {"m.cpp": NEEDS_HELPER})
    tiny.install(env={"LDFLAGS": "-Wl,-rpath,/opt/mpi/lib"})
    relative = ["$ORIGIN/../nvidia/helper/lib", "$ORIGIN/../torch/lib"]
    assert runpath_of(tiny.binary) == ["/opt/mpi/lib", *relative]
    assert str(tiny.target.site).encode() not in tiny.binary.read_bytes()
    assert tiny.value("tiny._C.standard") == "20"


def test_a_library_in_another_site_packages_than_the_wheels_stays_in_reach(tiny, tmp_path):
    folder = tmp_path / "system/site-packages/nvidia/helper/lib"
    compile_library(folder / "libhelper.so", "int helper() { return 1; }")
    tiny.target.see(tmp_path / "system/site-packages")
    tiny.write(linking(folder, f"-Wl,-rpath,{folder}"), {"m.cpp": NEEDS_HELPER}).install()
    assert tiny.value("tiny._C.standard") == "20"


def test_an_rpath_to_the_build_folder_leads_to_the_wheels_own_copy(tiny):
    folder = tiny.root / "build/helper"
    library = compile_library(folder / "libhelper.so", "int helper() { return 1; }")
    body = linking(folder, f"-Wl,-rpath,{folder}") + "\noptions['package_data'] = {'': ['lib/*']}"
    (tiny.write(body, {"m.cpp": NEEDS_HELPER}).root / "tiny/lib").mkdir()
    (tiny.root / "tiny/lib/libhelper.so").write_bytes(library.read_bytes())
    tiny.install()
    assert runpath_of(tiny.binary) == ["$ORIGIN/lib", "$ORIGIN/../torch/lib"]


def test_a_symbol_whose_name_ends_the_runpath_survives_its_rewriting(tmp_path):
    code = 'extern "C" int lib() { return 1; }'
    path = compile_library(tmp_path / "a.so", code, "-Wl,-rpath,/some/long/folder/lib")
    assert not rewrite_runpath(SharedObject(path), ["$ORIGIN/a/longer/folder"])
    assert rewrite_runpath(SharedObject(path), ["$ORIGIN"])
    assert runpath_of(path) == ["$ORIGIN"]
    assert "lib" in SharedObject(path).defined
    assert rewrite_runpath(SharedObject(path), [])
    assert runpath_of(path) == []


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (NEEDS_HELPER, "undefined symbol: helper(). A source file or a library"),
        (module("other"), "The name in PYBIND11_MODULE or PyInit_ must be the module's own"),
        (module(statements="abort();"), "it crashed (Aborted)"),
    ],
    ids=["undefined symbol", "misnamed", "crash"],
)
def test_a_module_that_cannot_load_fails_the_build_unless_the_audit_only_warns(
    tiny, source, expected
):
    assert expected in tiny.write("", {"m.cpp": source}).failure()
    assert "warning: load: it cannot be loaded" in tiny.build("-Ctorch.audit=warn").stderr
    assert only(tiny.out, "*.whl")


def test_a_module_may_rely_on_its_package_or_on_a_dependency_yet_to_be_installed(tiny, tmp_path):
    library = compile_library(tmp_path / "lib/libhelper.so", "int helper() { return 1; }")
    preload = f"import ctypes; ctypes.CDLL('{library}', ctypes.RTLD_GLOBAL)"
    tiny.write("", {"m.cpp": NEEDS_HELPER, "tiny/__init__.py": preload}).install()
    assert tiny.value("tiny._C.standard") == "20"
    tiny.write(linking(library.parent) + "\noptions['install_requires'] = ['helper-library']")
    (tiny.root / "m.cpp").write_text(NEEDS_HELPER)
    assert "cannot be tried before helper-library is installed" in tiny.build().stderr


def test_a_module_that_ends_its_process_with_status_0_has_not_loaded(tiny):
    message = tiny.write(files={"m.cpp": module(statements="exit(0);")}).failure()
    assert "exited with status 0" in message


def test_the_build_does_not_wait_for_what_a_module_starts(tiny, tmp_path):
    waits = f"timeout 20 sh -c 'until [ -e {tmp_path}/go ]; do sleep 0.1; done'"
    start = f'system("({waits} || touch {tmp_path}/waited) &");'
    tiny.write(files={"m.cpp": module(statements=start)}).build()
    (tmp_path / "go").touch()
    assert not (tmp_path / "waited").exists()


def test_a_module_may_need_a_library_that_appears_during_its_build(tiny, tmp_path):
    built = compile_library(tmp_path / "built/libhelper.so", "int helper() { return 1; }").parent
    # ld.so never looks again into a folder that was missing when the process started.
    late = f"""
if "bdist_wheel" in sys.argv:
    import shutil, time
    time.sleep(1)
    shutil.copytree({str(built)!r}, {str(tmp_path / "late")!r})
"""
    tiny.write(linking(built) + late, {"m.cpp": NEEDS_HELPER})
    assert "passed" in tiny.build(env={"LD_LIBRARY_PATH": tmp_path / "late"}).stderr


def test_a_downloaded_wheel_is_refused_and_the_cure_is_to_compile(tiny, torches, tmp_path):
    ready = tmp_path / "tiny-1.0-py3-none-any.whl"
    tiny.write().build()
    only(tiny.out, "*.whl").rename(ready)
    shutil.rmtree(tiny.root)
    body = f"""
    import shutil
    from setuptools.command.bdist_wheel import bdist_wheel
    class Download(bdist_wheel):
        def run(self):
            if os.getenv("TINY_FORCE_BUILD") != "TRUE":
                shutil.copy("{ready}", self.dist_dir)
    options["cmdclass"] = dict(bdist_wheel=Download)
    """
    torches.install(tiny.target.site, abi=1)
    env = {"TINY_FORCE_BUILD": "FALSE"}
    assert "Set TINY_FORCE_BUILD=TRUE" in tiny.write(body).failure(env=env)
    log = tiny.install("-Ctorch.audit=warn", env=env).stderr
    assert "abi: it was compiled with _GLIBCXX_USE_CXX11_ABI=0" in log
    assert tiny.target.stamp("tiny")["torch"]["cxx11_abi"] is False


def test_the_finished_wheel_has_a_right_record_and_repeats(tiny):
    env = {"SOURCE_DATE_EPOCH": "1700000000", "CXXFLAGS": "-g"}
    tiny.write().build(env=env)
    first = only(tiny.out, "*.whl").read_bytes()
    with zipfile.ZipFile(only(tiny.out, "*.whl")) as wheel:
        record = wheel.read("tiny-1.0.dist-info/RECORD").decode().splitlines()
        rows = {name: (digest, size) for name, digest, size in csv.reader(record)}
        assert list(rows) == wheel.namelist()
        for name in wheel.namelist()[:-1]:
            digest = base64.urlsafe_b64encode(hashlib.sha256(wheel.read(name)).digest())
            assert rows[name] == (f"sha256={digest.decode()[:-1]}", str(len(wheel.read(name))))
    tiny.root = tiny.root.with_name("elsewhere")
    tiny.write().build(env=env)
    assert only(tiny.out, "*.whl").read_bytes() == first


def test_the_stamp_covers_a_neighbour_that_uses_nothing_of_torch(tiny):
    body = "options['ext_modules'].append(Extension('tiny.kernels', ['kernels.c']))"
    tiny.write(body, {"kernels.c": "int kernel;"}).install()
    names = [name.partition(".")[0] for name in tiny.target.stamp("tiny")["binaries"]]
    assert names == ["_C", "kernels"]


def test_a_top_level_module_is_guarded_and_stays_the_module_that_it_was(tiny, torches):
    tiny.write(TOP_LEVEL, {"m.cpp": module("top")}).install()
    file = only(tiny.target.site, "top.*.so")
    code = "import top, sys; print(top.__name__, top.__file__, sys.modules['top'] is top)"
    assert tiny.target.execute(code).stdout == f"top {file} True\n"
    by_hand = "import importlib.util as u; s = u.find_spec('top'); m = u.module_from_spec(s); "
    assert (
        tiny.target.execute(by_hand + "s.loader.exec_module(m); print(m.standard)").stdout == "20\n"
    )
    torches.install(tiny.target.site, "2.9.0", abi=0)
    assert REFUSAL in tiny.target.execute("import top", status=1).stderr
    assert "built for torch 2.8.0" in cli("check", tiny.target.setting, file, status=1).stdout


def test_a_packages_fallback_for_its_module_still_works_under_another_torch(tiny, torches):
    init = "try:\n    from . import _C\nexcept ImportError as error:\n    print(error)"
    tiny.write("", {"tiny/__init__.py": init}).install()
    assert tiny.value("tiny._C.__file__") == str(tiny.binary)
    torches.install(tiny.target.site, "2.9.0", abi=1)
    assert REFUSAL in tiny.target.execute("import tiny").stdout


def test_a_guarded_package_looks_the_same_to_those_who_search_it(tiny, torches):
    tiny.write().install()
    code = """import importlib.util as u, sys, tiny
spec = u.find_spec("tiny._C")
print("torch" in sys.modules, spec.origin, u.module_from_spec(spec).standard)"""
    assert tiny.target.execute(code).stdout == f"False {tiny.binary} 20\n"
    assert list(tiny.target.site.glob("tiny/_C*")) == [tiny.binary]
    torches.install(tiny.target.site, "2.9.0", abi=0)
    assert REFUSAL in tiny.target.execute(code, status=1).stderr


@pytest.mark.parametrize("name", ["tiny._C", "top"])
def test_a_library_that_is_found_by_find_spec_is_guarded_in_its_package(tiny, torches, name):
    init = f'''
    """The docstring."""
    from __future__ import annotations
    import ctypes, importlib.util, sys
    assert "torch" not in sys.modules  # its own set-up comes first
    import torch
    load_library = ctypes.CDLL
    load_library(importlib.util.find_spec("{name}").origin)
    '''
    files = {"tiny/__init__.py": init, "m.cpp": module(name.rpartition(".")[2])}
    tiny.write(f"options['ext_modules'] = [extension('{name}')]", files).install()
    assert tiny.target.execute("import tiny; print(tiny.__doc__)").stdout == "The docstring.\n"
    torches.install(tiny.target.site, "2.9.0", abi=0)
    assert REFUSAL in tiny.target.execute("import tiny", status=1).stderr


def test_the_guard_can_be_left_out_and_a_project_that_asks_for_it_keeps_control(tiny, torches):
    tiny.write().install("-Ctorch.guard=false")
    tiny.write("", {"tiny/late.py": "from . import _torch_guard"}).install()
    torches.install(tiny.target.site, "2.9.0", abi=0)
    assert tiny.value("tiny._C.standard") == "20"
    assert REFUSAL in tiny.target.execute("import tiny.late", status=1).stderr


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (b"", b"\nGUARD\n"),
        (b"# coding: latin-1\r\nx = '\xe9'\r\n", b"# coding: latin-1\r\nGUARD\nx = '\xe9'\r\n"),
        (b"\xef\xbb\xbf@a\ndef f(): 0", b"\xef\xbb\xbfGUARD\n@a\ndef f(): 0"),
        (b"'doc'; x = 1", b"'doc'; GUARD\nx = 1"),
        (b"from __future__ import annotations", b"from __future__ import annotations\nGUARD\n"),
    ],
)
def test_the_guards_import_comes_as_early_as_python_allows(source, expected):
    assert with_statement(source, b"GUARD\n") == expected


def test_a_module_in_an_uninstalled_requirements_package_may_need_its_symbols(tiny):
    setup = "options['install_requires'] = ['engine']"
    assert "undefined symbol" in tiny.write(setup, {"m.cpp": NEEDS_HELPER}).failure()
    setup += "\noptions['ext_modules'] = [extension('engine.wheel_lib._C')]"
    shutil.rmtree(tiny.root / "build")
    log = tiny.write(setup, {"m.cpp": NEEDS_HELPER}).build().stderr
    assert "cannot be tried before engine is installed" in log
