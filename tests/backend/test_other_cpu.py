"""Nothing that is for another CPU is built with, packed or reused. tests/arm has the real Arm."""

import os
import platform
import struct

import pytest

from backend.houses import with_torches
from backend.standins import compile_library, write_script
from backend.support import cli, only
from torch_ext_build._util.cache import own_folder

PPC64LE = struct.pack("<H", 21)
AS_DATA = "options['package_data'] = {'': ['*.so']}\n"


def make_foreign(path):
    data = path.read_bytes()
    path.write_bytes(data[:18] + PPC64LE + data[20:])
    return path


def test_a_module_for_another_cpu_is_refused(tiny):
    setup = f"""
        class Cross(build_ext):
            def build_extensions(self):
                super().build_extensions()
                path = self.get_ext_fullpath("tiny._C")
                data = open(path, "rb").read()
                open(path, "wb").write(data[:18] + {PPC64LE!r} + data[20:])
        options["cmdclass"] = dict(build_ext=Cross)
        """
    assert f"machine: it is for ppc64le, and this is {os.uname().machine}" in (
        tiny.write(setup).failure()
    )


def test_a_library_for_another_cpu_is_refused_unless_its_path_says_so(tiny):
    path = make_foreign(compile_library(tiny.write(AS_DATA).root / "tiny/libextra.so", "int x;"))
    assert "after removing what another machine has left" in tiny.failure()
    assert "it is for ppc64le" in cli("check", path, tiny.target.setting, status=1).stdout
    tiny.install("-Ctorch.audit=warn")
    for what in (only(tiny.out, "*.whl"), "--installed"):
        assert "libextra.so" in cli("check", what, tiny.target.setting, status=1).stdout
    path.rename(path.with_name("libextra_ppc64le.so"))
    assert "warning: machine: it is for ppc64le" in tiny.build().stderr


def test_a_library_for_another_cpu_excuses_no_module_of_its_package(tiny):
    tiny.write().install()
    folder = tiny.binary.parent
    tiny.binary.rename(folder / f"_C.cpython-39-{platform.machine()}-linux-gnu.so")
    make_foreign(compile_library(folder / "libextra_ppc64le.so", "int x;"))
    assert "FAIL" in cli("check", folder, tiny.target.setting, status=1).stdout


def test_a_library_that_the_linker_has_passed_over_is_named(tiny):
    make_foreign(compile_library(tiny.root / "lib/libextra.so", "int x;"))
    tiny.write("options['ext_modules'] = [extension(extra_link_args=['-Llib', '-lextra'])]")
    assert "lib/libextra.so" in (message := tiny.failure()) and "for another CPU" in message


def test_a_flag_that_fails_cmakes_test_of_the_compiler_is_named(project, venv, torches, offline):
    torches.install(venv.site)
    env = {**offline, "CXXFLAGS": "-mfor-another-cpu"}
    log = cli("wheel", project, "-o", project, venv.setting, env=env, status=2).stderr
    assert "-mfor-another-cpu" in log.rpartition("torch-ext-build: error: ")[2]


def test_a_module_that_another_machine_has_left_beside_ours_is_harmless(tiny):
    tiny.write(AS_DATA).install()
    left = tiny.root / "tiny" / tiny.binary.name.replace(os.uname().machine, "powerpc64le")
    left.write_bytes(tiny.binary.read_bytes())
    make_foreign(left)
    assert "warning: machine" in tiny.build().stderr
    assert "warning: machine" in cli("check", only(tiny.out, "*.whl"), tiny.target.setting).stdout


@pytest.mark.parametrize("command", [["plan"], ["check", "--installed"]])
def test_a_torch_for_another_cpu_is_named(tiny, command):
    for library in tiny.target.site.glob("torch/lib/*.so"):
        make_foreign(library)
    assert "is for ppc64le, and this is" in cli(*command, tiny.target.setting, status=2).stderr


def test_a_python_for_another_cpu_is_named(tiny, tmp_path):
    (python := tmp_path / "python").write_bytes(tiny.target.python.read_bytes())
    make_foreign(python).chmod(0o755)
    assert "another CPU" in cli("plan", f"-Ctorch.python={python}", status=2).stderr


def test_workers_of_another_cpu_are_refused(tiny, tmp_path):
    write_script(tmp_path / "bin/uname", "echo ppc64le")
    prefix = write_script(tmp_path / "prefix", f'PATH={tmp_path}/bin:$PATH exec "$@"')
    assert "workers are ppc64le" in tiny.write().failure(f"-Ctorch.workers={prefix}")


def test_each_cpu_has_its_own_part_of_the_cache(tmp_path, monkeypatch):
    ours = own_folder(tmp_path)
    monkeypatch.setattr("platform.machine", lambda: "ppc64le")
    assert not own_folder(tmp_path).is_relative_to(ours)


def test_a_fetched_torch_without_cuda_is_refused_where_gpus_are_named(stack, torches):
    project = with_torches(stack, torches).project("ops")
    words = ["wheel", project, "--torch=2.6.0", "-Ctorch.archs=9.0", "--no-isolation"]
    message = cli(*words, env=stack.env, cwd=stack.root, status=2).stderr
    assert "has no CUDA" in message and "--extra-index-url" in message
    cli(*words, "-Ctorch.cuda=off", env=stack.env, cwd=stack.root)
