"""A shard is a safetensors file of media or of tokens, whose name is also in its header. It is checked by that name and
its size.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import msgspec
import numpy as np
from safetensors.numpy import save

from mmprep.common.hashing import checksum, checksum_of_pieces, key_of
from mmprep.dataset.folder import FileStat, Folder
from mmprep.dataset.index import FileInfo
from mmprep.media.types import Plan

HEAD_BYTES = 96
# NumPy has no bfloat16, so it is held as its bits.
DTYPES = {
    **{"BOOL": np.bool_, "U8": np.uint8, "I8": np.int8, "I16": np.int16, "I32": np.int32, "I64": np.int64},
    **{"BF16": np.uint16, "U16": np.uint16, "F16": np.float16, "F32": np.float32, "F64": np.float64},
}
DTYPE_NAMES = {np.dtype(dtype): name for name, dtype in DTYPES.items()}
_HEADS_AT_ONCE = 16
_MAX_HEADER_BYTES = 100_000_000  # the limit of the safetensors format
DAMAGE_FILE = "work/damaged.json"


def shard_id(name: str) -> str:
    return name.rpartition("/")[2].removesuffix(".safetensors")


def type_text(dtype: str, shape: Sequence[int]) -> bytes:
    """Return a text such as U8[2,28,28,3]."""
    return f"{dtype}{list(shape)}".replace(" ", "").encode()


def tensor_name(dtype: str, shape: Sequence[int], data: Any) -> str:
    """Return the name of a media shard's tensor, which is also its checksum."""
    return checksum_of_pieces([type_text(dtype, shape), data])


def type_of_item(plan: Plan, nbytes: int) -> tuple[str, str, tuple[int, ...]]:
    """Return the name, the type and the shape of the tensor that decoding makes. `nbytes` is its stored size."""
    if plan.processed is not None:
        return "processed", "U8", (nbytes,)
    return ("waveform", "I16", plan.shape) if plan.kind == "audio" else ("pixels", "U8", plan.shape)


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


def media_header(tensors: Mapping[str, TensorInfo], start: int) -> tuple[str, bytes]:
    """Return a media shard's name and its first `start` bytes, for tensors that lie end to end from there on."""
    shard = key_of(start, list(tensors)).hex()
    header: dict[str, Any] = {"__metadata__": {"shard": shard}}
    for name, tensor in tensors.items():
        span = [tensor.offset - start, tensor.offset - start + tensor.nbytes]
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": span}
    text = msgspec.json.encode(header)
    assert len(text) <= start - 8
    return f"media/{shard}.safetensors", (start - 8).to_bytes(8, "little") + text.ljust(start - 8)


def header_room(tensors: int) -> int:
    """Return a size that the header of so many tensors stays within."""
    return 128 + 136 * tensors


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
    whole = [
        name
        for name, info in files.items()
        if name in found and found[name].size == info.bytes and damaged.get(name) != found[name].modified
    ]

    def is_named_right(name: str) -> bool:
        return not name.endswith(".safetensors") or _names_itself(folder, name, found[name])

    with ThreadPoolExecutor(_HEADS_AT_ONCE) as threads:
        each = map if folder.has_cheap_sizes else threads.map
        return set(compress(whole, each(is_named_right, whole)))


def _names_itself(folder: Folder, name: str, state: FileStat) -> bool:
    """A build asks several times, so the folder remembers each answer while the file stays as it is."""
    if (name, state) not in folder.checked_heads:
        folder.checked_heads[name, state] = shard_id(name).encode() in folder.read(name, HEAD_BYTES)
    return folder.checked_heads[name, state]


def note_damage(folder: Folder, names: list[str]) -> None:
    """Record which shards a build must not trust. A shard that is written anew has another time, and is trusted."""
    shards = {name: about for subfolder in ("media", "packs") for name, about in folder.files_in(subfolder).items()}
    noted = {name: shards[name].modified for name in names if name in shards}
    if noted != _noted_damage(folder):
        folder.write(DAMAGE_FILE, msgspec.json.encode(noted))


def _noted_damage(folder: Folder) -> dict[str, float]:
    try:
        return msgspec.json.decode(folder.read(DAMAGE_FILE), type=dict[str, float])
    except (FileNotFoundError, msgspec.DecodeError):
        return {}


SHARD_TOKENS = 1 << 24


def narrowed(values: np.ndarray) -> np.ndarray:
    return values.astype(np.uint16) if values.size and values.min() >= 0 and values.max() < 1 << 16 else values


def pack_checksums(tensors: dict[str, np.ndarray], bounds: Iterable[tuple[int, int]]) -> list[str]:
    """Return the checksum of each pack of a token shard, given its first token and its end."""
    by_token = [tensors[name] for name in sorted(tensors) if name != "sample_offsets"]
    return [checksum_of_pieces(values[start:stop].data for values in by_token) for start, stop in bounds]


def write_pack_shard(folder: Folder, tensors: dict[str, np.ndarray]) -> tuple[str, FileInfo, bool]:
    """Return a token shard's name and its description, and whether the folder had it already."""
    shard = key_of(
        [(name, str(data.dtype), data.shape, checksum(data.data)) for name, data in sorted(tensors.items())]
    ).hex()
    name, data = f"packs/{shard}.safetensors", save(tensors, metadata={"shard": shard})
    was_there = folder.size(name) == len(data) and folder.read(name) == data
    if was_there:
        folder.touch(name)  # `verify` may have noted damage that was mended since.
    else:
        folder.write(name, data)
    return name, FileInfo(len(data), checksum(data)), was_there
