"""`torch-ext-build merge`: the wheel that it writes, and what it refuses."""

import base64
import csv
import hashlib
import json
import shutil
import zipfile

import pytest

from backend.merging import TORCHES, Merging, edited, telling
from backend.projects import Tiny
from backend.support import TOOLS, Venv, cli, run
from backend.wheelhouse import link_packages


@pytest.fixture(scope="module")
def wheels(torches, wheelhouse, tmp_path_factory):
    folder = tmp_path_factory.mktemp("builds")
    venv = Venv.create(folder / "venv")
    link_packages(venv, "pip", "setuptools", "packaging")
    tiny = Tiny(folder / "tiny", venv, wheelhouse.environment(folder))
    tiny.write("options['install_requires'] = ['torch']", {"m.cpp": telling()})
    return [Merging(tiny, torches).build(version) for version in TORCHES]


@pytest.fixture
def merging(tiny, torches):
    return Merging(tiny, torches)


def files_of(site):
    names = (str(path.relative_to(site)) for path in site.rglob("*") if path.is_file())
    return {name for name in names if not name.startswith("torch")}


@pytest.mark.parametrize("installer", ["pip", "uv", "uv with links"])
def test_one_install_serves_each_torch_in_turn_and_leaves_nothing(merging, wheels, installer):
    target, env = merging.tiny.target, merging.tiny.env
    uv = (TOOLS / "uv", "pip")
    tool = (target.python, "-m", "pip") if installer == "pip" else uv
    where = ["--yes"] if installer == "pip" else ["-p", target.python]
    links = ["--link-mode=symlink"] if "links" in installer else []
    before = files_of(target.site)
    run(
        *tool,
        "install",
        "--no-deps",
        *where[: 2 * (tool == uv)],
        *links,
        merging.merge(*wheels),
        env=env,
    )
    for version in TORCHES:
        merging.use(version)
        installed = files_of(target.site)
        code = "import tiny._C as m; print(m.torch, m.__file__ == m.__spec__.origin)"
        assert run(target.python, "-Bc", code).stdout.split() == [version, "True"]
        assert files_of(target.site) == installed
    run(*tool, "uninstall", *where, "tiny", env=env)
    assert files_of(target.site) == before


def test_with_no_build_that_fits_the_error_gives_each_reason_and_the_cure(merging, wheels):
    target = merging.tiny.target
    target.pip("install", "--no-deps", wheel := merging.merge(*wheels), env=merging.tiny.env)
    merging.torches.install(target.site, "2.8.1", abi=0)
    error = target.execute("import tiny._C", status=1).stderr.partition("ImportError: ")[2]
    assert error.splitlines()[:4] == [
        "tiny has no build for torch 2.8.1. It has:",
        "  torch 2.4.0 (no CUDA code): torch's C++ interface changes with every minor release",
        "  torch 2.8.0 (no CUDA code): _GLIBCXX_USE_CXX11_ABI was 1 and is now 0",
        "  torch 2.9.0 (no CUDA code): torch's C++ interface changes with every minor release",
    ]
    assert "torch-ext-build repair" in error
    for what in (wheel, "--installed"):
        text = cli("check", what, target.setting, status=1).stdout
        assert "abi: its wheel has no build for torch 2.8.1" in text and "torch 2.9.0 (no" in text
    merging.use("2.8.0")
    assert "1 of 1 binaries fit" in cli("check", wheel, target.setting).stdout


def test_the_bytes_depend_on_neither_the_order_nor_the_steps(merging, wheels):
    at_once = merging.merge(*wheels).read_bytes()
    assert merging.merge(*reversed(wheels), name="reversed").read_bytes() == at_once
    two = merging.merge(*wheels[1:], name="steps")
    assert merging.merge(two, wheels[0], name="steps").read_bytes() == at_once


def test_the_record_is_right_and_shared_files_are_stored_once(merging, wheels):
    with zipfile.ZipFile(merging.merge(*wheels)) as archive:
        record = list(csv.reader(archive.read("tiny-1.0.dist-info/RECORD").decode().splitlines()))
        assert sorted(row[0] for row in record) == sorted(archive.namelist())
        for name, digest, size in record[:-1]:
            data = archive.read(name)
            expected = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=")
            assert (digest, size) == (f"sha256={expected.decode()}", str(len(data)))
        assert sum(archive.read(name).startswith(b"\x7fELF") for name in archive.namelist()) == 3
        assert sum(name.endswith("__init__.py") for name in archive.namelist()) == 1
        assert json.loads(archive.read("_torch_variants_tiny.json"))["format"] == 1


