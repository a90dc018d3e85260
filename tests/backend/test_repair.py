"""`repair`, after one stand-in torch has given way to another."""

import shutil
import subprocess
import sys

import pytest

from backend.stacks import commit, rows, write
from backend.standins import compile_library
from backend.support import BACKEND, append, cli, edit, environment, only


def answer(stack, text):
    words = [sys.executable, "-m", "torch_ext_build", "repair", "--no-isolation"]
    env = environment({**stack.env, "PYTHONPATH": BACKEND})
    command = [*words, stack.target.setting]
    return subprocess.run(command, env=env, input=text, text=True, capture_output=True, timeout=300)


def test_each_package_is_rebuilt_from_its_source_with_its_settings(stack, torches):
    stack.sdist("indexed"), stack.sdist("grouped-gemm")
    commit(repository := stack.project("cloned"))
    sources = ["indexed==1.0", f"git+{repository.as_uri()}", stack.project("local")]
    names, entry = ("indexed", "cloned", "local"), "variables = { TINY_VALUE = 3 }"
    table = "".join(f"[tool.torch-ext-build.packages.{name}]\n{entry}\n" for name in names)
    write(stack.root, {"pyproject.toml": table})
    stack.install(*sources, "-Ctorch.guard=true")
    (stack.root / "pyproject.toml").unlink()
    plain = {**stack.env, "CXXFLAGS": "-D_GLIBCXX_USE_CXX11_ABI=0"}
    stack.target.pip("install", "--no-build-isolation", "--use-pep517", "grouped-gemm", env=plain)
    assert "everything fits" in stack.command("repair").stderr
    edit(repository / "m.cpp", ", VALUE)", ", 99)"), commit(repository)
    stack.sdist("indexed", version="2.0")

    torches.install(stack.target.site, "2.9.0", abi=1)
    assert "torch-ext-build repair" in stack.target.execute("import local._C", status=1).stderr
    assert (
        "torch-ext-build repair"
        in cli("check", "--installed", stack.target.setting, status=1).stdout
    )
    stack.builds()
    listing = stack.command("repair", "--dry-run").stdout
    assert "indexed==1.0, with" in listing and "TINY_VALUE=3" in listing
    assert "Pass --yes" in stack.command("repair", status=2).stderr
    assert answer(stack, "n\n").returncode == 1 and stack.builds() == []
    assert answer(stack, "y\n").returncode == 0
    assert [stack.value(name) for name in ("indexed", "cloned", "local", "grouped_gemm")] == [
        3,
        3,
        3,
        0,
    ]
    assert stack.versions()["indexed"] == "1.0" and "vcs_info" in stack.origin("cloned")
    cli("check", "--installed", stack.target.setting)


@pytest.mark.slow
def test_what_cannot_be_rebuilt_is_named_and_stays(stack, torches):
    stack.sdist("pinned", "torch<2.9")
    good, bad, gone = map(stack.project, ("good", "bad", "gone"))
    stack.install(good, bad, gone, "pinned==1.0")
    stack.command("wheel", stack.sdist("loose"))  # the index has an sdist of that name too
    stack.target.pip("install", "--no-index", "-f", stack.root / "dist", "loose", env=stack.env)
    shutil.copy(only(stack.target.site, "bad/*.so"), stack.target.site / "stray.so")
    shutil.rmtree(gone)
    append(bad / "m.cpp", "void absent(); auto* pointer = absent;")
    old = only(stack.target.site, "bad/*.so").read_bytes()

    torches.install(stack.target.site, "2.9.0", abi=1)
    result = stack.command("repair", "--yes", status=1)
    for reason in ("is gone", "undefined symbol", "torch<2.9", "not known", "no installed dist"):
        assert reason in result.stdout.partition("\npackage ")[2]
    assert [name for name, row in rows(result).items() if row != "FAILED"] == ["good"]
    assert stack.value("good") == 0 and only(stack.target.site, "bad/*.so").read_bytes() == old


def test_install_replaces_a_dependency_that_no_longer_fits_from_its_own_source(stack, torches):
    stack.sdist("ops", version="2.0")
    stack.pure_wheel("trainer", "ops")
    stack.install(stack.project("ops"))
    torches.install(stack.target.site, "2.9.0", abi=0, standard=20)  # every symbol still resolves
    assert rows(stack.install("trainer==1.0")) == {"trainer": "reused", "ops": "built"}
    assert stack.versions()["ops"] == "1.0" and stack.value("ops") == 0


def test_another_rocm_major_is_noticed_for_a_module_that_links_hip(stack, torches):
    hip = compile_library(stack.root / "hip/libamdhip64.so", "")
    torches.install(stack.target.site, hip="6.4")
    setup = f"ext.extra_link_args = ['-Wl,--no-as-needed,-rpath,{hip.parent}', '{hip}']"
    stack.install(stack.project("ops", setup=setup))
    torches.install(stack.target.site, hip="7.0")
    assert "ROCm 6.4" in stack.target.execute("import ops._C", status=1).stderr
    assert rows(stack.command("repair", "--yes")) == {"ops": "built"} and stack.value("ops") == 0


def test_an_editable_refuses_another_torch_at_import_but_no_other_copy_does(stack, torches):
    stack.install("-e", stack.project("ops"))
    shutil.copytree(stack.root / "src/ops/ops", stack.root / "copy/ops")
    (stack.root / "copy/ops/_torch_guard.py").unlink()
    torches.install(stack.target.site, "2.9.0", abi=0)  # every symbol still resolves
    assert "built for torch 2.8.0" in stack.target.execute("import ops._C", status=1).stderr
    stack.target.execute("import torch, ops._C", cwd=stack.root / "copy")
