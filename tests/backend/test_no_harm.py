"""`install` leaves the target's other packages working, whatever becomes of the command."""

import os
import subprocess
import zipfile

import pytest

from backend.stacks import rows, write
from backend.standins import compile_library
from backend.support import Venv, only, run


def version_in(stack, module):
    return stack.target.execute(f"import {module}; print({module}.version)").stdout.strip()


@pytest.fixture
def with_loader(stack):
    """The target has `loader`, which needs arrays<2. The index has a later one of each."""
    stack.target.pip("install", stack.pure_wheel("loader", "arrays<2"), stack.pure_wheel("arrays"))
    stack.pure_wheel("arrays", version="2"), stack.pure_wheel("loader", "arrays", version="2")
    return stack


def test_an_older_release_is_taken_if_that_keeps_a_requirement_met(with_loader):
    stack = with_loader
    stack.pure_wheel("dtypes", "arrays"), stack.pure_wheel("dtypes", "arrays>=2", version="2")
    stack.install("dtypes>=0")
    assert [version_in(stack, name) for name in ("dtypes", "arrays")] == ["1.0", "1.0"]


@pytest.mark.slow
def test_breaking_a_requirement_is_refused_until_its_owner_changes_too(with_loader):
    stack = with_loader
    message = stack.install("arrays==2", status=2).stderr
    assert "the target's loader needs arrays<2" in message and version_in(stack, "arrays") == "1.0"
    stack.install("arrays==2", "loader==2")
    assert version_in(stack, "arrays") == "2"


@pytest.mark.slow
def test_an_upgrade_of_a_dependency_is_listed(stack):
    stack.target.pip("install", stack.pure_wheel("arrays"))
    stack.pure_wheel("arrays", version="2"), stack.pure_wheel("dtypes", "arrays>=2")
    for options in (["--dry-run"], []):
        lines = stack.install("dtypes>=0", *options).stdout.splitlines()
        assert any(line.startswith("arrays") and line.endswith("replaces 1.0") for line in lines)


@pytest.mark.parametrize("file", ["ops/__init__.py", "ops.py", "b-2.data/platlib/ops/__init__.py"])
def test_a_wheel_never_overwrites_or_hides_anothers_module(stack, file):
    stack.target.pip("install", stack.pure_wheel("a", files=["ops/__init__.py"]))
    stack.pure_wheel("b", version="2", files=[file])
    message = stack.install(stack.project("other"), "b==2", status=2).stderr
    assert "ops/__init__.py, which belongs to the target's a 1.0" in message
    assert version_in(stack, "ops") == "1.0" and stack.builds() == []


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["-e"]])
def test_nor_does_a_build(stack, options):
    stack.target.pip("install", stack.pure_wheel("a", files=["ops/__init__.py"]))
    assert "the target's a 1.0" in stack.install(*options, stack.project("ops"), status=2).stderr
    assert "ops" not in stack.versions() and version_in(stack, "ops") == "1.0"


def test_nor_do_two_new_wheels(stack):
    stack.pure_wheel("a", files=["ops.py"]), stack.pure_wheel("b", version="2", files=["ops.py"])
    assert "only one of the two" in stack.install("a>=0", "b>=0", status=2).stderr


def test_equal_and_stray_files_may_be_shared(stack):
    strays = ["tests/__init__.py", "LICENSE", ".DS_Store", "build_backend.py"]
    stack.target.pip("install", stack.pure_wheel("a", files=["space/__init__.py", *strays]))
    stack.pure_wheel("b", files=["space/__init__.py"])
    stack.pure_wheel("c", version="2", files=strays)
    assert rows(stack.install("b>=0", "c>=0")) == {"b": "reused", "c": "reused"}


@pytest.mark.slow
@pytest.mark.parametrize(("old", "new"), ["ab", "ba"])
def test_a_file_may_move_between_packages(stack, old, new):
    stack.target.pip("install", stack.pure_wheel(old, files=["ops.py"]))
    stack.pure_wheel(old, version="2"), stack.pure_wheel(new, version="2", files=["ops.py"])
    stack.install("a==2", "b==2")
    assert version_in(stack, "ops") == "2"


