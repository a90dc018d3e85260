"""The launcher's nameless files, also under a Python that lacks memfd_create, as conda's may."""

import os
import subprocess
import tempfile

import pytest

from torch_ext_build.launcher.memory_file import open_memory_file


@pytest.mark.parametrize("has_memfd", [True, False])
@pytest.mark.parametrize("inheritable", [True, False])
def test_a_child_reads_only_an_inheritable_one(has_memfd, inheritable, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    if not has_memfd:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    with open(open_memory_file("arguments", inheritable=inheritable), "wb", buffering=0) as file:
        file.write(b"-O2")
        command = ["cat", f"/proc/self/fd/{file.fileno()}"]
        child = subprocess.run(command, close_fds=False, capture_output=True, timeout=60)
        assert child.stdout == (b"-O2" if inheritable else b"")
        assert not list(tmp_path.iterdir())
