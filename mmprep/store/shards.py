"""What media shards and pack shards share: a name that is also in their header, and how they are checked."""

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from mmprep.store.folder import Folder
from mmprep.store.tables import FileInfo, one_array, to_numpy

HEAD_BYTES = 96
_DAMAGED = "work/damaged.json"


def shard_id(name: str) -> str:
    return name.rpartition("/")[2].removesuffix(".safetensors")


def read_header(folder: Folder, name: str) -> tuple[dict[str, Any], int]:
    """Return a shard's header, and where its tensors start."""
    with folder.open(name) as file:
        size = int.from_bytes(file.read(8), "little")
        return msgspec.json.decode(file.read(size)), 8 + size


def rows_by_shard(table: pa.Table) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each shard that the table names, with the rows that name it."""
    coded = one_array(table["shard"]).dictionary_encode()
    numbers = to_numpy(coded.indices)
    rows = np.split(np.argsort(numbers, kind="stable"), np.cumsum(np.bincount(numbers)))[:-1]
    return zip(coded.dictionary.to_pylist(), rows, strict=True)


def shard_fault(name: str, *, size: int, head: bytes, expected: FileInfo) -> str | None:
    """Say what is wrong with a file of this size and these first bytes. Only a checksum finds a flipped bit."""
    if size != expected.bytes:
        return f"has {size:,} bytes where {expected.bytes:,} belong: it is truncated, or from another run"
    if name.endswith(".safetensors") and shard_id(name).encode() not in head:
        return "is from another run: its header names another shard"
    return None


def usable_files(folder: Folder, files: dict[str, FileInfo]) -> set[str]:
    """Return those of `files` that pass the quick checks, and that `verify` has not found damaged."""
    subfolders = {name.partition("/")[0] for name in files}
    entries = {name: entry for subfolder in subfolders for name, entry in folder.entries(subfolder).items()}
    damaged = _noted_damage(folder)
    return {
        name
        for name, info in files.items()
        if name in entries
        and damaged.get(name) != entries[name].modified
        and not shard_fault(name, size=entries[name].size, head=folder.read(name, HEAD_BYTES), expected=info)
    }


def note_damage(folder: Folder, names: list[str]) -> None:
    """Record which shards a build must not trust. A shard that is written anew has another time, and is trusted."""
    shards = {name: entry for subfolder in ("media", "packs") for name, entry in folder.entries(subfolder).items()}
    noted = {name: shards[name].modified for name in names if name in shards}
    if noted != _noted_damage(folder):
        folder.write(_DAMAGED, msgspec.json.encode(noted))


def _noted_damage(folder: Folder) -> dict[str, float]:
    try:
        return msgspec.json.decode(folder.read(_DAMAGED), type=dict[str, float])
    except (FileNotFoundError, msgspec.DecodeError):
        return {}