@pytest.mark.slow
def test_a_triton_of_another_name_counts_as_triton(stack):
    files = ["triton/__init__.py"]
    stack.target.pip("install", stack.pure_wheel("pytorch-triton", version="3.3+git1", files=files))
    stack.pure_wheel("triton", version="3.8", files=files)
    stack.pure_wheel("ssm", "triton>=3"), stack.pure_wheel("newer", "triton>=3.8")
    assert rows(stack.install("ssm>=0")) == {"ssm": "reused"}
    assert "the target has triton 3.3+git1" in stack.install("newer>=0", status=2).stderr
    assert version_in(stack, "triton") == "3.3+git1"


def test_a_target_that_cannot_be_written_is_found_before_a_build(stack):
    lock, unlock = (["chmod", "a-w"], ["chmod", "u+w"])
    if os.geteuid() == 0:
        lock, unlock = (["chattr", "+i"], ["chattr", "-i"])
    if subprocess.run([*lock, stack.target.site], check=False, timeout=30).returncode:
        pytest.skip("root can write to any folder of this file system")
    try:
        message = stack.install(stack.project("ops"), status=2).stderr
    finally:
        run(*unlock, stack.target.site)
    assert "--system-site-packages" in message and stack.builds() == []


# Ends pip as it is about to write one file: by a kill, or as a full disk does.
INTERRUPT = """
import os, sys
def hook(event, arguments):
    is_write = event == "open" and "w" in str(arguments[1])
    if is_write and str(arguments[0]).endswith(os.environ["AT"]):
        if os.environ["HOW"] == "kill":
            os._exit(137)
        raise OSError(28, "No space left on device")
if "AT" in os.environ:
    sys.addaudithook(hook)
"""


def interrupt(stack, at, how="kill"):
    files = ["ops/__init__.py", "ops/last.py"]
    stack.target.pip("install", stack.pure_wheel("ops", files=files))
    new = stack.pure_wheel("ops", version="2", files=files)
    write(stack.target.site, {"interrupt.py": INTERRUPT, "interrupt.pth": "import interrupt\n"})
    assert "to finish this" in stack.install("ops==2", env={"AT": at, "HOW": how}, status=2).stderr
    new.unlink()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("at", "how", "command"),
    [
        ("ops/last.py", "kill", ["repair"]),
        ("ops-2.dist-info/RECORD", "kill", ["install", "ops>=0"]),
        ("ops-2.dist-info/RECORD", "full", ["repair"]),
    ],
)
def test_the_next_run_finishes_an_interrupted_installation(stack, at, how, command):
    interrupt(stack, at, how)
    assert "was interrupted" in stack.command(*command, "--dry-run", status=(0, 2)).stderr
    stack.command(*command)
    assert version_in(stack, "ops.last") == "2" and only(stack.target.site, "ops-*").name[4] == "2"
    assert not [*stack.target.site.glob("~*"), *stack.target.site.glob(".torch-ext-build*")]


def test_it_keeps_what_the_user_has_installed_since(stack):
    interrupt(stack, "ops/last.py")
    stack.target.pip("install", stack.pure_wheel("ops", version="3", files=["ops/__init__.py"]))
    stack.command("repair")
    assert version_in(stack, "ops") == "3"


def test_it_upgrades_nothing_once_the_target_has_changed(stack):
    interrupt(stack, "ops/last.py", "full")
    stack.target.pip("install", stack.pure_wheel("app", "ops<2"))
    assert "has changed since" in stack.command("repair").stderr
    assert version_in(stack, "ops") == "1.0"


def with_file(wheel, name, text):
    with zipfile.ZipFile(wheel, "a") as archive:
        archive.writestr(name, text)
    return wheel


@pytest.mark.slow
def test_a_wheel_that_pip_cannot_install_stops_no_later_command(stack):
    with_file(
        stack.pure_wheel("bad"), "bad-1.0.dist-info/entry_points.txt", "[console_scripts]\nx=y"
    )
    stack.pure_wheel("good")
    stack.install("bad>=0", status=2)
    assert "install bad anew" in stack.install("good>=0").stderr
    assert "good" in stack.versions() and "bad" not in stack.versions()


def test_a_requirement_of_an_extra_in_use_stays_met(stack):
    stack.pure_wheel("lib", "dep<2; extra == 'gpu'"), stack.pure_wheel("dep")
    stack.target.pip("install", stack.pure_wheel("app", "lib[gpu]"), "dep", env=stack.env)
    stack.pure_wheel("dep", version="2")
    assert "lib needs dep<2" in stack.install("dep>=2", status=2).stderr


