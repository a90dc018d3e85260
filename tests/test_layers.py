"""Which part may depend on which."""

import re

from support.commands import ROOT, python

LAYERS = ["os", "wire", "driver", "kernels", "transport", "channel", "device", "binding"]


def includes():
    files = [path for path in (ROOT / "csrc").rglob("*") if path.suffix in (".h", ".cpp", ".cu")]
    assert len(files) > 40
    for path in files:
        for bracket, name in re.findall(r'#include (["<])(.+?)[">]', path.read_text()):
            yield path.relative_to(ROOT / "csrc").parts, name.split("/"), bracket == '"'


def test_a_folder_includes_only_those_above_it_and_no_transport_includes_another():
    for source, target, is_ours in includes():
        if is_ours:
            assert LAYERS.index(target[0]) <= LAYERS.index(source[0]), (source, target)
        if is_ours and source[0] == target[0] == "transport" and len(target) > 2:
            assert source[1] == target[1], (source, target)


def test_only_the_binding_includes_torch_or_python():
    foreign = {"torch", "ATen", "c10", "pybind11", "Python.h"}
    assert {source[0] for source, target, _ in includes() if target[0] in foreign} == {"binding"}


def test_the_package_imports_neither_megatron_nor_the_backend_and_the_backend_not_torch(tmp_path):
    (tmp_path / "megatron.py").touch()
    path = f"{ROOT / 'build_backend'}:{tmp_path}"
    script = (
        "import sys, torch_ext_build, torch_ext_build.cli; assert 'torch' not in sys.modules;"
        "[sys.modules.pop(name) for name in list(sys.modules) if 'torch_ext_build' in name];"
        "import shm_tensor;"
        "print([name for name in ('megatron', 'torch_ext_build') if name in sys.modules])"
    )
    assert python("-c", script, PYTHONPATH=path).stdout == "[]\n"
