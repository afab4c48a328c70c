"""The index is made of Arrow tables, and this is what they hold. Each file's name ends in its checksum."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from msgspec import Struct

from mmprep.common.arrays import KEY, one_array
from mmprep.common.hashing import checksum
from mmprep.dataset.folder import Folder

SPLITS = ("train", "validation")
TEXT = pa.large_string()
WARNINGS = pa.list_(pa.string())
MEDIA_TOKEN_COUNTS = ("image_tokens", "video_tokens", "audio_tokens")

# A part has the next three tables. Their numbers count within the part.
SAMPLES = pa.schema(
    {
        "id": TEXT,
        "source": TEXT,
        "line": pa.int64(),
        "part": pa.int32(),
        "length": pa.int32(),
        "group": TEXT,
        "warnings": WARNINGS,
        "trained_tokens": pa.int32(),
        **dict.fromkeys(MEDIA_TOKEN_COUNTS, pa.int32()),
        "pack": pa.int64(),
        "token_start": pa.int64(),
        "media": pa.large_list(pa.int64()),
        "extras": TEXT,
        "details": TEXT,
        "row_hash": pa.uint64(),
        "source_name": TEXT,
        "output": pa.int32(),
    }
)
PACKS = pa.schema({"samples": pa.large_list(pa.int64()), "shard": TEXT, "tokens": pa.int64(), "checksum": pa.string()})
TENSOR = pa.schema(
    {
        "name": pa.string(),
        "dtype": pa.string(),
        "shape": pa.list_(pa.int64()),
        "encoding": pa.string(),
        "frame_ends": pa.large_list(pa.int64()),
        "shard": pa.string(),
        "tensor": pa.string(),
        "offset": pa.int64(),
        "nbytes": pa.int64(),
    }
)
MEDIA = pa.schema(
    {
        "key": KEY,
        "kind": pa.string(),
        "path": TEXT,
        "contents": pa.list_(KEY),
        "plan": TEXT,
        "backend": pa.string(),
        "method": pa.string(),
        "tensors": pa.list_(pa.struct(TENSOR)),
    }
)

REJECTS = pa.schema(
    {
        "id": TEXT,
        "source": TEXT,
        "line": pa.int64(),
        "part": pa.int32(),
        "reason": pa.string(),
        "message": TEXT,
        "row": TEXT,
        "row_hash": pa.uint64(),
    }
)

# A version has these lists, which tie its parts together.
FILE_LIST = pa.schema({"name": pa.string(), "bytes": pa.int64(), "checksum": pa.string()})
PART_LIST = pa.schema(
    {
        **dict.fromkeys(("split", "samples", "packs", "media"), pa.string()),
        **dict.fromkeys(("sample_count", "pack_count", "media_count"), pa.int64()),
        "digest": pa.string(),
    }
)
REJECT_LIST = pa.schema({"rejects": pa.string(), "digest": pa.string()})
PACK_LIST = pa.schema(
    {
        "part": pa.int32(),
        "row": pa.int32(),
        "group": pa.string(),
        "bucket": pa.int32(),
        **dict.fromkeys(MEDIA_TOKEN_COUNTS, pa.int32()),
    }
)
SAMPLE_ORDER = pa.schema({"part": pa.int32(), "count": pa.int32()})


class FileInfo(Struct, frozen=True):
    bytes: int
    checksum: str


class Tensor(NamedTuple):
    """One of an item's tensors, as the media table describes it."""

    name: str  # such as "pixels" or "waveform"
    dtype: str  # as safetensors names it. Like the shape, it is that of the decoded tensor.
    shape: Sequence[int]
    encoding: str
    frame_ends: list[int]
    shard: str
    tensor: str  # its name in the shard, which is a hash of what is stored
    offset: int
    nbytes: int


def tensors_in(media: pa.Table) -> pa.Table:
    """Return the tensors of some items as a table, one item after another."""
    return pa.Table.from_struct_array(one_array(media["tensors"]).flatten())


def with_column(table: pa.Table, name: str, values: object) -> pa.Table:
    """Return the table with other values in a column, which keeps its place and its type."""
    place = table.schema.get_field_index(name)
    field = table.schema.field(place)
    column = values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values, field.type)
    return table.set_column(place, field, column.cast(field.type))


def write_bytes(folder: Folder, prefix: str, data: bytes | bytearray | pa.Buffer, suffix: str) -> str:
    name = f"{prefix}{checksum(data)}{suffix}"
    folder.write(name, data)
    return name


def serialized(table: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table.combine_chunks())
    return sink.getvalue()


def write_table(folder: Folder, prefix: str, table: pa.Table) -> str:
    return write_bytes(folder, prefix, serialized(table), ".arrow")


def write_index(folder: Folder, title: str, table: pa.Table, files: dict[str, FileInfo]) -> str:
    """Write a table of the index, unless an earlier version has the same. Add it to `files`, and return its name."""
    data = serialized(table)
    info = FileInfo(len(data), checksum(data))
    name = f"index/{title}-{info.checksum}.arrow"
    if not folder.is_intact(name):
        folder.write(name, data)
    files[name] = info
    return name


def read_table(folder: Folder, name: str) -> pa.Table:
    return pa.ipc.open_file(folder.map(name)).read_all()


Derived = Mapping[str, Callable[[pa.Table], pa.Array | pa.ChunkedArray]]


class IndexTable:
    """One memory-mapped file of the index. Opening it reads only its footer.

    `derived` makes the columns that the file lacks from some of its rows.
    """

    def __init__(self, data: pa.Buffer, derived: Derived = MappingProxyType({})) -> None:
        self._file = pa.ipc.open_file(data)
        self._batch = lru_cache(4096)(self._file.get_batch)
        stored = self._file.schema.names
        self._derived = {name: derive for name, derive in derived.items() if name not in stored}
        count = self._file.num_record_batches
        self._batch_rows = len(self._batch(0)) if count else 0  # Only the last batch may have fewer.
        self.rows = count and (count - 1) * self._batch_rows + len(self._batch(count - 1))

    def select(self, columns: Sequence[str]) -> pa.Table:
        return self._completed(self._stored(self._file.read_all(), columns), columns)

    def take(self, rows: Sequence[int] | np.ndarray, columns: Sequence[str]) -> pa.Table:
        """Return some rows, in the order given. There must be at least one."""
        batches, places = np.divmod(rows, self._batch_rows)
        wanted = np.unique(batches).tolist()
        pieces = [self._stored(self._batch(number), columns).take(places[batches == number]) for number in wanted]
        table = pa.Table.from_batches(pieces)
        if len(wanted) > 1:
            table = table.take(np.argsort(np.argsort(batches, kind="stable")))
        return self._completed(table, columns)

    def row(self, number: int, columns: Sequence[str]) -> pa.Table:
        """Return a table of one row."""
        batch = self._stored(self._batch(number // self._batch_rows), columns)
        return self._completed(pa.Table.from_batches([batch.slice(number % self._batch_rows, 1)]), columns)

    def _stored(self, rows: pa.Table | pa.RecordBatch, columns: Sequence[str]) -> pa.Table | pa.RecordBatch:
        return rows if self._derived.keys() & columns else rows.select(columns)

    def _completed(self, table: pa.Table, columns: Sequence[str]) -> pa.Table:
        if not self._derived.keys() & columns:
            return table
        return pa.table(
            {name: self._derived[name](table) if name in self._derived else table[name] for name in columns}
        )
