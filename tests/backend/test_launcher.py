"""Every way of calling a compiler reaches the launcher. The module loads only if it did."""

import shutil

import pytest

from backend.projects import CMAKE
from backend.standins import write_script
from backend.support import Venv, only, runpath_of
from support.programs import needs

COMPILE = """
class Build(build_ext):
    def build_extension(self, extension):
        out = os.path.abspath(self.get_ext_fullpath(extension.name))
        os.makedirs(os.path.dirname(out), exist_ok=True)
        python = sysconfig.get_path("include")
        flags = ["-std=c++11", "-fPIC", f"-I{TORCH}/include", f"-I{python}"]
        link = ["-shared", "m.cpp", "-L" + TORCH + "/lib", "-lc10", "-o", out]
        @CALL@
options["cmdclass"] = {"build_ext": Build}
"""
CMAKE_CALL = (
    "for step in (['-S.', '-Bb', '-GNinja', '-DPython_EXECUTABLE=' + sys.executable, @MORE@], "
    "['--build', 'b'], ['--install', 'b', '--prefix', self.build_lib]): "
    "subprocess.run(['cmake', *step], check=True)"
)

GXX = shutil.which("g++")


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        "subprocess.run([os.environ['CXX'], *flags, *link], check=True)",
        "subprocess.run(['g++', *flags, *link], check=True)",
        "open('a b.rsp', 'w').write('@inner\\n' + ' '.join(link)); "
        "open('inner', 'w').write(' '.join(map(repr, flags))); "
        "subprocess.run(['c++', '@a b.rsp'], check=True)",
        "open('long', 'w').write(' '.join([*flags, *link, *['-Wl,-O1'] * 14000])); "
        "subprocess.run(['c++', '@long'], check=True)",
        CMAKE_CALL.replace("@MORE@", ""),
        CMAKE_CALL.replace("@MORE@", f"'-DCMAKE_CXX_COMPILER={GXX}'"),
    ],
    ids=["CXX", "PATH", "response files", "a long command", "CMake", "CMake with a fixed compiler"],
)
def test_a_custom_build_ext_follows_the_plan_and_is_stamped(tiny, call):
    log = tiny.write(COMPILE.replace("@CALL@", call), {"CMakeLists.txt": CMAKE}).install()
    assert tiny.value("tiny._C.standard") == "20"
    assert "as torch 2.8.0 needs" in log.stderr
    assert runpath_of(tiny.binary) == ["$ORIGIN/../torch/lib"]
    assert tiny.target.stamp("tiny")["torch"]["cxx11_abi"] is False


@pytest.mark.slow
def test_a_folder_that_cmake_has_used_builds_again_for_another_torch(tiny, torches, tmp_path):
    call = CMAKE_CALL.replace("@MORE@", "'-DCMAKE_BUILD_TYPE=Release'")
    cached = CMAKE.replace(
        "Python_add_library",
        'set(torch "${torch}" CACHE PATH "")\nunset(torch)\nPython_add_library',
    )
    tiny.write(COMPILE.replace("@CALL@", call), {"CMakeLists.txt": cached})
    tiny.build(isolated=True, env={"TMPDIR": tmp_path})
    assert not [path for path in tiny.root.rglob("CMakeCache.txt") if "/env/" in path.read_text()]
    tiny.build()
    tiny.target = Venv.create(tmp_path / "other").see(tiny.target.site)
    torches.install(tiny.target.site, "2.9.0", abi=1)
    tiny.install()
    assert tiny.value("tiny._C.standard") == "17"


def test_setuptools_builds_in_its_usual_folder_and_packages_nothing_stale(tiny, torches):
    tiny.write("options['ext_modules'].append(extension('tiny.old._C'))").build()
    torches.install(tiny.target.site, "2.9.0", abi=1)
    tiny.write().install()
    assert only(tiny.root, "build/lib.*/tiny/_C*.so")
    assert not list(tiny.target.site.glob("tiny/old"))
    assert tiny.value("tiny._C.standard") == "17"


def test_a_compiler_that_setup_py_chooses_by_its_path_is_used_and_corrected(tiny, tmp_path):
    own = write_script(tmp_path / "own/g++", f'touch "$0.ran"; exec {GXX} "$@"')
    tiny.write(f"os.environ['CC'] = os.environ['CXX'] = '{own}'").install()
    assert tiny.value("tiny._C.standard") == "20"
    assert (tmp_path / "own/g++.ran").exists()


@needs("ccache")
def test_compilers_of_several_words_work_and_name_the_cache(tiny, tmp_path):
    logging = f'echo "$@" >> "$0.log"; exec {shutil.which("ccache")} "$@"'
    cache = write_script(tmp_path / "cache/ccache", logging)
    env = {"CXX": f"{cache} env g++ -DFROM_CXX=7", "CC": f"{cache} gcc"}
    source = tiny.write().root / "m.cpp"
    source.write_text(source.read_text() + "static_assert(FROM_CXX == 7);")
    tiny.install(env=env)
    assert " -c " in (tmp_path / "cache/ccache.log").read_text()
    assert tiny.value("tiny._C.standard") == "20"


@pytest.mark.parametrize(
    ("read", "given", "expected"),
    [
        ("os.environ.setdefault('MAX_JOBS', 'own')", {}, "own"),
        ("os.environ.setdefault('MAX_JOBS', 'own')", {"MAX_JOBS": "7"}, "7"),
        ("os.environ['MAX_JOBS'].isdecimal()", {}, "True"),
    ],
)
def test_our_guess_of_the_jobs_leaves_room_for_a_projects_default(tiny, read, given, expected):
    body = f"print('JOBS', {read}); options['ext_modules'] = []"
    assert f"JOBS {expected}\n" in tiny.write(body).build("-v", env=given).stderr


def test_a_rocm_torchs_helpers_are_left_to_do_their_own_work(tiny, torches):
    root = torches.install(tiny.target.site, hip="6.3", abi=0)
    (root / "utils").mkdir()
    helpers = "CUDA_HOME = CUDAExtension = 'its own'\n_get_num_workers = lambda verbose: None"
    (root / "utils/cpp_extension.py").write_text(f"{helpers}\nget_cxx_compiler = lambda: 'c++'")
    body = "from torch.utils import cpp_extension as c; print('SEEN', c.CUDA_HOME, c.CUDAExtension)"
    log = tiny.write(body).build("-v").stderr
    assert "SEEN its own its own" in log
    assert "install a CUDA build" not in log


def test_a_cache_that_cannot_hold_programs_does_not_stop_a_build(tiny, tmp_path):
    (tmp_path / "file").touch()
    for folder in (tmp_path / "file/below", tmp_path / "my cache"):
        tiny.write().install(f"-Ctorch.cache-dir={folder}")
        assert tiny.value("tiny._C.standard") == "20"