def test_a_namespace_takes_more_parts_and_no_module_hides_it(stack):
    code = "__path__ = __import__('pkgutil').extend_path(__path__, __name__)  # "
    a, b = (
        with_file(stack.pure_wheel(n, files=[f"ns/{n}.py"]), "ns/__init__.py", code + n)
        for n in "ab"
    )
    stack.target.pip("install", a, stack.pure_wheel("c", files=["bare/c.py"]))
    stack.install(b)
    assert version_in(stack, "ns.a") == version_in(stack, "ns.b") == "1.0"
    assert "bare/c.py" in stack.install(stack.pure_wheel("bare"), status=2).stderr


def test_an_installed_editable_is_not_hidden(stack):
    stack.install("-e", stack.project("ops"))
    stack.pure_wheel("other", files=["ops/__init__.py"])
    assert "the target's ops 1.0" in stack.install("other>=0", status=2).stderr


def test_nor_is_a_namespace_in_a_lower_layer(stack, tmp_path):
    stack.target.pip("install", stack.pure_wheel("a", files=["space/a.py"]))
    stack.target = Venv.create(tmp_path / "layer").see(stack.target.site)
    stack.pure_wheel("b", files=["space/__init__.py"])
    assert "space/a.py" in stack.install("b>=0", status=2).stderr


@pytest.mark.parametrize("file", ["data/share/table.txt", "scripts/tool"])
def test_nor_is_a_file_outside_site_packages_overwritten(stack, file):
    stack.target.pip("install", stack.pure_wheel("a", files=[f"a-1.0.data/{file}"]))
    stack.pure_wheel("b", version="2", files=[f"b-2.data/{file}"])
    assert "belongs to the target's a" in stack.install("b>=0", status=2).stderr


def test_a_shared_file_outlasts_the_upgrade_of_one_owner(stack):
    stack.target.pip("install", *(stack.pure_wheel(name, files=["common.py"]) for name in "ab"))
    stack.install(stack.pure_wheel("a", version="2"))
    assert version_in(stack, "common") == "1.0"


@pytest.mark.slow
def test_a_command_that_fails_leaves_an_editables_modules_as_they_were(stack):
    stack.install("-e", ops := stack.project("ops"), env={"TINY_VALUE": "1"})
    bad = stack.project("bad", "ops", setup="'bdist_wheel' in sys.argv and sys.exit('no')")
    assert rows(stack.install("-e", ops, bad, env={"TINY_VALUE": "2"}, status=2))["ops"] == "built"
    assert stack.value("ops") == 1


def test_a_published_wheel_is_judged_by_the_binaries_that_link_torch(stack):
    wheel = stack.root / stack.command("wheel", stack.project("ops")).stdout.strip()
    plain = compile_library(stack.root / "_own.so", 'extern "C" void* PyInit__own() { return 0; }')
    with zipfile.ZipFile(wheel, "a") as archive:
        archive.write(plain, "ops/_own.so")
    assert rows(stack.install(wheel)) == {"ops": "reused"}


def test_a_published_wheel_that_lacks_a_system_library_is_not_installed(stack):
    library = compile_library(stack.root / "lib/librdmacm.so.99", "")
    setup = f"ext.extra_link_args = ['-Wl,--no-as-needed', '{library}']"
    made = stack.command("wheel", stack.project("ops", setup=setup), "-Ctorch.audit=warn")
    message = stack.install(stack.root / made.stdout.strip(), status=2).stdout
    assert "Install rdma-core" in message and "ops" not in stack.versions()


def test_an_extra_in_use_gets_what_its_new_version_needs(stack):
    old = stack.pure_wheel("arrays", "plain; extra == 'io'"), stack.pure_wheel("plain")
    stack.target.pip("install", stack.pure_wheel("loader", "arrays[io]"), *old, env=stack.env)
    stack.pure_wheel("arrays", "codec; extra == 'io'", version="2"), stack.pure_wheel("codec")
    stack.install("arrays==2")
    assert [version_in(stack, name) for name in ("arrays", "codec")] == ["2", "1.0"]
