"""A build's environment is a value: the backend neither changes nor patches `os.environ`."""

import ast
import dataclasses
import re

import pytest

from backend.support import BACKEND
from torch_ext_build.builder.request import Request

CHANGING = ("update", "setdefault", "pop", "popitem", "clear", "__setitem__", "__delitem__")


def changes_in(source):
    """Return the lines that write to the process's environment, or patch or alias its object."""
    found = []
    for node in ast.walk(ast.parse(source)):
        text = ast.unparse(node) if isinstance(node, ast.expr | ast.ImportFrom) else ""
        is_written = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
        if (
            (is_written and re.match(r"os\.(environ|getenv)", text))
            or re.fullmatch(
                rf"os\.(environb?\.({'|'.join(CHANGING)})|putenv|unsetenv|_Environ)", text
            )
            or re.match(r"(setattr\(os\b|type\(os\.environ|from os import .*env)", text)
        ):
            found.append(node.lineno)
    return found


@pytest.mark.parametrize(
    "line",
    [
        *("os.environ['A'] = '1'", "del os.environ['A']", "os.environ |= {}", "os.putenv('A', '')"),
        *("os.environ.pop('A')", "os.environ.__class__ = Spy", "type(os.environ).get = spy"),
        *("os.getenv = spy", "from os import environ"),
    ],
)
def test_the_check_sees_a_change(line):
    assert changes_in(line)


def test_no_source_changes_the_environment():
    found = {path: changes_in(path.read_text()) for path in BACKEND.rglob("*.py")}
    assert len(found) > 100 and not {path: lines for path, lines in found.items() if lines}


def test_a_spec_is_frozen(tmp_path):
    environ = {"A": "1"}
    spec = Request.from_command({}, tmp_path, environ).spec(None)
    environ["A"] = "2"
    assert spec.environ == {"A": "1"}
    with pytest.raises(TypeError):
        spec.environ["A"] = "2"
    with pytest.raises(dataclasses.FrozenInstanceError):
        spec.editable = True


def test_a_projects_python_has_an_unpatched_environment(tiny):
    checks = """
        assert type(os.environ) is os._Environ
        assert os.getenv.__module__ == os._Environ.__getitem__.__module__ == "os"
        """
    tiny.write(checks).install()
    assert tiny.value("tiny._C.standard") == "20"
