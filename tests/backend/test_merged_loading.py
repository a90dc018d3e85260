"""The ways in which packages reach their binaries, each in a merged wheel."""

import pytest

from backend.merging import Merging, edited, telling
from backend.support import only, run

LIBRARY = """
#include <ATen/ATen.h>
extern "C" const char* built_for() {
  if (!*STAND_IN_VERSION) c10::detail::torchCheckFail("", "", 0, std::string());
  return STAND_IN_VERSION;
}
void use() { c10::detail::torchCheckFail("", "", 0, std::string()); }
"""
OPENING = """
import ctypes, glob, importlib.machinery, os, torch
here = os.path.dirname(__file__)
library = ctypes.CDLL(@PATH@)
library.built_for.restype = ctypes.c_char_p
torch = library.built_for().decode()
"""
# A library that is linked by hand, as projects with a CMake or a Makefile beside setup.py do.
LINKED = """
os.makedirs("tiny/lib", exist_ok=True)
subprocess.check_call([os.environ["CXX"], "-shared", "-fPIC", "lib.cpp", f"-I{TORCH}/include",
    f"-L{TORCH}/lib", "-lc10", *@SONAME@, "-o", "tiny/lib/libcore.so"])
options["package_data"] = {"": ["lib/*"]}
options["ext_modules"] = [extension(libraries=["core"], runtime_library_dirs=@RPATH@,
    library_dirs=[TORCH + "/lib", "tiny/lib"])]
"""
THROUGH_LIBRARY = telling(declarations='extern "C" const char* built_for();', value="built_for()")
# As Cython's, it is made in two phases, and reads its own __file__.
MULTI_PHASE = """
#include <Python.h>
static int run(PyObject* module) { return PyModule_GetFilenameObject(module) ? 0 : -1; }
static PyModuleDef_Slot slots[] = {{Py_mod_exec, (void*)run}, {0, nullptr}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "tiny", nullptr, 0, nullptr, slots};
PyMODINIT_FUNC PyInit_tiny() { return PyModuleDef_Init(&definition); }
"""
FIND_SPEC = "importlib.machinery.PathFinder.find_spec('{}', [here])"


@pytest.fixture
def merging(tiny, torches):
    return Merging(tiny, torches)


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), ("-Ctorch.guard=false",)], ids=["guarded", "unguarded"])
def test_a_top_level_module(merging, options):
    merging.tiny.write("options['ext_modules'] = [extension('top')]", {"m.cpp": telling("top")})
    merging.install(*options)
    merging.assert_serves_both("import top; print(top.torch)")
    assert bool(list(merging.tiny.target.site.glob("_torch*.pth"))) == bool(options)


def test_a_module_that_another_distribution_opens_by_its_path(merging):
    setup = "options.update(packages=[], ext_modules=[extension('engine.wheel_lib.ext')])"
    merging.tiny.write(setup, {"m.cpp": telling("ext")})
    merging.install()
    merging.assert_serves_both(f"""
import glob, importlib.util as u
(path,) = glob.glob("{merging.tiny.target.site}/engine/wheel_lib/ext*.so")
print(u.module_from_spec(u.spec_from_file_location("ext", path)).torch)""")
    code = "import sys; print('torch' in sys.modules); import ctypes; ctypes.CDLL(sys.argv[1])"
    path = only(merging.tiny.target.site, "engine/wheel_lib/ext*.so")
    assert run(merging.tiny.target.python, "-c", code, path).stdout == "False\n"


def test_a_package_whose_init_is_compiled(merging):
    setup = "options['ext_modules'] += [extension('tiny.__init__', ['init.cpp'])]"
    merging.tiny.write(setup, {"m.cpp": telling(), "init.cpp": MULTI_PHASE})
    merging.install()
    merging.assert_serves_both("import torch, tiny._C as m; print(m.torch)")


@pytest.mark.slow
@pytest.mark.parametrize(
    "path",
    [
        FIND_SPEC.format("_ops") + ".origin",
        "*glob.glob(here + '/*.so')",
        "min(glob.glob(here + '/_ops*'))",
    ],
)
def test_a_library_that_is_looked_up_and_opened(merging, path):
    files = {"m.cpp": LIBRARY, "tiny/__init__.py": OPENING.replace("@PATH@", path)}
    merging.tiny.write("options['ext_modules'] = [extension('tiny._ops')]", files)
    merging.install()
    merging.assert_serves_both("import tiny; print(tiny.torch)")


