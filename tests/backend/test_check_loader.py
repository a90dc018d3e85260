"""`check` beside the real loader: each binary is also loaded, in a child of the target's Python."""

import json
import struct
import sysconfig
import zipfile

import pytest

from backend.standins import compile_library, write_driver
from backend.support import cli

CODE = """
namespace c10 { int only_in_the_stand_in(); }
extern "C" int helper();
int use() { return c10::only_in_the_stand_in() + helper(); }
"""
HELPER = 'extern "C" int helper() { return 1; }'
OLD_RPATH, RUNPATH = "-Wl,--disable-new-dtags,-rpath,", "-Wl,--enable-new-dtags,-rpath,"
SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")
PLATFORM = sysconfig.get_platform().replace("-", "_")


@pytest.fixture
def link(venv, torches):
    torch = torches.install(venv.site)
    return lambda path, *flags, code=CODE: compile_library(
        path, code, torch / "lib/libc10.so", *flags
    )


@pytest.fixture
def judge(venv):
    """Return a binary's findings, having made sure that `check` and the loader agree."""

    def findings(binary, *, loads, env=None, first="pass"):
        code = f"import ctypes, torch; {first}; ctypes.CDLL({str(binary)!r})"
        venv.execute(code, env=env, status=0 if loads else None)
        report = cli("check", "--json", venv.setting, binary, env=env, status=0 if loads else 1)
        return json.loads(report.stdout)["binaries"][0]["findings"]

    return findings


def wheel_of(folder, name="p-1-py3-none-any.whl"):
    with zipfile.ZipFile(wheel := folder.with_name(name), "w") as archive:
        for path in folder.rglob("*"):
            archive.write(path, path.relative_to(folder))
    return wheel


@pytest.mark.parametrize(("kind", "loads"), [(OLD_RPATH, True), (RUNPATH, False)])
def test_only_an_rpath_serves_the_libraries_below(link, judge, tmp_path, kind, loads):
    deep = compile_library(tmp_path / "lib/libdeep.so", "")
    helper = compile_library(tmp_path / "lib/libhelper.so", HELPER, deep)
    found = judge(link(tmp_path / "p/_C.so", helper, kind + "$ORIGIN/../lib"), loads=loads)
    assert [finding["details"] for finding in found] == ([] if loads else [["libdeep.so"]])


@pytest.mark.parametrize(("kind", "loads"), [(OLD_RPATH, True), (RUNPATH, False)])
def test_ld_library_path_comes_between_rpath_and_runpath(link, judge, tmp_path, kind, loads):
    helper = compile_library(tmp_path / "lib/libhelper.so", HELPER)
    other = compile_library(tmp_path / "other/libhelper.so", "")
    binary = link(tmp_path / "p/_C.so", helper, kind + "${ORIGIN}/../lib")
    found = judge(binary, loads=loads, env={"LD_LIBRARY_PATH": other.parent})
    assert [(f["cause"], f["details"]) for f in found] == (
        [] if loads else [("symbol", ["helper"])]
    )


def test_a_library_for_another_machine_is_passed_over_and_a_damaged_one_is_not(
    link, judge, tmp_path
):
    helper = compile_library(tmp_path / "lib/libhelper.so", HELPER)
    binary = link(tmp_path / "p/_C.so", helper, RUNPATH + "$ORIGIN/first:$ORIGIN/../lib")
    (first := tmp_path / "p/first/libhelper.so").parent.mkdir()
    first.write_bytes(for_another_machine(helper))
    assert judge(binary, loads=True) == []
    first.write_bytes(b"")
    assert judge(binary, loads=False)[0]["cause"] == "unreadable"


def for_another_machine(binary):
    data = binary.read_bytes()
    return data[:18] + struct.pack("<H", 21) + data[20:]


@pytest.mark.parametrize(
    ("library", "cure"),
    [
        ("libnppicc.so.99", "-m pip install nvidia-npp"),
        ("libcudnn_odd.so.9", "-m pip install nvidia-cudnn-cu12"),
        ("libavcodec.so.1", "It comes with FFmpeg"),
        ("libunheard-of.so", "name its folder in LD_LIBRARY_PATH"),
    ],
)
def test_an_absent_library_is_named_with_its_package(link, judge, tmp_path, library, cure):
    binary = link(tmp_path / "p/_C.so", compile_library(tmp_path / "gone" / library, HELPER))
    (finding,) = judge(binary, loads=False)
    assert (finding["cause"], finding["details"]) == ("library", [library])
    assert cure in finding["message"]


