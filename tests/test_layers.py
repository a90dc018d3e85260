"""Which part may depend on which."""

import ast
import importlib.util
import re

from support.commands import ROOT, python

LAYERS = [
    "os",
    "wire",
    "driver",
    "kernels",
    "transport",
    "channel",
    "device",
    "trace",
    "endpoint",
    "c10d",
    "python",
]
# The parts in one set do not import each other.
PYTHON_LAYERS = [
    {"errors", "_settings", "_C", "_torch_guard"},
    {"_checks", "_explain", "_native"},
    {"_connect"},
    {"channel"},
    {"pipeline"},
    {"_backend", "megatron", "_legacy"},
    {"__init__"},
    {"cli"},
    {"__main__"},
]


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


def folders_that_include(*names):
    return {source[0] for source, target, _ in includes() if set(target) & set(names)}


def test_the_core_includes_no_torch_and_only_one_folder_includes_python():
    assert folders_that_include("torch", "ATen", "c10") == {"endpoint", "c10d", "python"}
    assert folders_that_include("pybind11", "Python.h", "pybind.h", "python_variable.h") == {
        "python"
    }


def test_the_integrations_use_only_the_public_channel():
    package = ROOT / "python/shm_tensor"
    private = set(re.findall(r"self\.(_[a-z]\w*)", (package / "channel.py").read_text()))
    assert {"_send", "_end"} <= private
    for path in (
        package / "pipeline.py",
        *package.glob("megatron/*.py"),
        *package.glob("_legacy/*.py"),
    ):
        assert not private & set(
            re.findall(r"(?<!self)\.(_[a-z]\w*)\b(?![\w.]* import)", path.read_text())
        ), path


def imports():
    """Yields each part of the package, with the full name of each thing that it imports."""
    for path in (ROOT / "python/shm_tensor").rglob("*.py"):
        parts = path.relative_to(ROOT / "python").with_suffix("").parts
        source = "__main__" if parts[-1] == "__main__" else parts[1]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                relative = "." * node.level + (node.module or "")
                module = importlib.util.resolve_name(relative, ".".join(parts[:-1]))
                yield from ((source, f"{module}.{alias.name}") for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from ((source, alias.name) for alias in node.names)


def test_a_part_of_the_package_imports_only_those_above_it():
    level = {part: number for number, parts in enumerate(PYTHON_LAYERS) for part in parts}
    edges = {
        (source, name.split(".")[1]) for source, name in imports() if name.startswith("shm_tensor.")
    }
    edges = {(source, target if target in level else "__init__") for source, target in edges}
    assert ("channel", "_connect") in edges
    assert {(a, b) for a, b in edges if a != b and level[b] >= level[a]} == set()
    assert {source for source, target in edges if target == "_C"} == {"_native"}


def test_the_package_never_imports_the_build_backend():
    assert [edge for edge in imports() if edge[1].startswith("torch_ext_build")] == []


def loaded_by(module, path, *names):
    script = f"import sys, {module}; print([name for name in {names} if name in sys.modules])"
    return python("-c", script, PYTHONPATH=str(path)).stdout


def test_importing_the_package_loads_no_megatron_and_the_backend_no_torch(tmp_path):
    (tmp_path / "megatron.py").touch()
    assert loaded_by("shm_tensor", tmp_path, "torch", "megatron") == "['torch']\n"
    assert loaded_by("torch_ext_build.cli", ROOT / "build_backend", "torch") == "[]\n"


def test_the_import_does_not_depend_on_the_scripts_name(tmp_path):
    script = tmp_path / "shm-tensor"
    script.write_text(
        "import shm_tensor, torch.distributed as dist\n"
        "print(shm_tensor.connect.__name__, 'shm_tensor' in dist.Backend.backend_list)"
    )
    assert python(script, "doctor").stdout == "connect True\n"
