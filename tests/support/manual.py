"""Takes code blocks out of the README and the manual, so that tests run them as written."""

import re

from support.commands import ROOT

PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def blocks(page, *languages):
    """Returns the text of each fenced block on the page that is in one of the languages."""
    found = re.findall(r"(?ms)^```(\w*)\n(.*?)^```$", PAGES[page].read_text())
    return [text for language, text in found if language in languages]


def manual_block(page, part):
    """Returns the page's one shell, TOML or CMake block that contains `part`.

    Call it with two literals: test_docs.py reads the calls, and fails on a block that has none.
    """
    [text] = [text for text in blocks(page, "sh", "toml", "cmake") if part in text]
    return text
