"""When torch's headers are precompiled, and that a source never means anything else for it."""

import os
import re
import shutil

import pytest

from backend.projects import CMAKE, FIND_TORCH, module
from backend.support import append
from support.programs import needs

SETUP = """
import glob
sources = ["m.cpp", *sorted(glob.glob("part*.cpp"))]
options["ext_modules"] = [extension(sources=sources, include_dirs=["inc", TORCH + "/include"])]
"""
INCLUDE = "#include <ATen/ATen.h>\n"
# As torch's own, it has a guard and follows a macro.
HEADER = "#pragma once\n#ifndef MODE\n#define MODE 1\n#endif\nconstexpr int mode = MODE;\n"
MAIN = module("_C", "int part0();", 'PyModule_AddIntConstant(module, "mode", part0());')


@pytest.fixture
def tiny(tiny, tmp_path):
    header = tiny.target.site / "torch/include/ATen/ATen.h"
    header.write_text(HEADER + header.read_text())
    cache = {"TORCH_EXT_BUILD_CACHE_DIR": tmp_path / "cache", "CCACHE_DIR": tmp_path / "ccache"}
    tiny.env = {**tiny.env, **cache, "CCACHE_DISABLE": "1", "SOURCE_DATE_EPOCH": "1700000000"}
    return tiny


def write(tiny, first=INCLUDE, count=5, **files):
    parts = {
        f"part{n}.cpp": f"{INCLUDE if n else first}int part{n}() {{ return mode; }}\n"
        for n in range(count)
    }
    headers = {f"inc/{name}.h": text for name, text in files.items()}
    return tiny.write(SETUP, {"m.cpp": MAIN, **parts, **headers})


def users(result):
    found = re.search(r"built in .*?(?:, (\d+) with precompiled headers)?$", result.stderr, re.M)
    return int(found[1] or 0)


def rebuild(tiny, *options, **how):
    shutil.rmtree(tiny.root / "build", ignore_errors=True)
    return tiny.install(*options, **how)


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["g++", pytest.param("clang++", marks=needs("clang++"))])
@pytest.mark.parametrize("debug", ["false", "true"])
def test_one_header_serves_each_copy_and_the_wheels_are_identical(tiny, tmp_path, compiler, debug):
    wheels, env = [], {"CC": compiler, "CXX": compiler}
    for folder, cache in (("a", "cache"), ("b", "cache"), ("c", "other")):
        tiny.root = tmp_path / folder / "tiny"
        options = [f"-Ctorch.debug-info={debug}", f"-Ctorch.cache-dir={tmp_path / cache}", "-v"]
        result = write(tiny).install(*options, env=env)
        assert users(result) == 5
        assert ("torch's headers, precompiled" in result.stderr) == (folder != "b")
        wheels.append(tiny.binary.read_bytes())
    assert wheels[0] == wheels[1] == wheels[2]
    assert tiny.value("tiny._C.mode") == "1"


def test_the_compiler_really_takes_the_precompiled_file(tiny):
    log = write(tiny).build("-v", env={"CPPFLAGS": "-H"}).stderr
    assert len(re.findall(r"^! .*torch\.h\.gch$", log, re.M)) == 5


