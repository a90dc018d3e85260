"""python -m shm_tensor.megatron, mostly on a stand-in for Megatron, which imports faster."""

import json
import shutil
from pathlib import Path

import pytest

import shm_tensor
from support.commands import ROOT, python
from support.megatron_versions import megatron_path

KEYWORDS = (
    "*, tensor_send_prev, tensor_recv_prev, tensor_send_next, tensor_recv_next, group, "
    "prev_pipeline_rank, next_pipeline_rank"
)
IMPORT = "from megatron.core.pipeline_parallel import p2p_communication as p2p\n"
NEVER_PATCHED = "never imported"


def stand_in(folder, keywords=KEYWORDS):
    package = folder / "megatron" / "core" / "pipeline_parallel"
    package.mkdir(parents=True)
    (package.parent / "__init__.py").touch()
    (package / "p2p_communication.py").write_text(f"""
def _p2p_ops({keywords}): ...
def _batched_p2p_ops({keywords}): ...
def _communicate_shapes(tensor_send_next, tensor_send_prev, recv_prev, recv_next, config): ...
""")
    return folder


def launch(folder, source, before=(), after=(), **options):
    script = folder / "script.py"
    script.write_text(source)
    return python("-m", "shm_tensor.megatron", *before, script, *after, **options)


def test_options_before_the_script_are_the_channels_and_local_rank_is_the_scripts(tmp_path):
    source = IMPORT + (
        "import json, sys\nfrom shm_tensor._connect.options import resolve_settings\n"
        "print(json.dumps([sys.argv[1:], resolve_settings({})]))"
    )
    before = "--local-rank=3 --transport shm --timeout 2min --pool-bytes=1MiB --local_rank 4"
    before += " --backlog_bytes 0 --verify"
    after = ["--", "--timeout", "x", "-h", "--t", ""]
    result = launch(
        stand_in(tmp_path), source, before.split(), after, SHM_TENSOR_TRANSPORT="distributed"
    )
    arguments, settings = json.loads(result.stdout)
    assert arguments == ["--local-rank=3", "--local_rank=4", *after]
    chosen = {"transport": "shm", "timeout": 120, "pool_bytes": 1 << 20, "backlog_bytes": 0}
    assert settings == chosen | {"verify": True}
    assert NEVER_PATCHED not in result.stderr


@pytest.mark.parametrize(
    ("before", "reason"),
    [
        (["--pool-bytes", "lots"], "--pool_bytes: 'lots' is not a size"),
        (["--timeout", "0"], "timeout must be more than 0"),
        (["--lr=1"], "unrecognized arguments: --lr=1"),
        ([], "SHM_TENSOR_VERIFY: 'maybe' is not one of"),
        (["absent.py"], "there is no script 'absent.py'"),
    ],
)
def test_a_bad_command_line_is_explained_before_the_script_runs(tmp_path, before, reason):
    result = launch(tmp_path, "print('ran')", before, check=False, SHM_TENSOR_VERIFY="maybe")
    assert result.returncode != 0 and not result.stdout
    assert reason in result.stderr and "Traceback" not in result.stderr


def test_the_megatron_that_the_script_picks_is_patched_and_not_one_in_the_working_folder(tmp_path):
    on_path, picked, cwd = (stand_in(tmp_path / name) for name in ("on_path", "picked", "cwd"))
    (cwd / "beside.py").touch()
    report = IMPORT + "import beside\nprint(p2p.__file__, p2p._p2p_ops.__module__)"
    pick = f"import sys\nsys.path.insert(0, {str(picked)!r})\n"
    for source, expected in ((pick + report, picked), (report, on_path)):
        file, home = launch(tmp_path, source, cwd=cwd, PYTHONPATH=str(on_path)).stdout.split()
        assert Path(file).is_relative_to(expected) and home.startswith("shm_tensor.")


def test_a_script_named_by_a_relative_path_finds_the_megatron_above_its_folder(tmp_path):
    folder = stand_in(tmp_path) / "examples"
    folder.mkdir()
    pick = "import os, sys\nsys.path.insert(0, os.path.dirname(os.path.dirname(__file__)))\n"
    (folder / "train.py").write_text(pick + IMPORT + "print(p2p.__file__)")
    result = python("-m", "shm_tensor.megatron", "train.py", cwd=folder)
    assert Path(result.stdout.strip()).is_relative_to(tmp_path)


def test_an_unsupported_megatron_stops_the_script_even_if_it_tries_again(tmp_path):
    source = f"try:\n    {IMPORT}except Exception:\n    pass\n{IMPORT}print('ran')"
    result = launch(stand_in(tmp_path, "novelty"), source, check=False)
    assert result.returncode == 1 and not result.stdout and "Traceback" not in result.stderr
    assert "this Megatron is not supported: _p2p_ops" in result.stderr


@pytest.mark.parametrize(("ending", "warnings"), [("", 1), ("exit(0)", 1), ("exit(3)", 0)])
def test_a_script_that_succeeds_without_the_pipeline_gets_a_warning(tmp_path, ending, warnings):
    result = launch(stand_in(tmp_path), ending, check=False)
    assert result.returncode == (0 if warnings else 3)
    assert result.stderr.count(NEVER_PATCHED) == warnings


SPAWNER = f"""
import multiprocessing, os, sys
import torch.distributed as dist
from torch.distributed import init_process_group

def rank(methods):
    if methods:
        return start(methods)
    {IMPORT}
    assert "shm_tensor" in dist.Backend.backend_list
    print(p2p._p2p_ops.__module__.partition(".")[0], os.environ["SHM_TENSOR_VERIFY"])
    try:
        init_process_group("gloo", store=dist.HashStore(), rank=3, world_size=2)
    except Exception as error:
        print(type(error).__name__)

def start(methods):
    multiprocessing.get_context(methods[0]).Process(target=rank, args=(methods[1:],)).start()

if __name__ == "__main__":
    start(sys.argv[1:])
"""


@pytest.mark.slow
@pytest.mark.parametrize("methods", ["fork", "forkserver", "spawn spawn"])
def test_ranks_that_the_script_starts_are_patched_and_checked(tmp_path, methods):
    result = launch(stand_in(tmp_path), SPAWNER, ["--verify"], methods.split(), seconds=60)
    assert result.stdout.split() == ["shm_tensor", "True", "Refusal"]
    assert NEVER_PATCHED not in result.stderr


SAVER = """
import pathlib, sys, torch

def rank(_):
    from checkpoint_job import load, save
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    folder = pathlib.Path(sys.argv[1])
    save(folder, "sync")
    load(folder)
    print("loaded")

if __name__ == "__main__":
    torch.multiprocessing.spawn(rank)
"""


@pytest.mark.slow
def test_a_spawned_rank_saves_with_a_megatron_that_needs_the_checkpoint_patch(tmp_path):
    path = f"{megatron_path('0.12.3')}:{ROOT / 'tests' / 'kit'}"
    result = launch(tmp_path, SAVER, after=[tmp_path / "saved"], PYTHONPATH=path)
    assert result.stdout.endswith("loaded\n")


def test_patch_checkpointing_imports_without_the_compiled_module(tmp_path):
    package = Path(shm_tensor.__file__).parent
    shutil.copytree(package, tmp_path / "shm_tensor", ignore=shutil.ignore_patterns("*.so"))
    source = (
        "from shm_tensor.megatron import patch_checkpointing as f; print(f.__code__.co_filename)"
    )
    assert python("-c", source, cwd=tmp_path).stdout.startswith(str(tmp_path))
