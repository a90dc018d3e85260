"""One small package of other people's, from the index and unmodified. CI runs this file."""

import sysconfig
from pathlib import Path

import pytest

from backend.stacks import rows
from backend.support import Venv, cli


@pytest.mark.timeout(900)
def test_torchsort_is_built_and_ranks(tmp_path):
    venv = Venv.create(tmp_path / "venv").see(Path(sysconfig.get_path("platlib")))
    words = ["install", "torchsort==0.1.10", "-Ctorch.cuda=off", venv.setting]
    assert rows(cli(*words, env={"CXXFLAGS": "-O0"}, seconds=900)) == {"torchsort": "built"}
    code = "import torch, torchsort as s; print(s.soft_rank(torch.tensor([[5., 9, 1]])).tolist())"
    assert venv.execute(code).stdout == "[[2.0, 3.0, 1.0]]\n"
