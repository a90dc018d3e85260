"""The package setting `kernels`, on a small package whose rule is the manual's."""

import json
import tarfile

import pytest

from backend.houses import install, records
from backend.projects import module
from backend.stacks import rows, write
from backend.support import cli, edit, only
from support.manual import manual_block
from support.programs import needs
from torch_ext_build.spec.kernels import KernelRule, parse_kernels
from torch_ext_build.spec.packages import builtin_package_settings

RULE = manual_block("reference.md", "kernel-rule")
FLASH_ATTN = builtin_package_settings()["flash-attn"].kernel_rule
KERNELS = [f"{dtype}_{size}" for dtype in ("bf16", "fp16") for size in (64, 128)]
KERNEL = """
    int scale_NAME(int bias) {
    #ifdef OPS_NO_BIAS
      bias = 0;
    #endif
      return SIZE + bias;
    }
    """
CALL = "".join(f"int scale_{name}(int);\n" for name in KERNELS) + (
    """
#include <stdexcept>
static int (*kernels[])(int) = {NAMES};
static PyObject* call(PyObject*, PyObject* arguments) try {
  int number, bias;
  if (!PyArg_ParseTuple(arguments, "ii", &number, &bias)) return nullptr;
#ifdef OPS_NO_BIAS
  if (bias) throw std::runtime_error("built without bias.");
#endif
  return PyLong_FromLong(kernels[number](bias));
} catch (const std::exception& error) {
  return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
}
static PyMethodDef methods[] = {{"call", call, METH_VARARGS}, {}};
""".replace("NAMES", ", ".join(f"scale_{name}" for name in KERNELS))
)


@pytest.fixture
def source(stack):
    setup = f"ext.sources += {[f'csrc/scale_{name}.cpp' for name in KERNELS]}"
    folder = stack.project("ops", setup=setup, folder="ops-1.0")
    files = {"m.cpp": module("_C", CALL, "PyModule_AddFunctions(module, methods);")}
    for name in KERNELS:
        files[f"csrc/scale_{name}.cpp"] = KERNEL.replace("NAME", name).replace("SIZE", name[5:])
    write(folder, {**files, "PKG-INFO": "Metadata-Version: 2.1\nName: ops\nVersion: 1.0\n"})
    with tarfile.open(stack.index / "ops-1.0.tar.gz", "w:gz") as archive:
        archive.add(folder, "ops-1.0")
    stack.env["CCACHE_DIR"] = stack.root / "ccache"
    return folder


def choose(stack, kernels):
    setting = f"[tool.torch-ext-build.packages.ops]\nkernels = {kernels!r}\n" * bool(kernels)
    write(stack.root, {"pyproject.toml": setting + RULE})


def call(stack, kernel, bias=0):
    """Return a kernel's result, or the last line of its error."""
    code = f"import ops._C as m; print(m.call({KERNELS.index(kernel)}, {bias}))"
    return stack.target.execute(code, status=(0, 1)).text.splitlines()[-1]


def usable(stack):
    return [name for name in KERNELS if call(stack, name) == name[5:]]


@needs("ccache")
def test_a_kernel_that_is_left_out_raises_and_adding_it_compiles_only_that(stack, source):
    choose(stack, "dtype=bf16 size=48")
    assert "1 of 4 kernel files" in stack.install("ops").stderr
    assert usable(stack) == ["bf16_64"]
    assert call(stack, "bf16_128") == (
        "RuntimeError: ops was built without the kernel scale_bf16_128. Add dtype=bf16 size=128 "
        "to `kernels` in [tool.torch-ext-build.packages.ops], and install it again."
    )
    choose(stack, "dtype=bf16")
    assert "4 of 5 files from ccache" in stack.install("ops").stderr
    assert usable(stack) == ["bf16_64", "bf16_128"]


@pytest.mark.slow
def test_a_part_is_never_taken_for_the_whole_and_repair_repeats_it(stack, source, torches):
    for kernels, result, count in (
        ("size=64", "built", 2),
        ("Size = 60", "kept", 2),
        ("", "built", 4),
        ("size=64", "reused", 2),
    ):
        choose(stack, kernels)
        assert (rows(stack.install("ops")), len(usable(stack))) == ({"ops": result}, count)
    receipt = json.loads(only(stack.target.site, "ops-*/torch_ext_build.json").read_text())
    assert receipt["recipe"]["kernels"] == "size=64"
    assert stack.target.stamp("ops")["wheel_command"]["kernels"] == "size=64"
    assert "only the kernels size=64" in cli("check", "--installed", stack.target.setting).stdout
    (stack.root / "pyproject.toml").unlink()
    torches.install(stack.target.site, "2.9.0", abi=1)
    assert "with the kernels size=64" in stack.command("repair", "--yes").text
    assert usable(stack) == ["bf16_64", "fp16_64"]
    stack.install(source)
    assert usable(stack) == KERNELS


