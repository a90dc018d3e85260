"""Runs the Python examples of the README and the manual, each under torchrun with two ranks."""

import os
import re

import pytest

from support.commands import ROOT, torchrun
from support.megatron_versions import NEWEST, megatron_path

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The backend's pages show parts of projects, and its own tests build those projects.
EXAMPLES = {
    page.name: blocks
    for page in PAGES
    if (
        blocks := [
            b for b in re.findall(r"(?s)```python\n(.*?)```", page.read_text()) if "shm_tensor" in b
        ]
    )
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_the_examples_run(page, tmp_path):
    # One launch for a page: its examples follow each other, as a reader would try them.
    script = tmp_path / "example.py"
    script.write_text("\n".join(EXAMPLES[page]) + "\nprint('finished')\n")
    result = torchrun(2, script, cwd=tmp_path, PYTHONPATH=str(megatron_path(NEWEST)))
    assert result.stdout.count("finished") == 2


def test_every_link_leads_somewhere():
    assert "README.md" in EXAMPLES
    for page in PAGES:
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
