"""Checks the README and the manual: their Python examples, their other blocks and their links."""

import ast
import os
import re
from pathlib import Path

import pytest

from support.commands import ROOT, torchrun
from support.manual import PAGES, blocks, manual_block
from support.megatron_versions import NEWEST, megatron_path

# The backend's pages show parts of projects, and its own tests build those projects.
EXAMPLES = {
    page: found
    for page in PAGES
    if (found := [text for text in blocks(page, "python") if "shm_tensor" in text])
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_the_examples_run(page, tmp_path):
    # One launch for a page: its examples follow each other, as a reader would try them.
    script = tmp_path / "example.py"
    script.write_text("\n".join(EXAMPLES[page]) + "\nprint('finished')\n")
    result = torchrun(2, script, cwd=tmp_path, PYTHONPATH=str(megatron_path(NEWEST)))
    assert result.stdout.count("finished") == 2


def test_a_test_takes_each_command_and_project_file():
    taken = {
        manual_block(*map(ast.literal_eval, node.args))
        for path in (ROOT / "tests").rglob("test_*.py")
        if path != Path(__file__)
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "manual_block"
    }
    shown = [(page, text) for page in PAGES for text in blocks(page, "sh", "toml", "cmake")]
    assert shown
    assert [(page, text) for page, text in shown if text not in taken] == []


def test_every_link_leads_somewhere():
    assert "README.md" in EXAMPLES
    for page in [*PAGES.values(), ROOT / "CHANGELOG.md"]:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            assert os.path.exists(linked), f"{page.name}: {target}"
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", linked.read_text())
                slugs = [
                    re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
                    for heading in headings
                ]
                assert anchor in slugs, f"{page.name}: {target}#{anchor}"
