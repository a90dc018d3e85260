"""A real ccache hits across folders, venvs and machines, and never gives a stale object."""

import re
import shutil
import signal
import tarfile
import time

import pytest

from backend.projects import CMAKE, Tiny, module
from backend.servers import distccd, redis
from backend.stacks import write
from backend.standins import write_script
from backend.support import Venv, append, edit, only, run
from backend.wheelhouse import link_packages
from support.programs import needs, without_program

pytestmark = needs("ccache")
SETUP = """
folders = [TORCH + "/include", os.path.abspath("include"), *os.getenv("MORE", "").split()]
sources = ["m.cpp", os.path.abspath("other.cpp")]
options["ext_modules"] = [extension(sources=sources, include_dirs=folders)]
"""
FILES = {
    "m.cpp": module(
        declarations="#include <value.h>",
        statements="""PyModule_AddIntConstant(module, "value", VALUE);
        PyModule_AddStringConstant(module, "file", __FILE__);""",
    ),
    "other.cpp": "const char* other() { return __FILE__; }",
    "include/value.h": "#define VALUE 1\n",
}
WITH_CMAKE = {
    "pyproject.toml": """
        [build-system]
        requires = ["scikit-build-core"]
        build-backend = "scikit_build_core.build"
        [project]
        name = "tiny"
        version = "1.0"
        """,
    "CMakeLists.txt": CMAKE
    + "configure_file(other.cpp made.cpp COPYONLY)\ntarget_sources(_C PRIVATE made.cpp)\n"
    + "target_include_directories(_C PRIVATE include ${CMAKE_BINARY_DIR})",
}


@pytest.fixture
def tiny(tiny, tmp_path):
    tiny.env = {**tiny.env, "CCACHE_DIR": tmp_path / "ccache", "SOURCE_DATE_EPOCH": "1700000000"}
    return tiny.write(SETUP, FILES)


@pytest.fixture
def twin(tiny, torches, tmp_path):
    """The same project, as on another machine: in another folder, venv and cache."""
    venv = Venv.create(tmp_path / "far away/env")
    torches.install(venv.site, abi=0, standard=20)
    link_packages(venv, "pip", "setuptools", "packaging")
    env = {**tiny.env, "TORCH_EXT_BUILD_CACHE_DIR": tmp_path / "twin-cache"}
    return Tiny(tmp_path / "far away/copy", venv, env).write(SETUP, FILES)


def hits(result):
    return re.search(r"built in .*, (\d+ of \d+) files? from ccache", result.stderr)[1]


def binary_of(project):
    return project.binary.read_bytes()


@pytest.mark.slow
def test_an_sdist_hits_in_another_venv_and_gives_the_same_wheel(tiny, twin, tmp_path):
    with tarfile.open(sdist := tmp_path / "tiny-1.0.tar.gz", "w:gz") as archive:
        archive.add(tiny.root, "tiny-1.0")
    tiny.root, twin.root = sdist, shutil.copyfile(sdist, twin.root.with_name(sdist.name))
    assert hits(tiny.install()) == "0 of 2"
    assert hits(twin.install()) == "2 of 2"
    assert binary_of(twin) == binary_of(tiny)
    twin.install(env={"CCACHE_DISABLE": "1"})
    assert binary_of(twin) == binary_of(tiny)


def test_debug_information_hits_too_and_names_no_other_builders_folder(tiny, twin, tmp_path):
    assert hits(tiny.install("-Ctorch.debug-info=true")) == "0 of 2"
    assert hits(twin.install("-Ctorch.debug-info=true")) == "2 of 2"
    assert ".debug_info" in run("readelf", "-S", twin.binary).stdout
    assert bytes(tmp_path) not in binary_of(twin)


@pytest.mark.slow
def test_a_cmake_project_hits_under_isolation_with_its_generated_source(tiny, twin):
    for project, expected in ((tiny, "0 of 2"), (twin, "2 of 2")):
        (project.write(None, FILES | WITH_CMAKE).root / "setup.py").unlink()
        assert hits(project.install(isolated=True)) == expected
    assert twin.value("tiny._C.value") == "1"


