"""Which part of the backend may import which."""

import ast
import sys

from backend.support import BACKEND, run

PACKAGE = BACKEND / "torch_ext_build"
LAYERS = [
    *("_util", "runtime", "model", "config", "binary", "discover", "planning", "toolkit"),
    *("audit", "builders", "pipeline", "merging", "stack", "cli"),
]


def imports():
    """Yield (importing file, imported module), both as parts below the package if they are ours."""
    for path in PACKAGE.glob("*/**/*.py"):
        source = path.relative_to(PACKAGE).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((source, ("", alias.name.split(".")[0])) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = source[: -node.level] if node.level else ("",)
                module = (*base, *filter(None, (node.module or "").split(".")))
                yield from ((source, (*module, alias.name)) for alias in node.names)


def test_a_folder_imports_only_those_above_it():
    ours = [(source, target) for source, target in imports() if target[0]]
    assert {source[0] for source, _ in ours} >= set(LAYERS[2:])
    for source, target in ours:
        assert LAYERS.index(target[0]) <= LAYERS.index(source[0]), (source, target)


def test_no_builder_imports_another():
    for source, target in imports():
        assert not source[0] == target[0] == "builders", (source, target)


def test_shipped_code_needs_only_the_standard_library():
    for source, target in imports():
        if source[0] == "runtime":
            is_standard = not target[0] and target[1] in sys.stdlib_module_names
            assert is_standard or target[0] == "runtime", (source, target)


def test_only_the_commands_need_more_than_the_build_tools():
    allowed = {*sys.stdlib_module_names, "packaging", "tomli", "tomllib", "scikit_build_core"}
    for source, target in imports():
        assert target[0] or target[1] in allowed or source[0] in ("stack", "cli"), (source, target)


def test_importing_shipped_code_runs_nothing():
    names = [
        ".".join(path.relative_to(BACKEND).with_suffix("").parts)
        for path in PACKAGE.glob("runtime/**/[!_]*.py")
    ]
    code = f"import sys, {', '.join(names)}; print('torch' in sys.modules)"
    assert run(sys.executable, "-c", code, env={"PYTHONPATH": BACKEND}).text == "False\n"