def test_the_versions_are_those_of_the_library_that_the_target_has_loaded(
    link, judge, venv, tmp_path
):
    def versioned(folder, script):
        (tmp_path / "versions").write_text(script)
        flag = f"-Wl,--version-script={tmp_path / 'versions'}"
        return compile_library(tmp_path / folder / "libc++ish.so.6", HELPER, flag)

    new = versioned("new", "GLIBCXX_3.4.9 {}; GLIBCXX_3.4.30 { helper; };")
    binary = link(tmp_path / "p/_C.so", new, RUNPATH + "$ORIGIN/../new")
    assert judge(binary, loads=True) == []
    old = versioned("old", "GLIBCXX_3.4.9 {}; GLIBCXX_3.4.29 { helper; };")
    (venv.site / "old.pth").write_text(f"import ctypes; ctypes.CDLL({str(old)!r})")
    (finding,) = judge(binary, loads=False)
    assert (
        f"needs GLIBCXX_3.4.30, and the target loads {old}, which has GLIBCXX_3.4.29"
        in finding["message"]
    )
    versioned("old", "GLIBCXX_3.4.30 { local: *; };")
    (finding,) = judge(binary, loads=False)
    assert (finding["cause"], finding["details"]) == ("version", ["helper"])


def test_a_library_that_the_package_opens_first_needs_no_runpath(link, judge, tmp_path):
    helper = compile_library(tmp_path / "p/lib/libhelper.so", HELPER)
    (init := tmp_path / "p/__init__.py").write_text("")
    linked, unlinked = link(tmp_path / "p/_C.so", helper), link(tmp_path / "p/_D.so")
    assert "does not look in" in judge(linked, loads=False)[0]["message"]
    assert judge(unlinked, loads=False)[0]["cause"] == "symbol"
    init.write_text(first := f"ctypes.CDLL({str(helper)!r}, ctypes.RTLD_GLOBAL)")
    assert judge(linked, loads=True, first=first) == judge(unlinked, loads=True, first=first) == []


@pytest.mark.parametrize(
    ("symbol", "cause"),
    [
        ("PyNoSuch_Function", "python"),
        ("torch_newer", "torch-version"),
        ("aoti_torch_newer", "torch-version"),
    ],
)
def test_a_c_symbol_that_is_lacking_is_blamed_on_its_owner(link, judge, tmp_path, symbol, cause):
    binary = link(tmp_path / "p/_C.so", code=CODE.replace("helper", symbol))
    (finding,) = judge(binary, loads=False)
    assert (finding["cause"], finding["details"]) == (cause, [symbol])


def test_a_library_is_judged_as_its_user_loads_it_and_so_is_the_user(link, venv, tmp_path):
    (tmp_path / "p").mkdir()
    (tmp_path / "p/__init__.py").write_text("")
    helper = compile_library(tmp_path / "p/lib/libhelper.so", HELPER)
    core = link(tmp_path / "p/lib/libcore.so")  # which does not link the helper that it calls
    for flags, status in (([RUNPATH + "$ORIGIN/lib"], 0), ([], 1)):
        thin = compile_library(tmp_path / "p/_C.so", "", core, helper, *flags)
        venv.execute(f"import ctypes, torch; ctypes.CDLL({str(thin)!r})", status=status)
        for path in (thin, thin.parent):
            assert (
                f"{'FAIL' if status else 'ok  '}  {thin}"
                in cli("check", venv.setting, path, status=status).stdout
            )


def test_a_module_under_another_name_is_refused(link, venv, tmp_path):
    binary = link(tmp_path / f"p/_ops{SUFFIX}", code='extern "C" void PyInit__C() {}')
    assert "it has no PyInit__ops" in cli("check", venv.setting, binary, status=1).stdout


def test_a_wheels_runpath_leads_into_the_site_packages_where_it_would_lie(link, venv, tmp_path):
    helper = compile_library(venv.site / "nvidia/x/lib/libhelper.so", HELPER)
    link(tmp_path / "w/p/_C.so", helper, RUNPATH + "$ORIGIN/../nvidia/x/lib")
    assert "warning" not in cli("check", venv.setting, wheel_of(tmp_path / "w")).stdout
    link(tmp_path / "w/p/_C.so", helper)
    assert (
        "does not look in" in cli("check", venv.setting, wheel_of(tmp_path / "w"), status=1).stdout
    )


