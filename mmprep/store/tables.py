"""Arrow files: writing them under their checksum, and reading many as one table without holding them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec import Struct

from mmprep.hashing import checksum, file_checksum
from mmprep.store.folder import Folder, stated_checksum

KEY = pa.binary(16)
KEY_DTYPE = np.dtype("S16")
BATCH_ROWS = 8192


class FileInfo(Struct, frozen=True):
    bytes: int
    checksum: str


def is_intact(folder: Folder, name: str) -> bool:
    try:
        with folder.open(name) as file:
            return file_checksum(file) == stated_checksum(name)
    except FileNotFoundError:
        return False


def intact_files(folder: Folder, subfolder: str, *, tidy: bool = True) -> list[str]:
    """Return the work files in `subfolder`, oldest first. A damaged one is deleted, and so gets made again."""
    names = []
    for name in folder.entries(subfolder):
        if stated_checksum(name) and is_intact(folder, name):
            names.append(name)
        elif stated_checksum(name) and tidy:
            folder.delete(name)
    return names


def write_bytes(folder: Folder, prefix: str, data: bytes | bytearray | pa.Buffer, suffix: str) -> str:
    name = f"{prefix}{checksum(data)}{suffix}"
    folder.write(name, data)
    return name


def write_table(folder: Folder, prefix: str, table: pa.Table) -> str:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table.combine_chunks())
    return write_bytes(folder, prefix, sink.getvalue(), ".arrow")


def write_index(folder: Folder, prefix: str, schema: pa.Schema, pieces: Iterable[pa.Table]) -> tuple[str, FileInfo]:
    """Write a table of any size in record batches of `BATCH_ROWS`, so that row n is in batch n // `BATCH_ROWS`."""
    with folder.temporary() as path:
        with open(path, "wb") as file, pa.ipc.new_file(file, schema) as writer:
            waiting = schema.empty_table()
            for piece in pieces:
                waiting = pa.concat_tables([waiting, piece.select(schema.names).cast(schema)])
                while len(waiting) >= BATCH_ROWS:
                    writer.write_batch(_compact(waiting.slice(0, BATCH_ROWS)))
                    waiting = waiting.slice(BATCH_ROWS)
            if len(waiting):
                writer.write_batch(_compact(waiting))
        with open(path, "rb") as written:
            info = FileInfo(path.stat().st_size, file_checksum(written))
        folder.adopt(path, name := f"{prefix}{info.checksum}.arrow")
    return name, info


def _compact(table: pa.Table) -> pa.RecordBatch:
    return table.combine_chunks().to_batches()[0]


def read_table(folder: Folder, name: str) -> pa.Table:
    return pa.ipc.open_file(folder.map(name)).read_all()


def table_of(rows: Sequence[dict[str, Any]], schema: pa.Schema) -> pa.Table:
    """Return `rows` as a table; a key that a row lacks is null."""
    return pa.Table.from_batches([pa.RecordBatch.from_struct_array(pa.array(rows, pa.struct(schema)))], schema)


def one_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if isinstance(column, pa.ChunkedArray):
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return column


def to_numpy(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Return a copy. Keys become "S16", null numbers 0, and text whether it is there."""
    array = one_array(column)
    if array.type == KEY:
        data = array.buffers()[1] or b""
        return np.frombuffer(data, KEY_DTYPE, len(array), array.offset * 16).copy()
    if pa.types.is_string(array.type) or pa.types.is_large_string(array.type):
        array = array.is_valid()
    return (array.fill_null(0) if array.null_count else array).to_numpy(zero_copy_only=False, writable=True)


def list_offsets(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    offsets = one_array(column).offsets.to_numpy().astype(np.int64)
    return offsets - offsets[0] if len(offsets) else np.zeros(1, np.int64)


def offsets_of(counts: np.ndarray | Sequence[int]) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the ranges [start, start + count) one after another."""
    offsets = offsets_of(counts)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], counts)


def distinct(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Number the distinct keys in order of appearance. Return where each first stands, and every key's number."""
    _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
    order = np.argsort(firsts)
    return firsts[order], np.argsort(order)[inverse]


class Parts:
    """Several files of one schema, addressed as one table. With `inner`, the table is that list column's elements.

    A file is mapped only while it is read, so that resident memory does not grow with the data.
    """

    def __init__(self, folder: Folder, names: Sequence[str], schema: pa.Schema, *, inner: str | None = None) -> None:
        self.folder, self.names, self._inner = folder, list(names), inner
        self.schema = schema if inner is None else pa.schema(schema.field(inner).type.value_type)
        self.offsets = offsets_of([len(table) for table in self])

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def __iter__(self) -> Iterator[pa.Table]:
        return map(self.part, range(len(self.names)))

    def part(self, number: int) -> pa.Table:
        table = read_table(self.folder, self.names[number])
        return table if self._inner is None else pa.Table.from_struct_array(one_array(table[self._inner]).flatten())

    def span(self, number: int) -> slice:
        return slice(int(self.offsets[number]), int(self.offsets[number + 1]))

    def column(self, name: str) -> np.ndarray:
        """Return a column of small values, whole; see `to_numpy`."""
        return np.concatenate([to_numpy(table[name]) for table in self] or [to_numpy(self.schema.empty_table()[name])])

    def take(self, rows: np.ndarray, columns: Sequence[str] | None = None) -> pa.Table:
        columns = list(columns or self.schema.names)
        if not len(rows):
            return self.schema.empty_table().select(columns)
        order = np.argsort(rows, kind="stable")
        bounds = np.searchsorted(rows[order], self.offsets)
        pieces = [
            self.part(number).select(columns).take(rows[order[bounds[number] : bounds[number + 1]]] - start)
            for number in np.flatnonzero(np.diff(bounds)).tolist()
            for start in [self.offsets[number]]
        ]
        joined = pa.concat_tables(pieces)
        return joined.combine_chunks() if (np.diff(order) > 0).all() else joined.take(np.argsort(order))
