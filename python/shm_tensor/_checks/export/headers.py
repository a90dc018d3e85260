"""Reads what a Hugging Face safetensors checkpoint holds, from its index and headers alone."""

import importlib.util
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...errors import ShmTensorError

_LARGEST_HEADER_BYTES = 100_000_000  # The format's own limit.
_INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Header:
    shape: tuple[int, ...]
    dtype: str
    file: str


@dataclass
class Checkpoint:
    config: dict[str, Any] | None
    index: dict[str, str] = field(default_factory=dict)
    tensors: dict[str, Header] = field(default_factory=dict)
    # safetensors.torch.save_model maps here each tied name that it drops to the one it keeps.
    metadata: dict[str, str] = field(default_factory=dict)
    # File name -> kind of damage, and its description.
    damage: dict[str, tuple[str, str]] = field(default_factory=dict)

    def dangling(self) -> dict[str, str]:
        """The index entries with no tensor behind them."""
        return {
            name: file
            for name, file in self.index.items()
            if name not in self.tensors or self.tensors[name].file != file
        }


def read_checkpoint(location: str) -> Checkpoint:
    if importlib.util.find_spec("safetensors") is None:
        raise ShmTensorError(
            'check-export needs the safetensors library. Run pip install ".[export]" in the '
            "shm-tensor checkout, or pip install safetensors"
        )
    try:
        return _read(Path(os.path.expanduser(location)))
    except OSError as error:
        raise ShmTensorError(
            f"cannot read {error.filename or location}: {error.strerror or error}. Give a local "
            "folder, index or .safetensors file that you may read"
        ) from None


def _read(path: Path) -> Checkpoint:
    path.stat()
    folder = path if path.is_dir() else path.parent
    checkpoint = Checkpoint(_read_json(c) if (c := folder / "config.json").is_file() else None)
    entries = _entry_points(folder) if path.is_dir() else [path]
    files = [entry.name for entry in entries]
    if not entries:
        detail = "holds no .safetensors file or index; .bin and .distcp files are not read"
        checkpoint.damage[str(folder)] = ("empty", detail)
    elif entries[0].suffix.lower() == ".json":
        checkpoint.index = _read_index(entries[0])
        files = sorted(set(checkpoint.index.values()))
    elif path.is_dir() and any(re.search(r"-\d+-of-\d+\.", file) for file in files):
        checkpoint.damage[_INDEX] = ("no-index", "is absent, so loaders cannot find the shards")
    for file in files:
        _read_shard(folder, file, checkpoint)
    return checkpoint


def _entry_points(folder: Path) -> list[Path]:
    """In the order in which transformers looks, so that what is checked is what would load."""
    visible = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    for name in ("model.safetensors", _INDEX):
        if folder / name in visible:
            return [folder / name]
    indexes = [path for path in visible if path.match("*.safetensors.index*.json")]
    if len(indexes) > 1:
        names = ", ".join(path.name for path in indexes)
        raise ShmTensorError(f"{folder} has several indexes ({names}). Name the one to check")
    return indexes or [path for path in visible if path.suffix == ".safetensors"]


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # From bytes, it accepts a BOM and UTF-16.
    except (ValueError, RecursionError) as error:
        raise ShmTensorError(
            f"{path} is not valid JSON ({error}). Copy or export it again"
        ) from None
    if not isinstance(content, dict):
        raise ShmTensorError(f"{path} does not hold a JSON object. Copy or export it again")
    return content


def _read_index(path: Path) -> dict[str, str]:
    entries = _read_json(path).get("weight_map")
    if not isinstance(entries, dict) or not all(
        isinstance(file, str) and file and file.isprintable() for file in entries.values()
    ):
        raise ShmTensorError(
            f'{path} has no "weight_map" from tensor names to file names. Give the checkpoint\'s '
            f"folder or its {_INDEX}"
        )
    return entries


def _read_shard(folder: Path, file: str, checkpoint: Checkpoint) -> None:
    from safetensors import SafetensorError, safe_open

    path = folder / file
    if not path.is_file():
        checkpoint.damage[file] = ("absent", "there is no such file")
        return
    path.open("rb").close()  # The library reports a lack of permission as a missing file.
    # No tensor is made, but the library imports its framework, and numpy is much the quicker.
    framework = "numpy" if importlib.util.find_spec("numpy") else "pt"
    try:
        with safe_open(path, framework) as shard:
            checkpoint.metadata.update(shard.metadata() or {})
            for name in shard.keys():  # noqa: SIM118 (it is no mapping)
                if name in checkpoint.tensors and not checkpoint.index:
                    raise ShmTensorError(
                        f"{name} is in both {checkpoint.tensors[name].file} and {file}, and "
                        f"{folder} has no index. Name the file to check"
                    )
                if name not in checkpoint.tensors or checkpoint.index.get(name) == file:
                    view = shard.get_slice(name)
                    checkpoint.tensors[name] = Header(
                        tuple(view.get_shape()), view.get_dtype(), file
                    )
    except (SafetensorError, OSError) as error:
        checkpoint.damage[file] = _diagnose(path) or ("unreadable", f"is not safetensors ({error})")


def _diagnose(path: Path) -> tuple[str, str] | None:
    """The library refuses a short file without saying that it is short, or by how much."""
    size = path.stat().st_size
    with path.open("rb") as stream:
        start = stream.read(8)
        if start == b"version ":
            return "unreadable", "is a Git LFS pointer; run git lfs pull"
        length = int.from_bytes(start, "little")
        if size < 8 or (size < 8 + length and length <= _LARGEST_HEADER_BYTES):
            return "truncated", f"ends inside its header, after {size:,} bytes"
        if length > _LARGEST_HEADER_BYTES:
            return None
        try:
            entries = json.loads(stream.read(length))
            entries.pop("__metadata__", None)
            whole = 8 + length + max(entry["data_offsets"][1] for entry in entries.values())
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            return None
    return ("truncated", f"has {size:,} of {whole:,} bytes") if size < whole else None
