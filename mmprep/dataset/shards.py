"""A shard is a safetensors file of media or of tokens, whose name is also in its header. It is checked by that name and
its size.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
from safetensors.numpy import save

from mmprep.common.arrays import one_array, to_numpy
from mmprep.common.hashing import checksum, key_of
from mmprep.dataset.folder import Folder
from mmprep.dataset.index import FileInfo

HEAD_BYTES = 96
DTYPES = {"U8": np.uint8, "I16": np.int16, "U16": np.uint16, "I32": np.int32, "I64": np.int64}
_MAX_HEADER_BYTES = 100_000_000  # the limit of the safetensors format
_DAMAGED = "work/damaged.json"


def shard_id(name: str) -> str:
    return name.rpartition("/")[2].removesuffix(".safetensors")


class TensorInfo(NamedTuple):
    """One tensor of a safetensors file lies at `offset`, counted from the start of the file."""

    dtype: str  # as safetensors names it, such as "U8"
    shape: tuple[int, ...]
    offset: int
    nbytes: int

    @property
    def numpy_dtype(self) -> np.dtype:
        return np.dtype(DTYPES[self.dtype])


def parse_header(read_range: Callable[[int, int], Any]) -> dict[str, TensorInfo]:
    """Return a shard's tensors by name, given a function from an offset and a size to its bytes.

    The safetensors library does not tell offsets, which reading by range needs. Raises `ValueError` on damage.
    """
    size = int.from_bytes(bytes(read_range(0, 8)), "little")
    try:
        header = msgspec.json.decode(bytes(read_range(8, min(size, _MAX_HEADER_BYTES))))
        header.pop("__metadata__", None)
        tensors = {}
        for name, about in header.items():
            start, end = about["data_offsets"]
            if about["dtype"] not in DTYPES:
                raise ValueError(f"{name} has an unknown type")
            tensors[name] = TensorInfo(about["dtype"], tuple(about["shape"]), 8 + size + start, end - start)
    except (msgspec.DecodeError, KeyError, TypeError, AttributeError) as error:
        raise ValueError("the header is damaged") from error
    return tensors


def read_header(folder: Folder, name: str) -> dict[str, TensorInfo]:
    """Return the tensors of a shard in `folder`, by name."""
    return parse_header(partial(folder.read_range, name))


def rows_by_shard(table: pa.Table) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each shard that the table names, with the rows that name it."""
    coded = one_array(table["shard"]).dictionary_encode()
    numbers = to_numpy(coded.indices)
    rows = np.split(np.argsort(numbers, kind="stable"), np.cumsum(np.bincount(numbers)))[:-1]
    return zip(coded.dictionary.to_pylist(), rows, strict=True)


def size_fault(size: int | None, expected: FileInfo) -> str | None:
    """Say what is wrong with a file of this size. None is the size of one that is missing."""
    if size is None:
        return "is missing"
    if size != expected.bytes:
        return f"has {size:,} bytes where {expected.bytes:,} belong: it is truncated, or from another run"
    return None


def shard_fault(name: str, *, size: int, head: bytes, expected: FileInfo) -> str | None:
    """Say what is wrong with a file of this size and these first bytes. Only a checksum finds a flipped bit."""
    if fault := size_fault(size, expected):
        return fault
    if name.endswith(".safetensors") and shard_id(name).encode() not in head:
        return "is from another run: its header names another shard"
    return None


def usable_files(folder: Folder, files: dict[str, FileInfo]) -> set[str]:
    """Return those of `files` that pass the quick checks, and that `verify` has not found damaged."""
    subfolders = {name.partition("/")[0] for name in files}
    found = {name: about for subfolder in subfolders for name, about in folder.files_in(subfolder).items()}
    damaged = _noted_damage(folder)
    return {
        name
        for name, info in files.items()
        if name in found
        and damaged.get(name) != found[name].modified
        and not shard_fault(name, size=found[name].size, head=folder.read(name, HEAD_BYTES), expected=info)
    }


def note_damage(folder: Folder, names: list[str]) -> None:
    """Record which shards a build must not trust. A shard that is written anew has another time, and is trusted."""
    shards = {name: about for subfolder in ("media", "packs") for name, about in folder.files_in(subfolder).items()}
    noted = {name: shards[name].modified for name in names if name in shards}
    if noted != _noted_damage(folder):
        folder.write(_DAMAGED, msgspec.json.encode(noted))


def _noted_damage(folder: Folder) -> dict[str, float]:
    try:
        return msgspec.json.decode(folder.read(_DAMAGED), type=dict[str, float])
    except (FileNotFoundError, msgspec.DecodeError):
        return {}


SHARD_TOKENS = 1 << 24


def narrowed(values: np.ndarray) -> np.ndarray:
    return values.astype(np.uint16) if values.size and values.min() >= 0 and values.max() < 1 << 16 else values


def write_pack_shard(folder: Folder, tensors: dict[str, np.ndarray]) -> tuple[str, FileInfo]:
    shard = key_of([(name, str(data.dtype), data.shape, checksum(data.data)) for name, data in tensors.items()]).hex()
    data = save(tensors, metadata={"shard": shard})
    folder.write(name := f"packs/{shard}.safetensors", data)
    return name, FileInfo(len(data), checksum(data))