@pytest.mark.slow
@pytest.mark.parametrize("lookup", ["find_spec", "glob"])
def test_a_library_that_only_some_builds_have(merging, lookup):
    setup = """
    names = ["_cpu", "_gpu"] if torch.__version__ == "2.8.0" else ["_cpu"]
    options["ext_modules"] = [extension(f"tiny.{name}") for name in names]
    subprocess.run(["rm", "-rf", "build"])"""
    found = f"({FIND_SPEC.format('_gpu')} or {FIND_SPEC.format('_cpu')}).origin"
    path = found if lookup == "find_spec" else "max(glob.glob(here + '/*.so'))"
    merging.tiny.write(
        setup, {"m.cpp": LIBRARY, "tiny/__init__.py": OPENING.replace("@PATH@", path)}
    )
    if lookup == "glob":
        text = merging.refusal(merging.build("2.4.0"), merging.build("2.8.0"))
        assert "cannot serve tiny/_gpu." in text and "only some builds have it" in text
    else:
        merging.install()
        merging.assert_serves_both("import tiny; print(tiny.torch)")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("soname", "rpath", "init"),
    [
        ([], ["$ORIGIN/lib"], ""),
        (["-Wl,-soname,libcore.so"], ["$ORIGIN/lib"], ""),
        (["-Wl,-soname,libcore.so"], [], OPENING.replace("@PATH@", "here + '/lib/libcore.so'")),
    ],
    ids=["no soname", "soname", "opened first"],
)
def test_a_library_that_a_module_links(merging, soname, rpath, init):
    setup = LINKED.replace("@SONAME@", str(soname)).replace("@RPATH@", str(rpath))
    merging.tiny.write(
        setup, {"m.cpp": THROUGH_LIBRARY, "lib.cpp": LIBRARY, "tiny/__init__.py": init}
    )
    wheel = merging.install()
    merging.assert_serves_both("import tiny._C as m; print(m.torch)")
    third = merging.build("2.9.0")
    alone = merging.tiny.root.parent.glob("for-*/*.whl")
    assert (
        merging.merge(wheel, third).read_bytes() == merging.merge(*alone, name="all").read_bytes()
    )


def test_what_python_does_not_open_is_refused_by_name(merging, tmp_path):
    setup = "options['ext_modules'] += [extension('tiny.plugin', ['lib.cpp'])]"
    merging.tiny.write(setup, {"lib.cpp": LIBRARY})
    wheel = merging.build("2.8.0")
    text = merging.refusal(wheel)
    assert "cannot serve tiny/plugin." in text and "no Python file loads one" in text
    reading = {"tiny/info.py": "CDLL(open('_torch_stamp.json'))"}
    assert "cannot serve tiny/info.py" in merging.refusal(edited(wheel, tmp_path / "a", reading))

    by_cffi = {"tiny/ffi.py": "cffi.FFI().dlopen(path) or CDLL"}
    assert "what cffi opens" in merging.refusal(edited(wheel, tmp_path / "b", by_cffi))

    opener = 'auto path = "/plugin" SUFFIX;'
    setup += """
suffix = '"%s"' % sysconfig.get_config_var("EXT_SUFFIX")
options["ext_modules"][0].define_macros = [("SUFFIX", suffix)]"""
    merging.tiny.write(setup, {"m.cpp": telling(declarations=opener), "tiny/load.py": "CDLL"})
    assert "may open it by name" in merging.refusal(merging.build("2.8.0"))


def test_a_library_that_a_program_links_is_refused(merging):
    setup = LINKED.replace("@SONAME@", "[]").replace("@RPATH@", "['$ORIGIN/lib']")
    setup += """subprocess.check_call([os.environ["CXX"], "tool.cpp", "-Wl,--no-as-needed",
    "-Ltiny/lib", "-lcore", "-Wl,--allow-shlib-undefined", "-o", "tiny/lib/tool"])"""
    files = {"m.cpp": THROUGH_LIBRARY, "lib.cpp": LIBRARY, "tool.cpp": "int main() {}"}
    merging.tiny.write(setup, files)
    assert "the program tiny/lib/tool links it" in merging.refusal(merging.build("2.8.0"))