def test_whatever_decides_an_object_makes_a_miss(tiny, twin, torches):
    tiny.build()
    edit(twin.root / "include/value.h", "1", "2")
    assert hits(twin.install()) == "1 of 2"
    assert twin.value("tiny._C.value") == "2"
    append(twin.target.site / "torch/include/ATen/ATen.h", "extern int new_in_torch;")
    assert hits(twin.build()) == "1 of 2"
    torches.install(twin.target.site, "2.9.0", abi=1, standard=20)
    assert hits(twin.build()) == "1 of 2"  # the other file's text does not depend on the ABI
    assert hits(twin.build(env={"CXXFLAGS": "-O1"})) == "0 of 2"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("directives", "new", "value"),
    [
        ("#include <value.h>", "first/value.h", 5),
        ('#include "value.h"', "value.h", 5),
        ("#include <elf.h>\n#ifndef VALUE\n#define VALUE 1\n#endif", "first/elf.h", 5),
        (
            "#if __has_include(<a/b.h>)\n#include <a/b.h>\n#else\n#define VALUE 1\n#endif",
            "first/a/b.h",
            5,
        ),
        (
            "#define H __has_include\n#define VALUE 1\n#if H(<b.h>)\n#define VALUE 5\n#endif",
            "first/b.h",
            5,
        ),
        ("#include <value.h>", "first/unrelated.h", 1),
    ],
    ids=["earlier", "beside the source", "a system header", "a probe", "a macro", "unrelated"],
)
def test_a_new_header_makes_a_miss_if_it_would_be_found(tiny, twin, directives, new, value):
    for project in (tiny, twin):
        project.write(SETUP.replace("[TORCH", '[os.path.abspath("first"), TORCH'), FILES)
        edit(project.root / "m.cpp", "#include <value.h>", directives)
        (project.root / "first/a").mkdir(parents=True)
    tiny.build()
    (twin.root / new).write_text("#define VALUE 5\n")
    for expected in ("1 of 2" if value == 5 else "2 of 2", "2 of 2"):
        assert hits(twin.install()) == expected
        assert twin.value("tiny._C.value") == str(value)


def test_two_outside_folders_are_told_apart(tiny, tmp_path):
    (tiny.root / "include/value.h").unlink()
    for value in "34":
        (tmp_path / value).mkdir()
        (tmp_path / value / "value.h").write_text(f"#define VALUE {value}\n")
        tiny.install(env={"MORE": tmp_path / value})
        assert tiny.value("tiny._C.value") == value


def test_two_checkouts_get_their_own_system_headers(tiny, twin):
    setup = SETUP + "options['ext_modules'][0].extra_compile_args = flags"
    setup = "flags = ['-isystem', os.getcwd() + '/../deps']" + setup
    for value, project in enumerate((tiny, twin), 3):
        project.write(setup, {**FILES, "../deps/value.h": f"#define VALUE {value}\n"})
        (project.root / "include/value.h").unlink()
        project.install()
        assert project.value("tiny._C.value") == str(value)


@pytest.mark.slow
@pytest.mark.parametrize("variable", ["CPATH", "CXXFLAGS"])
def test_a_new_header_in_any_kind_of_search_path_makes_a_miss(tiny, tmp_path, variable):
    (tiny.root / "include/value.h").unlink()
    (tmp_path / "4").mkdir()
    text = "{0}/4:{0}/3" if variable == "CPATH" else "-idirafter {0}/4 -idirafter{0}/3"
    for value in "34":
        (tmp_path / value).mkdir(exist_ok=True)
        (tmp_path / value / "value.h").write_text(f"#define VALUE {value}\n")
        tiny.install(env={variable: text.format(tmp_path)})
        assert tiny.value("tiny._C.value") == value


def test_an_object_that_names_an_outside_folder_hits_only_for_that_folder(tiny, tmp_path):
    (tiny.root / "include/value.h").unlink()
    for name, expected in (("a", "0 of 2"), ("b", "1 of 2"), ("b", "2 of 2")):
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "value.h").write_text("#define VALUE 1\nauto where = __FILE__;\n")
        assert hits(tiny.install(env={"MORE": tmp_path / name})) == expected
        assert bytes(tmp_path / name) in binary_of(tiny)


@needs("clang++")
def test_another_compiler_behind_one_script_makes_a_miss(tiny, tmp_path):
    wrapper = write_script(tmp_path / "bin/mpicxx", 'exec "$REAL" "$@"')
    for compiler in ("g++", "clang++"):
        assert hits(tiny.install(env={"CXX": wrapper, "REAL": compiler})) == "0 of 2"


@pytest.mark.slow
@pytest.mark.parametrize("directive", [".incbin", ".INCBIN", ".include"])
def test_an_embedded_file_is_never_stale(tiny, directive):
    embedding = rf'asm(".data\ndata: {directive} \"data.txt\"\n.text"); extern "C" char data[];'
    source = module("_C", embedding, 'PyModule_AddIntConstant(module, "value", data[0] - 48);')
    for value in "12":
        data = f".byte {ord(value)}\n" if directive == ".include" else value
        tiny.write("", {"m.cpp": source, "data.txt": data}).install()
        assert tiny.value("tiny._C.value") == value


def test_a_hit_repeats_the_warnings_and_a_miss_shows_an_error_once(tiny, twin):
    for project in (tiny, twin):
        append(project.root / "other.cpp", "#warning mind this")
        assert project.build("-v").stderr.count("warning: #warning mind this") == 1
    append(twin.root / "other.cpp", "#error not this")
    only(twin.out, "*.whl").unlink()
    assert "error: #error not this" in twin.failure()


def test_a_hit_with_more_warnings_than_a_pipe_holds_ends(tiny):
    append(tiny.root / "other.cpp", f"#warning {'long ' * 50}\n" * 500)
    for expected in ("0 of 2", "2 of 2"):
        assert hits(tiny.build(seconds=120)) == expected


