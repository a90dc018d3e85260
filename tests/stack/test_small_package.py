"""One small package of other people's, from the index and unmodified. CI runs this file."""

import sysconfig
from pathlib import Path

import pytest

from backend.stacks import rows
from backend.support import Venv, cli


@pytest.mark.timeout(900)
def test_torch_discounted_cumsum_is_built_and_sums(tmp_path):
    venv = Venv.create(tmp_path / "venv").see(Path(sysconfig.get_path("platlib")))
    words = ["install", "torch-discounted-cumsum==1.1.0", "-Ctorch.cuda=off", venv.setting]
    result = cli(*words, env={"CXXFLAGS": "-O0"}, seconds=900)
    assert rows(result) == {"torch-discounted-cumsum": "built"}
    code = "import torch, torch_discounted_cumsum as d; "
    code += "print(d.discounted_cumsum_right(torch.ones(1, 3), 0.5).tolist())"
    assert venv.execute(code).stdout.endswith("[[1.75, 1.5, 1.0]]\n")
