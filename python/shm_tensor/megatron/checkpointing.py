"""Lets an older megatron-core save distributed checkpoints on a newer torch.

Each bug is detected by triggering it, because builds with one version string behave differently.
"""

import functools
import importlib.util
import inspect
import io
import os
import queue
from collections.abc import Callable
from typing import Any

from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan, WriteItem, WriteItemType

from ..errors import ShmTensorError

_STRATEGIES = "megatron.core.dist_checkpointing.strategies"


def patch_checkpointing() -> list[str]:
    """Patches the installed megatron-core's saves, and returns one sentence for each change.

    Call it on every rank before the first save. It changes nothing on a healthy pair of torch and
    megatron-core, or when called again.
    """
    planner = _strategy_module("torch").MCoreSavePlanner
    changes = []
    if _plans_objects_twice(planner):
        _plan_objects_once(planner)
        changes.append("MCoreSavePlanner adds each ShardedObject to the save plan only once")
    if importlib.util.find_spec(f"{_STRATEGIES}.filesystem_async") is None:
        return changes  # Newer releases have no writer of their own.
    writing = _strategy_module("filesystem_async")
    if _miscalls_write_item(writing.FileSystemWriterAsync):
        writing._write_item = _write_item
        _carry_into_spawned_writers(writing.FileSystemWriterAsync)
        changes.append("FileSystemWriterAsync gives _write_item the arguments this torch requires")
    return changes


def _strategy_module(name: str) -> Any:
    try:
        return importlib.import_module(f"{_STRATEGIES}.{name}")
    except ImportError as error:
        cause = f"cannot import megatron-core's checkpoint code ({error})"
        raise ShmTensorError(cause, remedy_for(error)) from error


def remedy_for(error: Exception) -> str:
    """Returns the remedy for an error of Megatron's: a missing package, or else its version."""
    absent = error.name if isinstance(error, ModuleNotFoundError) else None
    if not absent or "." in absent:
        return "Install a megatron-core that is newer than this torch"
    return {
        "megatron": "Install megatron-core, or put Megatron-LM on PYTHONPATH",
        "pkg_resources": 'Run: pip install "setuptools<70"',
        "psutil": "Run: pip install psutil",
    }.get(absent, f"Install the package that provides {absent}")


def _plans_objects_twice(planner_class: Any) -> bool:
    if not hasattr(planner_class, "_add_non_coordinator_iobytes_request"):
        return False
    planner = planner_class()
    planner.set_up_planner({"object": io.BytesIO()}, is_coordinator=False)
    return len(planner.create_local_plan().items) > 1


def _plan_objects_once(planner_class: Any) -> None:
    add_all = planner_class._add_non_coordinator_iobytes_request

    def add_missing(planner: Any, plan: SavePlan) -> None:
        additions = SavePlan([])
        add_all(planner, additions)
        planned = {item.index.fqn for item in plan.items}
        plan.items.extend(item for item in additions.items if item.index.fqn not in planned)

    planner_class._add_non_coordinator_iobytes_request = add_missing


def _miscalls_write_item(writer_class: Any) -> bool:
    """Whether Megatron's worker fails in _write_item, on an empty object sent to /dev/null."""
    item = WriteItem(MetadataIndex("object"), WriteItemType.BYTE_IO)
    results: queue.Queue[tuple[int, object]] = queue.Queue()
    unfinished: queue.Queue[int] = queue.Queue()
    unfinished.put(0)
    offered = {
        "transform_list": _transforms(),
        "local_proc_idx": 0,
        "write_bucket": (os.devnull, "object", ([(item, io.BytesIO())], [])),
        "results_queue": results,
        "write_results": {},
        "count_queue": unfinished,
        "use_fsync": False,
    }
    try:
        signature = inspect.signature(writer_class.write_preloaded_data)
        arguments = {name: offered[name] for name in signature.parameters if name in offered}
        writer_class.write_preloaded_data(**arguments)
        outcome = results.get_nowait()[1]
    except Exception as error:  # A worker with another signature is newer than this bug.
        outcome = error
    return isinstance(outcome, TypeError) and "_write_item()" in str(outcome)


def _transforms() -> list[Any]:
    """Returns what goes before the stream in a call of this torch's _write_item."""
    if "transforms" in inspect.signature(filesystem._write_item).parameters:
        return [filesystem._StorageWriterTransforms()]
    return []


def _write_item(*arguments: Any) -> Any:
    *transforms, stream, data, item, storage_key = arguments
    write: Callable[..., Any] = filesystem._write_item
    if "serialization_format" in inspect.signature(write).parameters:
        torch_save = filesystem.SerializationFormat.TORCH_SAVE
        write = functools.partial(write, serialization_format=torch_save)
    return write(*(transforms or _transforms()), stream, data, item, storage_key)


def _carry_into_spawned_writers(writer_class: Any) -> None:
    """Makes the pickled save function apply the patch in the spawned writer process too."""
    original = writer_class.get_save_function_and_args

    @functools.wraps(original)
    def get_save_function_and_args(writer: Any) -> tuple[Any, ...]:
        save, *rest = original(writer)
        return (save and functools.partial(_save_patched, save), *rest)

    writer_class.get_save_function_and_args = get_save_function_and_args


def _save_patched(save: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    _strategy_module("filesystem_async")._write_item = _write_item
    return save(*arguments, **keywords)
