"""Writing media shards so that a killed process loses nothing that it had finished.

A safetensors file starts with a header that lists its tensors, so the library needs them all in memory. Here a
shard leaves room for its header, takes tensors one at a time, and notes each in a journal. Sealing needs only those
two files, so any later process can finish a shard whose writer died.
"""

import fcntl
import os
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np
import pyarrow as pa
from msgspec import Struct

from mmprep.common.arrays import table_of
from mmprep.common.hashing import file_checksum
from mmprep.dataset.folder import Folder
from mmprep.dataset.index import MEDIA, TENSOR, FileInfo, write_table
from mmprep.dataset.shards import DTYPE_NAMES, TensorInfo, header_room, media_header, tensor_name, usable_files
from mmprep.pipeline.work.cache import CachedResults, Namespace, WorkCache

SHARD_BYTES = 512 << 20
_MAX_TENSORS = 16_384
_SYNC_SECONDS = 30

# One result for each stored item, or for each that cannot be decoded.
MEDIA_RESULTS = pa.schema(
    [
        *(MEDIA.field(name) for name in ("key", "backend", "method")),
        *TENSOR,
        *pa.schema({"shard_bytes": pa.int64(), "shard_checksum": pa.string()}),
        *pa.schema({"reason": pa.string(), "message": pa.string()}),
    ]
)


class Note(Struct, array_like=True):
    """One line of a journal."""

    result: dict[str, Any]  # the columns of `MEDIA_RESULTS` that the caller gave
    key: bytes
    tensor: str
    stored: TensorInfo

    def as_result(self) -> dict[str, Any]:
        place = {"tensor": self.tensor, "offset": self.stored.offset, "nbytes": self.stored.nbytes}
        return self.result | place | {"key": self.key}


def tensors_per_shard(sizes: np.ndarray) -> int:
    """Return how many tensors a shard should have room for, given the expected size of each that is to be stored."""
    return min(len(sizes), 16 + int(4 * SHARD_BYTES / max(sizes.mean(), 1)))


class MediaWriter:
    """`tensors` is how many a shard should have room for. A shard is sealed when it is full."""

    def __init__(self, folder: Folder, *, tensors: int) -> None:
        self._folder, self._max_seconds = folder, folder.open_shard_seconds
        self._capacity = min(max(tensors, 1), _MAX_TENSORS)
        self._files: tuple[IO[bytes], IO[bytes]] | None = None
        self._offsets: dict[str, int] = {}
        self._opened = self._synced = 0.0

    def add(self, key: bytes, tensor: np.ndarray, **result: Any) -> None:
        """Store a tensor. The keywords are the other columns of its result, such as its `name` and its `encoding`."""
        data, journal = self._files or self._open()
        dtype = DTYPE_NAMES[tensor.dtype]
        name = tensor_name(dtype, tensor.shape, tensor.data)
        if name not in self._offsets:
            self._offsets[name] = data.tell()
            data.write(tensor.data)
            data.flush()
        note = Note(result, key, name, TensorInfo(dtype, tensor.shape, self._offsets[name], tensor.nbytes))
        journal.write(msgspec.json.encode(note) + b"\n")
        journal.flush()
        now = time.monotonic()
        too_old = self._max_seconds is not None and now - self._opened > self._max_seconds
        if data.tell() >= SHARD_BYTES or len(self._offsets) >= self._capacity or too_old:
            self.seal()
        elif now - self._synced > _SYNC_SECONDS:  # against a loss of power
            os.fsync(data.fileno())
            os.fsync(journal.fileno())
            self._synced = now

    def _open(self) -> tuple[IO[bytes], IO[bytes]]:
        path = self._folder.scratch / f"{uuid.uuid4().hex}.open"
        self._files = open(path, "w+b"), open(path.with_suffix(".journal"), "wb")  # noqa: SIM115
        fcntl.flock(self._files[0], fcntl.LOCK_EX)  # tells `recover_open_shards` that its writer lives
        self._files[0].seek(header_room(self._capacity))
        self._offsets, self._opened, self._synced = {}, time.monotonic(), time.monotonic()
        return self._files

    def seal(self) -> None:
        if self._files is not None:
            files, self._files = self._files, None
            with files[0], files[1]:
                is_full = files[0].tell() >= SHARD_BYTES
                _seal(self._folder, files[0], check=False)
                if is_full and hasattr(os, "posix_fadvise"):  # A large build need not crowd all else out of memory.
                    os.posix_fadvise(files[0].fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def recover_open_shards(folder: Folder) -> None:
    """Seal what writers that are no longer running left open."""
    for path in sorted(folder.scratch.glob("*.open")):
        with suppress(FileNotFoundError, BlockingIOError), open(path, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _seal(folder, file, check=True)


def _read_journal(path: Path, data: IO[bytes] | None) -> list[Note]:
    """Return the notes, up to the first that is torn or whose tensor did not reach `data`."""
    notes = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        try:
            note = msgspec.json.decode(line, type=Note)
        except (msgspec.DecodeError, UnicodeError):
            break
        if data is not None:
            dtype, shape, offset, nbytes = note.stored
            data.seek(offset)
            if tensor_name(dtype, shape, data.read(nbytes)) != note.tensor:
                break
        notes.append(note)
    return notes


def _seal(folder: Folder, data: IO[bytes], *, check: bool) -> None:
    """`data` is the open shard, and holds its lock. SMB refuses a write through any other descriptor."""
    path = Path(data.name)
    journal = path.with_suffix(".journal")
    if notes := _read_journal(journal, data if check else None):
        tensors = {note.tensor: note.stored for note in notes}
        shard, header = media_header(tensors, start=notes[0].stored.offset)
        data.truncate(size := max(each.offset + each.nbytes for each in tensors.values()))
        data.seek(0)
        data.write(header)
        data.seek(0)
        about = {"shard": shard, "shard_bytes": size, "shard_checksum": file_checksum(data)}
        results = [note.as_result() | about for note in notes]
        # Records first: those of a shard that is not in place are ignored, and sealing again gives the same files.
        write_table(folder, Namespace.MEDIA.prefix(), table_of(results, MEDIA_RESULTS))
        fcntl.flock(data, fcntl.LOCK_UN)  # An upload reads through a descriptor of its own.
        folder.adopt(path, shard)
    path.unlink(missing_ok=True)
    journal.unlink(missing_ok=True)


def shards_of(results: pa.Table) -> dict[str, FileInfo]:
    """Return the shards that `results` point to."""
    columns = results.select(["shard", "shard_bytes", "shard_checksum"])
    numbers = columns["shard"].combine_chunks().dictionary_encode().indices.fill_null(-1)
    firsts = np.unique(numbers, return_index=True)[1]
    rows = columns.take(firsts).to_pylist() if len(firsts) else []
    return {row["shard"]: FileInfo(row["shard_bytes"], row["shard_checksum"]) for row in rows if row["shard"]}


def open_media_cache(work: WorkCache) -> CachedResults:
    """Return the results of the permanent failures, and of the items whose shards are intact."""
    cache = CachedResults(work, Namespace.MEDIA, MEDIA_RESULTS)
    by_fragment = [shards_of(table) for table in cache.table]  # Each file holds one shard's results, or failures.
    usable = usable_files(work.folder, {name: info for shards in by_fragment for name, info in shards.items()})
    cache.keep_only(
        np.repeat([shards.keys() <= usable for shards in by_fragment], np.diff(cache.table.offsets)).astype(bool)
    )
    return cache
