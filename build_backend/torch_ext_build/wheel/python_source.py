"""Adds one line to a Python file, and leaves its other bytes as they are."""

from __future__ import annotations

import ast
import codecs


def with_statement(source: bytes, line: bytes, *, before_torch: bool = False) -> bytes:
    """Return `source` with `line` inserted after its docstring and __future__ imports.

    With `before_torch`, it goes just before the first import of torch, if there is one. Raises
    SyntaxError if the file, or the result, is not valid Python.
    """
    module = ast.parse(source)
    body = module.body[1:] if ast.get_docstring(module) is not None else module.body
    body = [n for n in body if not (isinstance(n, ast.ImportFrom) and n.module == "__future__")]
    if not body:
        return source + b"\n" + line
    following = next(filter(_imports_torch, body), body[0]) if before_torch else body[0]
    number = min(node.lineno for node in (following, *getattr(following, "decorator_list", ())))
    mark = codecs.BOM_UTF8 if source.startswith(codecs.BOM_UTF8) else b""
    lines = source.removeprefix(mark).splitlines(keepends=True)
    # The column is not zero where the statement shares a line with the one before it.
    split, column = lines[number - 1], following.col_offset
    parts = [mark, *lines[: number - 1], split[:column], line, split[column:], *lines[number:]]
    ast.parse(result := b"".join(parts))
    return result


def _imports_torch(statement: ast.stmt) -> bool:
    names = []
    for node in ast.walk(statement):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names.append(node.module or "")
    return any(name.partition(".")[0] == "torch" for name in names)
