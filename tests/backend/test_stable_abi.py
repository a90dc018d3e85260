"""Builds on torch's stable interface, under stand-in torches that have one function of it."""

import pytest

from backend.support import cli

STABLE = """
#include <Python.h>
extern "C" int aoti_torch_dtype_float32();
#ifndef TORCH_TARGET_VERSION
#define TORCH_TARGET_VERSION 0ULL
#endif
PyMODINIT_FUNC PyInit__C() {
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C", nullptr, -1};
  PyObject* module = PyModule_Create(&definition);
  const long target = TORCH_TARGET_VERSION >> 48;
  PyModule_AddIntConstant(module, "target", target * aoti_torch_dtype_float32());
  return module;
}
"""
OWN_TARGET = (
    "options['ext_modules'][0].define_macros = [('TORCH_TARGET_VERSION', '0x020b000000000000')]"
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "options", "oldest", "macro"),
    [
        ("", ["-Ctorch.stable-abi=2.10"], "2.10", 0x020A),
        (OWN_TARGET, [], "2.11", 0x020B),
        ("", [], "2.12", 0),
    ],
    ids=["the setting", "the project's macro", "neither"],
)
def test_one_build_fits_its_oldest_torch_and_every_later_one(
    tiny, torches, setup, options, oldest, macro
):
    torches.install(tiny.target.site, "2.12.0")
    tiny.write(setup, {"m.cpp": STABLE, "tiny/__init__.py": "import torch"}).install(*options)
    assert tiny.target.stamp("tiny")["stable_abi"] == oldest
    for version, abi in ((f"{oldest}.0", 1), ("2.20.0.dev20280101", 0), ("3.0.0", 1)):
        torches.install(tiny.target.site, version, abi=abi)
        assert int(tiny.value("tiny._C.target")) == macro
        assert "(stable ABI)" in cli("check", tiny.out, tiny.target.setting).stdout
    torches.install(tiny.target.site, "2.9.1")
    needs = f"it needs the stable interface of torch {oldest} or later"
    assert needs in cli("check", tiny.out, tiny.target.setting, status=1).stdout
    if options:
        assert f"{needs}. Upgrade torch." in tiny.target.execute("import tiny._C", status=1).stderr


def test_a_top_level_module_has_its_stamp_in_the_metadata(tiny, torches):
    torches.install(tiny.target.site, "2.12.0")
    tiny.write("options['ext_modules'] = [extension('_C')]", {"m.cpp": STABLE}).install()
    torches.install(tiny.target.site, "2.11.0")
    for what in (tiny.out, "--installed"):
        assert "torch 2.12 or later" in cli("check", what, tiny.target.setting, status=1).stdout


def test_what_is_not_stable_is_listed(tiny, torches):
    assert "Build with torch 2.10 or later" in tiny.write().failure("-Ctorch.stable-abi=2.10")
    torches.install(tiny.target.site, "2.12.0")
    message = tiny.failure("-Ctorch.stable-abi=2.10")
    assert "stable-abi: it uses more" in message and "c10::detail::torchCheckFail(" in message
    tiny.install("-Ctorch.stable-abi=2.10", "-Ctorch.audit=warn")
    assert "stable_abi" not in tiny.target.stamp("tiny")


def test_an_unquoted_version_in_toml_gets_the_cure(tiny):
    tiny.write(files={"pyproject.toml": "[tool.torch-ext-build]\nstable-abi = 2.10"})
    assert 'quote it: "2.10"' in tiny.failure()