@pytest.mark.slow
@needs("redis-server")
def test_two_machines_share_through_redis_and_outlive_it(tiny, twin, tmp_path):
    def build(project, local):
        env = {"CCACHE_REMOTE_STORAGE": address, "CCACHE_DIR": tmp_path / local}
        result = project.install(env=env)
        assert ("cannot use its remote storage" in result.stderr) == (local in ("third", "fourth"))
        return hits(result)

    with redis(tmp_path, "sesame") as (server, port):
        address = f"redis://sesame@127.0.0.1:{port}|read-only"
        assert build(twin, "unreviewed") == "0 of 2"
        address = address.removesuffix("|read-only")
        assert build(tiny, "first") == "0 of 2"
        assert build(twin, "second") == "2 of 2"
        assert binary_of(twin) == binary_of(tiny)
        server.send_signal(signal.SIGSTOP)  # it accepts connections, and never answers
        address += "|operation-timeout=200"
        assert build(twin, "third") == "0 of 2"
    assert build(twin, "fourth") == "0 of 2"
    assert binary_of(twin) == binary_of(tiny)


def test_two_machines_share_through_a_folder(tiny, twin, tmp_path):
    env = {"CCACHE_REMOTE_STORAGE": f"file:{tmp_path}/shared"}
    assert hits(tiny.install(env=env)) == "0 of 2"
    assert hits(twin.install(env={**env, "CCACHE_DIR": tmp_path / "second"})) == "2 of 2"


@pytest.mark.slow
@needs("distccd")
def test_distcc_compiles_the_misses_elsewhere_or_else_here(tiny, twin, tmp_path):
    with distccd(tmp_path) as (_, port):
        env = {"CCACHE_PREFIX": "distcc", "DISTCC_HOSTS": f"127.0.0.1:{port}/2"}
        env["DISTCC_DIR"] = tmp_path
        assert hits(tiny.install(env={**env, "DISTCC_FALLBACK": "0"})) == "0 of 2"
        assert hits(twin.install(env=env)) == "2 of 2"
    assert (tmp_path / "distccd.log").read_text().count("COMPILE_OK") == 2
    edit(twin.root / "include/value.h", "1", "2")
    assert hits(twin.install(env=env)) == "1 of 2"
    assert twin.value("tiny._C.value") == "2"


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault",
    [
        {"CCACHE_DIR": "/proc/nowhere"},
        {"CCACHE_REMOTE_STORAGE": "redis://sesame@127.0.0.1:port"},
        {"CCACHE_MAXSIZE": "plenty"},
    ],
    ids=["no folder", "a mistyped address", "a mistyped setting"],
)
def test_a_broken_ccache_fails_no_build(tiny, fault):
    assert hits(result := tiny.install(env=fault)) == "0 of 2"
    assert "sesame" not in result.stderr
    assert tiny.value("tiny._C.value") == "1"


def test_a_compile_that_fails_only_under_sccache_is_done_without_it(tiny, tmp_path):
    sccache = write_script(tmp_path / "bin/sccache", "echo 'fatbinary fatal: no file' >&2; exit 1")
    log = tiny.install(env={"CXX": f"{sccache} g++"}).stderr
    assert f"compiling without {sccache}, which failed: fatbinary fatal" in log
    assert tiny.value("tiny._C.value") == "1"


@pytest.mark.slow
@pytest.mark.parametrize("ccache", [{}, {"CCACHE_DISABLE": "1"}], ids=["ccache", "none"])
def test_a_kept_cmake_folder_compiles_only_what_was_edited(tiny, ccache):
    (tiny.write(None, FILES | WITH_CMAKE).root / "setup.py").unlink()
    link_packages(tiny.target, "scikit_build_core", "pathspec")

    def count():
        log = tiny.install("-v", "-Cbuild-dir=build", env=ccache).stderr
        return log.count("Building CXX object"), log.count("Linking CXX")

    assert count() == (2, 1)
    assert count() == (0, 0)
    time.sleep(0.05)
    edit(tiny.root / "include/value.h", "1", "2")
    assert count() == (1, 1)
    assert tiny.value("tiny._C.value") == "2"


@pytest.mark.slow
def test_a_file_with_the_same_text_is_not_compiled_again_for_another_torch(tiny, torches):
    tiny.build()
    root = torches.install(tiny.target.site, "2.9.0", abi=0, standard=20)
    edit(root / "_C.py", "_cxxabi1011", "_cxxabi1016")
    append(root / "include/ATen/ATen.h", "extern int new_in_torch;")
    assert hits(tiny.build()) == "1 of 2"
    # With -g3 an object lists its macros.
    tiny.build(env={"CXXFLAGS": "-g3", "CFLAGS": "-g3"})
    edit(root / "_C.py", "_cxxabi1016", "_cxxabi1017")
    assert hits(tiny.build(env={"CXXFLAGS": "-g3", "CFLAGS": "-g3"})) == "0 of 2"


@pytest.mark.slow
def test_a_ccache_that_cannot_be_fetched_costs_one_warning(stack, tmp_path):
    env = {"PATH": without_program(stack.env["PATH"], "ccache", tmp_path / "bin")}
    folder = write(stack.project("ops"), {f"part{n}.c": "" for n in range(3)})
    for count in (1, 0):
        said = stack.install(folder, env=env).stderr
        assert said.count("apt install ccache") == count and "no compiler cache" in said