def test_there_is_none_for_a_few_files_or_against_the_setting(tiny, tmp_path):
    assert users(write(tiny, count=3).build()) == 0
    assert users(rebuild(write(tiny), "-Ctorch.precompile-headers=false")) == 0
    assert not list(tmp_path.glob("cache/v2-*/headers/*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "mode", "expected"),
    [
        (f"// A comment\n/* and\nanother */\n#include <vector>\n{INCLUDE}", 1, 5),
        ('#include "own.h"\n', 1, 5),
        (f"#define UNRELATED 2\n{INCLUDE}", 1, 5),
        (f"{INCLUDE}#undef MODE\n#define MODE 2\n", 1, 5),
        (f"#define MODE 2\n{INCLUDE}", 2, 4),
        (f'#include "sets.h"\n{INCLUDE}', 2, 4),
        (f"#ifndef MODE\n#define MODE 2\n#endif\n{INCLUDE}", 2, 4),
        (f"#if 0\n{INCLUDE}#endif\nconst int mode = 2;\n", 2, 4),
        (f"namespace n {{\nconst int two = 2;\n}}\n#define MODE n::two\n{INCLUDE}", 2, 4),
        (f"#pragma pack(1)\n{INCLUDE}#pragma pack()\n", 1, 4),
        ("const int mode = 2;\n", 2, 4),
    ],
)
def test_a_source_uses_it_only_if_that_cannot_change_its_meaning(tiny, first, mode, expected):
    write(tiny, first, own=f"#pragma once\n{INCLUDE}struct Own {{}};\n", sets="#define MODE 2\n")
    assert users(tiny.install()) == expected
    assert tiny.value("tiny._C.mode") == str(mode)


@pytest.mark.slow
def test_a_projects_copy_of_a_header_that_torch_includes_is_noticed(tiny):
    include = tiny.target.site / "torch/include"
    (include / "mode.h").write_text("")
    (include / "ATen/ATen.h").write_text(
        (include / "ATen/ATen.h").read_text().replace("#ifndef", "#include <mode.h>\n#ifndef")
    )
    assert users(write(tiny, other="").install()) == 5
    assert users(rebuild(write(tiny, mode=""))) == 5
    assert users(rebuild(write(tiny, mode="#define MODE 2\n"))) == 0
    assert tiny.value("tiny._C.mode") == "2"


@pytest.mark.slow
def test_a_changed_torch_header_or_a_damaged_file_is_precompiled_again(tiny, tmp_path):
    write(tiny).build()
    header = tiny.target.site / "torch/include/ATen/ATen.h"
    header.write_text(header.read_text().replace("MODE 1", "MODE 3"))
    assert users(rebuild(tiny)) == 5
    assert tiny.value("tiny._C.mode") == "3"
    max(tmp_path.glob("cache/v2-*/headers/*/*.gch"), key=os.path.getmtime).write_bytes(b"gpch")
    assert users(rebuild(tiny)) == 5
    assert tiny.value("tiny._C.mode") == "3"


def test_an_error_in_a_source_is_its_own_message(tiny):
    append(write(tiny).root / "part2.cpp", "int wrong = missing;")
    assert re.search(r"part2.cpp:4:\d+: error: .missing. was not declared", tiny.failure())


@pytest.mark.slow
@needs("ccache")
def test_ccache_hits_without_making_the_header_and_still_sees_what_it_holds(tiny, tmp_path):
    tiny.env = {name: value for name, value in tiny.env.items() if name != "CCACHE_DISABLE"}
    assert users(write(tiny).install()) == 5
    other = f"-Ctorch.cache-dir={tmp_path / 'other'}"
    assert "6 of 6 files from ccache" in rebuild(tiny, other).stderr
    assert not list(tmp_path.glob("other/v2-*/headers/*"))
    header = tiny.target.site / "torch/include/ATen/ATen.h"
    header.write_text(header.read_text().replace("MODE 1", "MODE 3"))
    assert "0 of 6 files from ccache" in rebuild(tiny).stderr
    assert tiny.value("tiny._C.mode") == "3"


@pytest.mark.parametrize("generator", ["Ninja", "Unix Makefiles"])
def test_cmake_lists_its_files_too(tiny, generator):
    parts = " ".join(f"part{n}.cpp" for n in range(5))
    files = {**FIND_TORCH, "CMakeLists.txt": CMAKE.replace("m.cpp", f"m.cpp {parts}")}
    (write(tiny).root / "setup.py").unlink()
    tiny.write(
        None, {name: files[name] for name in ("CMakeLists.txt", "pyproject.toml")} | {"m.cpp": MAIN}
    )
    assert users(tiny.install(isolated=True, env={"CMAKE_GENERATOR": generator})) == 5
    assert tiny.value("tiny._C.mode") == "1"
