"""A large work table lies in many files, which are read as one table without being held in memory."""

from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from mmprep.common.arrays import (
    KEY,
    constant,
    is_constant,
    list_offsets,
    offsets_of,
    one_array,
    to_numpy,
)
from mmprep.dataset.folder import Folder
from mmprep.dataset.index import read_table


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


def _joined(pieces: Iterable[np.ndarray], count: int, dtype: np.dtype) -> np.ndarray:
    """Return the pieces end to end. Pages that stay zero take no memory, and neither does a constant result."""
    joined, done, values = np.zeros(count, dtype), 0, set()
    for piece in pieces:
        values.add(piece[0].item() if is_constant(piece) else None)
        if not is_constant(piece) or piece[0]:
            joined[done : done + len(piece)] = piece
        done += len(piece)
    return constant(values.pop(), count, dtype) if len(values) == 1 and None not in values else joined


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

    def selection(self, rows: np.ndarray) -> "Selection":
        holding, places = np.unique(self.fragments_of(rows), return_inverse=True)
        order = np.argsort([self.names[number] for number in holding])
        starts = np.empty(len(holding), np.int64)
        starts[order] = offsets_of(self.offsets[holding[order] + 1] - self.offsets[holding[order]])[:-1]
        return Selection(
            [self.names[number] for number in holding[order]], rows + (starts - self.offsets[holding])[places]
        )

    def by_fragment(self, sorted_rows: np.ndarray) -> Iterator[tuple[int, slice]]:
        """Yield each fragment that holds some of `sorted_rows`, with the slice of `sorted_rows` that it holds."""
        bounds = np.searchsorted(sorted_rows, self.offsets.astype(sorted_rows.dtype))
        for number in np.flatnonzero(np.diff(bounds)).tolist():
            yield number, slice(bounds[number], bounds[number + 1])

    def column(self, name: str) -> np.ndarray:
        """Return a column of small values, whole; see `to_numpy`. A column of lists gives their lengths."""
        return _joined(self._pieces(name), len(self), _small_values(self.schema.empty_table()[name]).dtype)

    def is_set(self, name: str) -> np.ndarray:
        """Return whether each row has a value in this column."""
        if name in self._kept and self.schema.field(name).type == pa.string():
            return self.column(name)
        return _joined((_is_set(table[name]) for table in self), len(self), np.dtype(bool))

    def _pieces(self, name: str) -> Iterator[np.ndarray]:
        """Yield a column's `_small_values`, fragment by fragment."""
        if name in self._kept:
            return iter(self._kept[name])
        return (_small_values(fragment[name]) for fragment in self)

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


class Selection(NamedTuple):
    """Some rows of a table are given by their own files alone, so that no change to another file concerns them."""

    names: list[str]  # sorted
    rows: np.ndarray  # in a table of these files

    def table(self, folder: Folder, schema: pa.Schema) -> FragmentedTable:
        return FragmentedTable(folder, self.names, schema)

    def take(self, folder: Folder, schema: pa.Schema, columns: Sequence[str]) -> pa.Table:
        return self.table(folder, schema).take(self.rows, columns)
