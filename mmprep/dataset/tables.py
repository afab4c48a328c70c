"""Arrow files: writing them under their checksum, and reading many as one table without holding them."""

from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec import Struct

from mmprep.common.hashing import checksum, file_checksum
from mmprep.dataset.folder import Folder, stated_checksum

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


def index_batches(folder: Folder, name: str) -> Iterator[pa.RecordBatch]:
    """Yield a table's record batches. The file is mapped anew now and then, so that it is never resident as a whole."""
    count = pa.ipc.open_file(folder.map(name)).num_record_batches
    for window in windows(count, 32):
        reader = pa.ipc.open_file(folder.map(name))
        yield from map(reader.get_batch, range(window.start, window.stop))


def index_column(folder: Folder, name: str, column: str) -> np.ndarray:
    """Return a column of small values, whole; see `to_numpy`."""
    pieces = [to_numpy(batch[column]) for batch in index_batches(folder, name)]
    return np.concatenate(pieces) if pieces else to_numpy(read_table(folder, name)[column])


def table_of(rows: Sequence[dict[str, Any]], schema: pa.Schema) -> pa.Table:
    """Return `rows` as a table; a key that a row lacks is null."""
    return pa.Table.from_batches([pa.RecordBatch.from_struct_array(pa.array(rows, pa.struct(schema)))], schema)


def side_by_side(*tables: pa.Table) -> pa.Table:
    """Return the columns of all the tables. Of two with one name, the later counts."""
    return pa.table({name: table[name] for table in tables for name in table.column_names})


def one_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if isinstance(column, pa.ChunkedArray):
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return column


def to_numpy(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Return a copy. Keys become "S16", and null numbers 0."""
    array = one_array(column)
    if array.type == KEY:
        data = array.buffers()[1] or b""
        return np.frombuffer(data, KEY_DTYPE, len(array), array.offset * 16).copy()
    return (array.fill_null(0) if array.null_count else array).to_numpy(zero_copy_only=False, writable=True)


def list_offsets(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    offsets = one_array(column).offsets.to_numpy().astype(np.int64)
    return offsets - offsets[0] if len(offsets) else np.zeros(1, np.int64)


def offsets_of(counts: np.ndarray | Sequence[int]) -> np.ndarray:
    """Return where each run starts, and where the last ends: the counts 2, 3 give 0 2 5."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the ranges [start, start + count) one after another: starts 5, 0 and counts 2, 3 give 5 6 0 1 2."""
    offsets = offsets_of(counts)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], counts)


def mixed_keys(keys: np.ndarray, salts: np.ndarray) -> np.ndarray:
    """Return keys that depend on both arguments. `salts` holds one for each key, or one for all."""
    mixed = keys.view(np.uint64).reshape(-1, 2) ^ salts.view(np.uint64).reshape(-1, 2)
    return mixed.view(KEY_DTYPE).ravel()


def windows(count: int, size: int) -> Iterator[slice]:
    """Yield slices that cover `count` things, `size` at a time, for work whose memory must stay bounded."""
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def is_among(values: np.ndarray, sorted_values: np.ndarray) -> np.ndarray:
    """Return whether each number stands in `sorted_values`, with a fraction of the memory that `np.isin` takes."""
    found = np.zeros(len(values), bool)
    for window in windows(len(values) if len(sorted_values) else 0, 1 << 20):
        order = window.start + np.argsort(values[window])
        found[order] = sorted_values[np.searchsorted(sorted_values, values[order], "right") - 1] == values[order]
    return found


def first_words(keys: np.ndarray) -> np.ndarray:
    """Return the first eight bytes of each key as a number, which sorts as those bytes do."""
    return np.ascontiguousarray(keys).view(">u8")[::2].astype(np.uint64)


def key_order(keys: np.ndarray) -> np.ndarray:
    """Return the stable order that sorts keys. Numbers sort ten times as fast, so only ties are compared as bytes."""
    words = first_words(keys)
    order = np.argsort(words)
    words = words[order]
    is_tied = np.zeros(len(keys), bool)
    is_tied[1:] = words[1:] == words[:-1]
    is_tied[:-1] |= is_tied[1:]
    tied = np.sort(order[is_tied])
    order[is_tied] = tied[np.argsort(keys[tied], kind="stable")]
    return order


def first_of_each(keys: np.ndarray) -> np.ndarray:
    """Return for each key the first place where it stands: for the keys b, a, b, c that is [0, 1, 0, 3]."""
    order = key_order(keys) if keys.dtype == KEY_DTYPE else np.argsort(keys, kind="stable")
    is_first = np.ones(len(keys), bool)
    for window in windows(len(keys), 1 << 18):
        neighbours = keys[order[window.start : window.stop + 1]]
        is_first[window.start + 1 : window.stop + 1] = neighbours[1:] != neighbours[:-1]
    firsts = np.arange(len(keys))
    if not is_first.all():
        firsts[order] = order[is_first][np.cumsum(is_first) - 1]
    return firsts


