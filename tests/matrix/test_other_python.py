"""The command under another Python than its target's, as in a tool environment."""

from backend.conftest import offline, torches, wheelhouse
from backend.stacks import Stack, write
from backend.support import Venv
from matrix.environments import find_python

__all__ = ["offline", "torches", "wheelhouse"]


def test_markers_count_for_the_target(tmp_path, torches, offline):
    target = Venv.create(tmp_path / "venv", find_python("3.13"))
    torches.install(target.site)
    stack = Stack(tmp_path / "work", target, offline)
    stack.pure_wheel("new"), stack.pure_wheel("old")
    lines = "new; python_version == '3.13'\nold; python_version < '3.13'\n"
    write(stack.root, {"old.txt": "old", "requirements.txt": lines})
    stack.install("-r", "old.txt")
    stack.install("-r", "requirements.txt")
    assert "new" in stack.versions()