@pytest.mark.slow
def test_a_wheel_says_what_it_has_and_stands_in_for_no_other(stack, source):
    choose(stack, "size=64")
    before = {path: path.read_bytes() for path in source.rglob("*.cpp")}
    part = stack.root / stack.command("wheel", source, "-o", stack.index).stdout.strip()
    assert part.name.startswith("ops-1.0+kernels.size.64-")
    assert before == {path: path.read_bytes() for path in source.rglob("*.cpp")}
    assert "only the kernels size=64" in cli("check", part, stack.target.setting).stdout
    choose(stack, "size=128")
    assert "and not size=128" in stack.install(part, status=2).stdout
    assert "cannot be editable" in stack.install("-e", source, status=2).stdout
    choose(stack, "")
    stack.target.pip("install", part)
    assert rows(stack.install("ops==1.0")) == {"ops": "built"} and usable(stack) == KERNELS
    whole = stack.root / stack.command("wheel", source).stdout.strip()
    assert "choice of kernels differs" in cli("merge", part, whole, status=2, cwd=stack.root).text
    assert "with only the kernels size=64" in stack.install(part).stdout


@pytest.mark.slow
def test_a_switch_reaches_the_check_too_and_is_refused_without_one(stack, source):
    choose(stack, "without=bias")
    stack.install(source)
    assert usable(stack) == KERNELS
    assert "built without bias. Take bias out of without= in" in call(stack, "fp16_64", 1)
    text = (source / "m.cpp").read_text()
    for old, new in (("if (bias)", "// if (bias)"), ("#ifdef OPS", "#ifndef OPS")):
        (source / "m.cpp").write_text(text.replace(old, new))
        assert "not seen to refuse a call that needs bias" in stack.install(source, status=2).stdout


def test_a_switch_reaches_every_source_and_a_linked_build_folder_stays_clean(stack, source):
    choose(stack, "without=bias")
    write(source, {"other.cpp": "#ifndef OPS_NO_BIAS\n#error\n#endif\n"})
    edit(source / "setup.py", "ext.sources += [", "ext.sources += ['other.cpp', ")
    (stack.root / "scratch").mkdir(), (source / "build").symlink_to(stack.root / "scratch")
    stack.install(source)
    assert not list(source.glob("build/*"))


@pytest.mark.slow
def test_a_changed_rule_rebuilds_and_settings_that_cannot_be_read_stop_wheel(stack, source):
    choose(stack, "size=64")
    stack.install("ops")
    edit(stack.root / "pyproject.toml", "{ LEFT_OUT; }", "{ { LEFT_OUT; } }")
    assert "another kernel-rule" in stack.install("ops").stdout
    edit(stack.root / "pyproject.toml", "'size=64'", "size=64")
    assert "pyproject.toml" in stack.command("wheel", source, status=2).stderr


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("scale_fp16_96.cpp", "", "scale_fp16_96.cpp belongs to none of its choices"),
        ("scale_fp16_64.cpp", None, "it has no file csrc/scale_fp16_64.cpp"),
        ("scale_fp16_64.cpp", KERNEL * 2, "in scale_fp16_64.cpp 2 times"),
    ],
)
def test_a_version_that_the_rule_does_not_describe_is_refused(stack, source, name, text, cause):
    choose(stack, "dtype=bf16")
    path = source / "csrc" / name
    path.unlink() if text is None else path.write_text(text)
    assert cause in stack.install(source, status=2).stdout and not stack.builds()


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("dtype=bf16 head-dim=80", "dtype=bf16 head-dim=96"),
        ("HEAD_DIM = 128, 64; dtype=BF16", "dtype=bf16 head-dim=64,128"),
        ("head-dim=160 without=softcap without=alibi", "head-dim=192 without=alibi,softcap"),
        ("dtype=fp16,bf16", "None"),
        ("all", "None"),
    ],
)
def test_a_choice_has_one_spelling(typed, meant):
    assert str(parse_kernels(typed, FLASH_ATTN)) == meant


@pytest.mark.parametrize(
    "typed", ["bf16", "dtype=fp8", "dtype=", "head-dim=257", "head-dim=0", "causal=1", "without=k"]
)
def test_an_unknown_word_lists_the_known_ones(typed):
    with pytest.raises(ValueError, match="dtype=bf16,fp16 head-dim=32,64,96,128,192,256 without="):
        parse_kernels(typed, FLASH_ATTN)


@pytest.mark.parametrize(
    "change",
    [
        {"stub": r"\9 LEFT_OUT"},
        {"stub": "void f() {}"},
        {"function": "("},
        {"files": "k_{dtype}.cu"},
        {"choices": {"dtype": "bf16"}},
        {"without": {"alibi": {"define": "A"}}},
        {"without": {"alibi": {"define": "A", "refusal": ""}}},
        {"file": ""},
    ],
)
def test_a_bad_rule_is_refused(change):
    with pytest.raises(ValueError, match=r"^[A-Za-z]"):
        KernelRule.parse({**FLASH_ATTN, **change})


def test_plain_pip_installs_a_part_from_a_wheelhouse(stack, source):
    choose(stack, "size=64")
    folder = stack.root / stack.command("wheelhouse", "ops==1.0", "-o", "house").stdout.strip()
    assert "kernels.size.64" in only(folder, "*.whl").name
    assert records(folder)["ops"]["kernels"] == "size=64"
    install(stack.target, folder)
    assert usable(stack) == ["bf16_64", "fp16_64"]
