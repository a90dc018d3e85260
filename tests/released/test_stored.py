"""What a release has written is still read: wheels, stamps, build folders and checkpoints."""

import json
from pathlib import Path

import pytest
from released.json_keys import lost_keys

from backend.support import only, unpack
from support.megatron_versions import megatron_path

REPORT = "import plain_module as m; print(m.torch_version, m.abi)"


def build(code, project, venv, output, *flags):
    built = code.backend("wheel", project, "-o", output, "--no-isolation", venv.setting, *flags)
    return Path(built.stdout.strip())


def findings(today, venv, *arguments, status):
    report = today.backend("check", "--json", venv.setting, *arguments, status=status).stdout
    (binary,) = json.loads(report)["binaries"]
    return {finding["cause"]: finding["message"] for finding in binary["findings"]}


@pytest.fixture
def project(release, tmp_path):
    return release.extract(tmp_path / "project", "tests/packages/plain_module")


@pytest.fixture
def wheel(old, project, venv, tmp_path):
    """The project, built by the release for the stand-in torch 2.8.0."""
    return build(old, project, venv, tmp_path / "old")


def test_check_reads_the_stamp_in_a_wheel_and_in_an_environment(today, wheel, venv, torches):
    unpack(wheel, venv.site)
    for what in (wheel, "--installed"):
        assert findings(today, venv, what, status=0) == {}
    # This torch has the same symbols, so only the stamp can tell.
    torches.install(venv.site, "2.9.0")
    for what in (wheel, "--installed"):
        assert "torch 2.8.0, not 2.9.0" in findings(today, venv, what, status=1)["torch-version"]


def test_the_releases_own_wheel_fits_the_real_torch(release, today, real_torch):
    wheel = only(release.built() / "wheels", "shm_tensor-*.whl")
    assert findings(today, real_torch, wheel, status=0) == {}


def test_repair_rebuilds_what_the_release_installed_and_the_stamp_keeps_its_keys(
    today, project, wheel, venv, torches
):
    unpack(wheel, venv.site)
    origin = {"url": project.as_uri(), "dir_info": {}}  # As `pip install FOLDER` records it.
    record = only(venv.site, "plain_module-*.dist-info")
    (record / "direct_url.json").write_text(json.dumps(origin))
    with (record / "RECORD").open("a") as files:
        files.write(f"{record.name}/direct_url.json,,\n")
    stamp = venv.stamp("plain_module")

    torches.install(venv.site, "2.9.0")
    assert "built for torch 2.8.0, but torch 2.9.0" in venv.execute(REPORT, status=1).stderr
    today.backend("repair", "--yes", "--no-isolation", venv.setting, env={"PIP_NO_INDEX": "1"})
    assert venv.execute(REPORT).stdout == "2.9.0 1\n"
    assert lost_keys(stamp, venv.stamp("plain_module")) == []
    assert venv.stamp("plain_module")["format"] == stamp["format"]


@pytest.mark.slow
def test_merge_joins_the_releases_wheel_with_one_of_todays(
    today, project, wheel, venv, torches, tmp_path
):
    torches.install(venv.site, "2.9.0")
    newer = build(today, project, venv, tmp_path / "new")
    today.backend("merge", wheel, newer, "-o", tmp_path / "merged")
    unpack(only(tmp_path / "merged", "*.whl"), venv.site)
    for version in ("2.9.0", "2.8.0"):
        torches.install(venv.site, version)
        assert venv.execute(REPORT).stdout == f"{version} 1\n"


@pytest.mark.slow
def test_a_folder_that_the_release_has_built_in_builds_again(old, today, project, venv):
    pip = ["-m", "pip", "--python", venv.python, "install", "--no-build-isolation", "--no-deps"]
    for code in (old, today):
        code.python(*pip, "--no-index", "-Cbuild-dir=kept", "-e", project)
        assert venv.execute(REPORT).stdout == "2.8.0 1\n"


@pytest.mark.slow
def test_a_checkpoint_saved_under_the_releases_patches_loads_under_todays(
    release, old, today, tmp_path
):
    job = release.extract(tmp_path / "kit", "tests/kit") / "checkpoint_job.py"
    for code, steps in ((old, ["sync", "forked"]), (today, ["load-sync", "load-forked"])):
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0, "RANK": 0, "WORLD_SIZE": 1}
        env["PYTHONPATH"] = f"{code.path}:{megatron_path('0.12.3')}"
        env |= {"CUDA_VISIBLE_DEVICES": "", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": 1}
        code.python(job, tmp_path, "patch", *steps, env=env)