def test_labels_and_pins_of_a_torch_are_dropped_and_the_strictest_tag_stays(
    merging, wheels, tmp_path
):
    changed = []
    for wheel, label, glibc in zip(
        wheels, ("pt24cu121", "torch2.8", "cpu"), (17, 34, 28), strict=True
    ):
        versioned = edited(
            wheel, tmp_path / "a", {"METADATA": ("\nVersion: 1.0", f"\nVersion: 1.0+{label}")}
        )
        changes = {"METADATA": ("Dist: torch", f"Dist: torch=={glibc}; os_name")}
        changes["WHEEL"] = ("-linux_", f"-manylinux_2_{glibc}_")
        changed.append(edited(versioned, tmp_path / label, changes))
    merged = merging.merge(*changed)
    assert merged.name == wheels[0].name.replace("-linux_", "-manylinux_2_34_")
    metadata = zipfile.Path(merged, "tiny-1.0.dist-info/METADATA").read_text().splitlines()
    assert {"Version: 1.0", "Requires-Dist: torch; os_name"} <= set(metadata)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"METADATA": ("Name: tiny", "Name: other")}, "the project differs: tiny in"),
        ({"METADATA": ("\nVersion: 1.0", "\nVersion: 1.1")}, "the version differs: 1.0 in"),
        ({"METADATA": ("\nVersion: 1.0", "\nVersion: 1.0+gabc1234")}, "the version differs"),
        (
            {"METADATA": ("Dist: torch", "Dist: torch\nRequires-Dist: triton")},
            "requires triton, and not every build",
        ),
        ({"WHEEL": ("Tag: cp3", "Tag: cp4")}, "the Python differs"),
        ({"WHEEL": ("-linux_", "-linux_other")}, "the machine differs"),
        ({"tiny/__init__.py": "x = 1"}, "tiny/__init__.py differs between"),
        ({"tiny/more.py": ""}, "tiny/more.py is in only one of"),
        ({"tiny/_torch_stamp.json": "[]"}, "has a damaged stamp"),
        ({"tiny/_torch_stamp.json": "{"}, "has a damaged stamp"),
        (
            {"_torch_stamp.json": ("2.8.0", "2.4.1"), "stamp.json": ('abi": true', 'abi": false')},
            "are builds for the same torches",
        ),
        ({"_torch_variants_tiny.json": '{"format": 2}'}, "has format 2, and this torch-ext-build"),
    ],
)
def test_builds_that_do_not_belong_together_are_refused(
    merging, wheels, tmp_path, changes, expected
):
    assert expected in merging.refusal(wheels[0], edited(wheels[1], tmp_path / "edited", changes))


def test_input_that_is_no_stamped_wheel_is_refused(merging, wheels, stack, tmp_path):
    assert "has no stamp" in merging.refusal(stack.pure_wheel("tiny"))
    assert "is not a file" in merging.refusal(tmp_path / "absent.whl")
    assert "is not a readable wheel" in merging.refusal(merging.tiny.target.root / "pyvenv.cfg")
    assert "at most 99 builds" in merging.refusal(*[wheels[0]] * 100)
    assert "for the same torches" in merging.refusal(merging.merge(*wheels), wheels[0])
    before = wheels[0].read_bytes()
    assert "would replace" in cli("merge", *wheels, "-o", wheels[0].parent, status=2).stderr
    assert wheels[0].read_bytes() == before


@pytest.mark.slow
def test_install_takes_a_merged_wheel_and_repair_rebuilds_only_when_no_build_fits(merging, stack):
    sdist, built = stack.sdist("ops"), []
    for version in ("2.4.0", "2.8.0"):
        merging.use(version)
        built.append(stack.command("wheel", "ops==1.0", "-o", version).stdout.strip())
    shutil.copy(merging.merge(*(stack.root / path for path in built)), sdist.parent)
    stack.builds()
    assert "a published wheel that fits this torch" in stack.install("ops==1.0").stdout
    merging.use("2.4.0")
    assert "everything fits" in stack.command("repair").stderr
    assert stack.value("ops") == 0 and stack.builds() == []
    merging.use("2.9.0")
    assert "install ops==1.0" in stack.command("repair", "--yes", status=1).stdout
    stack.install("ops==1.0")
    assert stack.value("ops") == 0 and stack.builds() == ["ops"]
    assert not list(stack.target.site.glob("_torch_variants*"))
