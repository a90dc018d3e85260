"""Reads the tensor list of a Hugging Face safetensors checkpoint from its index and headers."""

import json
import os
import re
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any

from ...errors import ShmTensorError
from .header import LARGEST_HEADER_BYTES, Damaged, Header, read_header, read_values

_INDEX = "model.safetensors.index.json"


@dataclass
class Checkpoint:
    folder: Path
    config: dict[str, Any]
    index: dict[str, str] = field(default_factory=dict)
    tensors: dict[str, Header] = field(default_factory=dict)
    # safetensors.torch.save_model records tied weights here: dropped name -> kept name.
    metadata: dict[str, str] = field(default_factory=dict)
    # File name -> kind of damage, and its description.
    damage: dict[str, tuple[str, str]] = field(default_factory=dict)

    def dangling(self) -> dict[str, str]:
        """Returns the index entries with no tensor behind them."""
        files = {name: header.file for name, header in self.tensors.items()}
        return {name: file for name, file in self.index.items() if files.get(name) != file}

    def shaped(self, names: list[str], shape: tuple[int, ...]) -> list[str]:
        """Returns those of the names whose tensors are here, with this shape."""
        return [n for n in names if n in self.tensors and self.tensors[n].shape == shape]

    def are_equal(self, name: str, *others: str) -> bool:
        """Whether those of the others that have this tensor's shape also have its bytes."""
        headers = {self.tensors[n] for n in self.shaped([name, *others], self.tensors[name].shape)}
        readers = [read_values(self.folder / header.file, header) for header in headers]
        return len(headers) == 1 or all(len(set(row)) == 1 for row in zip_longest(*readers))


def read_checkpoint(location: str) -> Checkpoint:
    """Reads a folder, an index or one file. A damaged shard is recorded, and not raised."""
    try:
        return _read(Path(os.path.expanduser(location)))
    except OSError as error:
        cause = f"cannot read {error.filename or location}: {error.strerror or error}"
        remedy = "Give a local folder, index or .safetensors file that you may read"
    except MemoryError:
        cause = f"there is not enough memory for the index and headers of {location}"
        remedy = "Raise the limit, or copy the checkpoint again if they are damaged"
    raise ShmTensorError(cause, remedy)  # Here, no traceback holds on to what was read.


def _read(path: Path) -> Checkpoint:
    path.stat()
    folder = path if path.is_dir() else path.parent
    checkpoint = Checkpoint(
        folder, _read_json(c) if (c := folder / "config.json").is_file() else {}
    )
    entries = _entry_points(folder) if path.is_dir() else [path]
    files = [entry.name for entry in entries]
    if not entries:
        detail = "holds no .safetensors file or index; .bin and .distcp files are not read"
        checkpoint.damage[str(folder)] = ("empty", detail)
    elif entries[0].suffix.lower() == ".json":
        _read_index(entries[0], checkpoint)
        files = sorted(set(checkpoint.index.values()))
    elif path.is_dir() and any(re.search(r"-\d+-of-\d+\.", file) for file in files):
        checkpoint.damage[_INDEX] = ("no-index", "is absent, so loaders cannot find the shards")
    for file in files:
        _read_shard(file, checkpoint)
    return checkpoint


def _entry_points(folder: Path) -> list[Path]:
    """Returns the files to start from, chosen as transformers chooses what to load."""
    visible = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    for name in ("model.safetensors", _INDEX):
        if folder / name in visible:
            return [folder / name]
    indexes = [path for path in visible if path.match("*.safetensors.index*.json")]
    if len(indexes) > 1:
        names = ", ".join(path.name for path in indexes)
        raise ShmTensorError(f"{folder} has several indexes ({names})", "Name the one to check")
    return indexes or [path for path in visible if path.suffix == ".safetensors"]


def _read_json(path: Path) -> dict[str, Any]:
    remedy, size = "Copy or export it again", path.stat().st_size
    if not path.is_file():  # A FIFO or a device may never end.
        raise ShmTensorError(f"{path} is not a regular file", remedy)
    if size > LARGEST_HEADER_BYTES:
        cause = f"{path}, with {size:,} bytes, is over the limit of {LARGEST_HEADER_BYTES:,}"
        raise ShmTensorError(cause, remedy)
    try:
        content = json.loads(path.read_bytes())  # From bytes, it accepts a BOM and UTF-16.
    except (ValueError, RecursionError) as error:
        raise ShmTensorError(f"{path} is not valid JSON ({error})", remedy) from None
    if not isinstance(content, dict):
        raise ShmTensorError(f"{path} does not hold a JSON object", remedy)
    return content


def _read_index(path: Path, checkpoint: Checkpoint) -> None:
    content = _read_json(path)
    entries = content.get("weight_map")
    if not isinstance(entries, dict) or not all(
        isinstance(file, str) and file and file.isprintable() for file in entries.values()
    ):
        cause = f'{path} has no "weight_map" from tensor names to file names'
        raise ShmTensorError(cause, f"Give the checkpoint's folder or its {_INDEX}")
    checkpoint.index = entries
    if not isinstance(content.get("metadata"), dict):
        checkpoint.damage[path.name] = ("bad-index", 'transformers needs "metadata": {} in it')


def _read_shard(file: str, checkpoint: Checkpoint) -> None:
    try:
        tensors, metadata = read_header(checkpoint.folder / file, file)
    except Damaged as damage:
        checkpoint.damage[file] = damage.args
        return
    checkpoint.metadata.update(metadata)
    for name, header in sorted(tensors.items()):
        if name in checkpoint.tensors and not checkpoint.index:
            cause = f"{name} is in both {checkpoint.tensors[name].file} and {file}"
            raise ShmTensorError(f"{cause}, and there is no index", "Name the file to check")
        if name not in checkpoint.tensors or checkpoint.index.get(name) == file:
            checkpoint.tensors[name] = header
