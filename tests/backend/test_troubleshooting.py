"""Each message of ours that the troubleshooting page quotes must still be in the source."""

import ast
import functools
import re

import pytest

from backend.support import ROOT

OURS = (ROOT / "docs/troubleshooting.md").read_text().split("\n## Our messages\n")[1]
QUOTES = [
    quote
    for first_cell in re.findall(r"(?m)^\| (`.*?) \|", OURS)
    for quote in re.findall(r"`([^`]+)`", first_cell)
]


def python_strings(path):
    """Yield a file's strings, less its docstrings. Python has joined the adjacent ones."""
    nodes = list(ast.walk(ast.parse(path.read_bytes())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        if isinstance(node, ast.Constant) and node not in docstrings:
            yield str(node.value)


def cpp_strings(path):
    joined = re.sub(r'"\s*\n\s*"', "", path.read_text())
    return re.findall(r'"((?:[^"\\\n]|\\.)*)"', joined)


@functools.cache
def strings_by_file():
    python = [path for name in ("build_backend", "python") for path in ROOT.glob(f"{name}/**/*.py")]
    cpp = [path for path in ROOT.glob("csrc/**/*") if path.suffix in (".h", ".cpp", ".cu")]
    table = (ROOT / "build_backend/torch_ext_build/spec/known_errors.toml").read_text()
    texts = [*map(python_strings, python), *map(cpp_strings, cpp), [table]]
    return ["\n".join(strings) for strings in texts]


def test_the_page_quotes_both_products():
    assert {"has no torch", "has not called connect"} <= set(QUOTES)


@pytest.mark.parametrize("quote", QUOTES)
def test_a_quoted_message_is_in_the_source(quote):
    parts = [part.strip() for part in quote.split("...")]
    is_found = any(all(part in text for part in parts) for text in strings_by_file())
    assert is_found, "No file has this text. Update docs/troubleshooting.md."