def distinct(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Number the distinct keys in order of appearance. Return where each first stands, and every key's number.

    For the keys b, a, b, c that is [0, 1, 3] and [0, 1, 0, 2].
    """
    firsts = first_of_each(keys)
    is_first = firsts == np.arange(len(keys))
    return np.flatnonzero(is_first), (np.cumsum(is_first) - 1)[firsts]


def _is_set(column: pa.ChunkedArray) -> np.ndarray:
    if column.null_count in (0, len(column)):
        return np.broadcast_to(not column.null_count, len(column))
    return one_array(column).is_valid().to_numpy(zero_copy_only=False)


def _small_values(column: pa.ChunkedArray) -> np.ndarray:
    """Return numbers and keys as they are, the lengths of lists, and whether each short text is set.

    Where all are equal, as most counts of media are in rows of text, the result takes no memory.
    """
    kind = column.type
    if kind == KEY:
        return to_numpy(column)
    if kind == pa.string():
        return _is_set(column)
    values = np.diff(list_offsets(column)) if pa.types.is_list(kind) else to_numpy(column)
    return np.broadcast_to(values[0], len(values)) if len(values) and (values == values[0]).all() else values


class FragmentedTable:
    """Several files of one schema, its fragments, are addressed as one table.

    A fragment is mapped only while it is read, so that resident memory does not grow with the data. Opening thousands
    of them takes a second, so the `kept` columns, which are asked for often, are read in the pass that counts the rows.
    """

    def __init__(self, folder: Folder, names: Sequence[str], schema: pa.Schema, *, kept: Sequence[str] = ()) -> None:
        self.folder, self.names, self.schema = folder, list(names), schema
        self._inner: str | None = None
        self._kept: dict[str, list[np.ndarray]] = {name: [] for name in kept}
        counts = []
        for table in map(self.fragment, range(len(self.names))):
            counts.append(len(table))
            for name, pieces in self._kept.items():
                pieces.append(_small_values(table[name]))
        self.offsets = offsets_of(counts)  # Fragment n holds the rows from [n] to [n + 1].

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as a worker's, does without the kept columns."""
        return self.__dict__ | {"_kept": {}}

    def elements(self, name: str) -> "FragmentedTable":
        """Return the table whose rows are the elements of a list column."""
        table = copy(self)
        table._inner, table.schema = name, pa.schema(self.schema.field(name).type.value_type)
        table.offsets = offsets_of([int(counts.sum()) for counts in self._pieces(name)])
        return table

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def __iter__(self) -> Iterator[pa.Table]:
        return map(self.fragment, range(len(self.names)))

    def fragment(self, number: int) -> pa.Table:
        table = read_table(self.folder, self.names[number])
        return table if self._inner is None else pa.Table.from_struct_array(one_array(table[self._inner]).flatten())

    def span(self, fragment: int) -> slice:
        """Return the rows that a fragment holds."""
        return slice(int(self.offsets[fragment]), int(self.offsets[fragment + 1]))

    def fragments_of(self, rows: np.ndarray) -> np.ndarray:
        """Return the number of the fragment that holds each row."""
        return np.searchsorted(self.offsets, rows, "right") - 1

    def names_holding(self, rows: np.ndarray) -> list[str]:
        """Return the files that hold any of these rows."""
        is_wanted = np.zeros(len(self), bool)
        is_wanted[rows] = True
        return [name for number, name in enumerate(self.names) if is_wanted[self.span(number)].any()]

    def local_rows(self, rows: np.ndarray) -> tuple[list[str], np.ndarray]:
        """Return the files that hold these rows, sorted by name, and the rows' numbers in a table of those alone."""
        fragments = self.fragments_of(rows)
        holding = np.array(sorted(np.flatnonzero(np.bincount(fragments)), key=self.names.__getitem__))
        shifts = np.zeros(len(self.names), np.int64)
        shifts[holding] = offsets_of(np.diff(self.offsets)[holding])[:-1] - self.offsets[holding]
        return [self.names[number] for number in holding], rows + shifts[fragments]

    def by_fragment(self, sorted_rows: np.ndarray) -> Iterator[tuple[int, slice]]:
        """Yield each fragment that holds some of `sorted_rows`, with the slice of `sorted_rows` that it holds."""
        bounds = np.searchsorted(sorted_rows, self.offsets)
        for number in np.flatnonzero(np.diff(bounds)).tolist():
            yield number, slice(bounds[number], bounds[number + 1])

    def column(self, name: str) -> np.ndarray:
        """Return a column of small values, whole; see `to_numpy`. A column of lists gives their lengths."""
        return np.concatenate([_small_values(self.schema.empty_table()[name]), *self._pieces(name)])

    def is_set(self, name: str) -> np.ndarray:
        """Return whether each row has a value in this column."""
        if name in self._kept and self.schema.field(name).type == pa.string():
            return self.column(name)
        return np.concatenate([np.empty(0, bool), *(_is_set(table[name]) for table in self)])

    def _pieces(self, name: str) -> Iterator[np.ndarray]:
        """Yield a column's `_small_values`, fragment by fragment."""
        empty = _small_values(self.schema.empty_table()[name])
        for number, count in enumerate(np.diff(self.offsets).tolist()):
            if name in self._kept:
                yield self._kept[name][number]
            elif count and name in (fragment := self.fragment(number)).column_names:
                yield _small_values(fragment[name])
            else:  # A cache may still hold files from before the column was added, whose keys are never asked for.
                yield np.zeros(count, empty.dtype)

    def take(self, rows: np.ndarray, columns: Sequence[str] | None = None) -> pa.Table:
        """Return these rows in the order given. Each fragment is opened once."""
        columns = list(columns or self.schema.names)
        if not len(rows):
            return self.schema.empty_table().select(columns)
        order = np.argsort(rows, kind="stable")
        sorted_rows = rows[order]
        joined = pa.concat_tables(
            self.fragment(number).select(columns).take(sorted_rows[held] - self.offsets[number])
            for number, held in self.by_fragment(sorted_rows)
        )
        was_sorted = (np.diff(order) > 0).all()
        return joined.combine_chunks() if was_sorted else joined.take(np.argsort(order))