def test_what_another_machine_or_a_later_install_brings_is_a_warning(link, venv, tmp_path):
    driver = write_driver(tmp_path / "driver", 80) / "libcuda.so.1"
    link(tmp_path / "w/p/_C.so", driver, compile_library(tmp_path / "gone/libhelper.so", HELPER))
    cli("check", venv.setting, wheel_of(tmp_path / "w"), status=1)
    (info := tmp_path / "w/p-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: p\nRequires-Dist: core\n")
    assert "It may come with core" in cli("check", venv.setting, wheel_of(tmp_path / "w")).stdout


def test_a_package_can_do_without_some_of_its_binaries(link, venv, tmp_path):
    codec = compile_library(tmp_path / "gone/libavcodec.so.1", HELPER)
    link(tmp_path / "w/p/video1.so", codec)
    cli("check", venv.setting, wheel_of(tmp_path / "w"), status=1)
    link(tmp_path / "w/p/ops_torch28.so", code="")
    link(tmp_path / "w/p/ops_torch29.so", code=CODE.replace("helper", "torch_newer"))
    link(tmp_path / "w/p/_C.cpython-39-x86_64-linux-gnu.so", code='extern "C" void PyInit__C() {}')
    text = cli("check", venv.setting, wheel_of(tmp_path / "w")).stdout
    assert "another build of it does" in text and "its package loads without it" in text


@pytest.mark.parametrize(
    ("file", "wheel", "cause"),
    [
        ("_C.cpython-39-x86_64-linux-gnu.so", "p-1-py3-none-any.whl", "python"),
        ("_C.so", f"p-1-cp39-cp39-{PLATFORM}.whl", "python"),
        ("_C.so", f"p-1-cp399-abi3-{PLATFORM}.whl", "python"),
        ("_C.so", "p-1-py3-none-manylinux_2_17_s390x.whl", "machine"),
        ("_C.so", f"p-1-py3-none-many{PLATFORM.replace('_', '_2_999_', 1)}.whl", "machine"),
        ("_C.abi3.so", f"p-1-cp39-abi3-{PLATFORM}.whl", None),
    ],
)
def test_the_python_and_the_platform_must_be_the_targets(link, venv, tmp_path, file, wheel, cause):
    link(tmp_path / "w/p" / file, code='extern "C" void PyInit__C() {}')
    path = wheel_of(tmp_path / "w", wheel)
    report = cli("check", "--json", venv.setting, path, status=int(bool(cause))).stdout
    assert [f["cause"] for f in json.loads(report)["binaries"][0]["findings"]] == [cause] * bool(
        cause
    )


def test_a_damaged_module_in_a_wheel_is_not_taken_for_one_that_uses_no_torch(link, venv, tmp_path):
    binary = link(tmp_path / "w/p" / f"_C{SUFFIX}", code="")
    good = binary.read_bytes()
    (binary.parent / "libscript.so").write_text("INPUT(libc.so.6)")
    (binary.parent / "attach_x86.so").write_bytes(b"\x7fELF\x01\x01" + bytes(100))
    assert "1 of 1 binaries fit" in cli("check", venv.setting, wheel_of(tmp_path / "w")).stdout
    for data, cause in [
        (b"", "unreadable"),
        (b"version https://git-lfs", "unreadable"),
        (bytes(4096) + good[4096:], "unreadable"),
        (good[:4096].ljust(len(good), b"\0"), "unreadable"),
        (good[:-2000].ljust(len(good), b"\0"), "unreadable"),
        (for_another_machine(binary), "machine"),
    ]:
        binary.write_bytes(data)
        assert f"{cause}: " in cli("check", venv.setting, wheel_of(tmp_path / "w"), status=1).stdout


def test_a_binary_without_sections_is_read_as_the_loader_reads_it(link, judge, tmp_path):
    def strip(path):
        data = path.read_bytes()
        path.write_bytes(data[:0x28] + bytes(8) + data[0x30:0x3C] + bytes(4) + data[0x40:])

    helper = compile_library(tmp_path / "p/libhelper.so", HELPER)
    binary = link(tmp_path / "p/_C.so", helper, RUNPATH + "$ORIGIN")
    strip(helper), strip(binary)
    assert judge(binary, loads=True) == []
    compile_library(helper, "")
    assert judge(binary, loads=False)[0]["details"] == ["helper"]
