"""A malformed pyproject.toml is one message."""

import pytest

from backend.support import cli


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("x = " + "[" * 5000 + "]" * 5000, "nests arrays or tables too deeply"),
        ('[project]\ndependencies = [{torch = "2.4"}]', "must be a list of strings"),
        ('[project]\ndependencies = "torch"', "must be a list of strings"),
    ],
    ids=["deep", "table", "string"],
)
def test_a_malformed_file_is_refused(venv, torches, tmp_path, text, cause):
    torches.install(venv.site)
    (tmp_path / "pyproject.toml").write_text(text)
    (line,) = cli("plan", venv.setting, cwd=tmp_path, status=2).stderr.splitlines()
    assert cause in line
