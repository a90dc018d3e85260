"""Which part of the backend may import which."""

import ast
import graphlib
import re
import sys

from backend.support import BACKEND, run

PACKAGE = BACKEND / "torch_ext_build"
LAYERS = [
    *("_util", "payload", "launcher", "spec", "elf", "probe", "toolkit", "wheel", "builder"),
    *("install", "hooks", "cli"),
]
INSTALL = ["sources", "resolve", "wheels", "apply", "wheelhouse"]
# What a file may import by its name, once it has made sure of it. Any other may import torch so.
AT_RUN_TIME = {
    "fetch_conda": ("rattler", "yaml"),
    "tools": ("pybind11",),
    "sitecustomize": ("_torch_ext_build",),
    "setuptools_patches": ("distutils",),
}
SHIPPED = ("payload", "launcher", "builder/startup", "probe/scripts", "_util/lock")


def imports():
    """Yield (importing file, imported module), both as parts below the package if they are ours."""
    for path in PACKAGE.glob("*/**/*.py"):
        source = path.relative_to(PACKAGE).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((source, ("", alias.name.split(".")[0])) for alias in node.names)
            elif found := re.match(r"(importlib\.)?import_module\('(\w+)", as_call(node)):
                if found[2] not in AT_RUN_TIME.get(source[-1], ("torch",)):
                    yield source, ("", found[2])
            elif isinstance(node, ast.ImportFrom):
                base = source[: -node.level] if node.level else ("",)
                module = (*base, *filter(None, (node.module or "").split(".")))
                for alias in node.names:
                    yield source, file_of(module, alias.name) if node.level else module


def as_call(node):
    return ast.unparse(node) if isinstance(node, ast.Call) else ""


def file_of(module, name):
    choices = [(*module, name), (*module, name, "__init__"), module, (*module, "__init__")]
    return next(parts for parts in choices if (PACKAGE / f"{'/'.join(parts)}.py").exists())


def ours():
    return [(source, target) for source, target in imports() if target[0]]


def is_shipped(parts):
    return "/".join(parts).startswith(SHIPPED)


def test_a_folder_imports_only_those_above_it():
    assert {source[0] for source, _ in ours()} == set(LAYERS)
    for source, target in ours():
        assert LAYERS.index(target[0]) <= LAYERS.index(source[0]), (source, target)
        if source[1] in INSTALL and target[1] in INSTALL and source[0] == target[0]:
            assert INSTALL.index(target[1]) <= INSTALL.index(source[1]), (source, target)


def test_no_files_import_each_other():
    graph = graphlib.TopologicalSorter()
    for source, target in ours():
        graph.add(source, target)
    assert len(list(graph.static_order())) > 100  # a cycle raises


def test_shipped_code_needs_only_the_standard_library():
    for source, target in imports():
        if is_shipped(source):
            is_standard = not target[0] and target[1] in sys.stdlib_module_names
            assert is_standard or is_shipped(target), (source, target)


def test_only_the_commands_need_more_than_the_build_tools():
    allowed = {*sys.stdlib_module_names, "packaging", "tomli", "tomllib", "scikit_build_core"}
    for source, target in imports():
        is_command = source[0] in ("install", "cli")
        assert target[0] or target[1] in allowed or is_command, (source, target)


def test_importing_shipped_code_runs_nothing():
    names = {".".join(("torch_ext_build", *s)) for s, _ in imports() if is_shipped(s)}
    code = f"import sys, {', '.join(names)}; print('torch' in sys.modules)"
    assert run(sys.executable, "-c", code, env={"PYTHONPATH": BACKEND}).text == "False\n"
