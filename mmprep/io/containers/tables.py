"""Parquet and Arrow files are read in small batches, from any of their groups of rows."""

import mmap
from collections.abc import Iterator
from contextlib import suppress
from io import FileIO
from itertools import count
from typing import IO, Any, NamedTuple, Protocol

import pyarrow as pa

PARQUET_SIGNATURE = b"PAR1"
_ARROW_FILE_SIGNATURE = b"ARROW1"
_BATCH_BYTES = 8 << 20
_BATCH_ROWS = 128
_BUFFER_BYTES = 1 << 20
_VALUES_IN_A_PAGE = 1024  # By default, pyarrow ends a page no sooner than this, however large the values are.
_COPIES_OF_A_PAGE = 5  # how many pyarrow holds while it reads one


class Group(NamedTuple):
    """A file can be entered at a group of rows: in Parquet a row group, and in Arrow a batch."""

    key: int  # its number, or in an Arrow stream its offset
    rows: int
    nbytes: int  # about as many as its values have
    reader_bytes: int  # the memory that it takes to read even one of its rows


class Table(Protocol):
    schema: pa.Schema
    can_be_entered: bool  # whether `groups` and `rows` work

    def batches(self) -> Iterator[pa.RecordBatch]:
        """Yield all the rows, from the first."""

    def groups(self) -> list[Group]: ...

    def rows(self, group: int, start: int, stop: int) -> Iterator[pa.RecordBatch]:
        """Yield these rows of the group with this key. Calls that go forwards cost one pass in all."""


def open_table(stream: IO[bytes], head: bytes, column: str | None = None) -> Table:
    """Open a file that starts with `head`. With `column`, its rows have only that one."""
    if head.startswith(PARQUET_SIGNATURE):
        return _ParquetTable(stream, column)
    return _ArrowTable(stream, column, has_footer=head.startswith(_ARROW_FILE_SIGNATURE))


class _ParquetTable:
    """It is read page by page, since one row group may hold a million rows."""

    can_be_entered = True

    def __init__(self, stream: IO[bytes], column: str | None) -> None:
        import pyarrow.parquet as pq

        self._file = pq.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        self.schema, self._columns = self._file.schema_arrow, column and [column]
        self._group, self._first_row = -1, 0  # of the batch at hand
        self._batch: Any = ()
        self._later_batches: Iterator[pa.RecordBatch] = iter(())

    def batches(self) -> Iterator[pa.RecordBatch]:
        for group in range(self._file.num_row_groups):
            yield from self._batches_of(group)

    def groups(self) -> list[Group]:
        groups = []
        for number in range(self._file.num_row_groups):
            about = self._file.metadata.row_group(number)
            page_bytes = about.total_byte_size * _VALUES_IN_A_PAGE // max(about.num_rows, _VALUES_IN_A_PAGE)
            groups.append(Group(number, about.num_rows, about.total_byte_size, _COPIES_OF_A_PAGE * page_bytes))
        return groups

    def rows(self, group: int, start: int, stop: int) -> Iterator[pa.RecordBatch]:
        while start < stop:
            self._go_to(group, start)
            rows = self._batch.slice(start - self._first_row, stop - start)
            yield rows
            start += len(rows)

    def _go_to(self, group: int, row: int) -> None:
        """Hold the batch that has this row. Going back starts its row group again."""
        if group != self._group or row < self._first_row:
            self._group, self._first_row, self._batch = group, 0, ()
            self._later_batches = self._batches_of(group)
        while row >= self._first_row + len(self._batch):
            self._first_row += len(self._batch)
            self._batch = next(self._later_batches, None)
            if self._batch is None:
                raise pa.ArrowInvalid("a row group has fewer rows than the footer says")

    def _batches_of(self, group: int) -> Iterator[pa.RecordBatch]:
        """The footer states only the mean size of a row, and counts a repeated value once.

        So the batches start at one row, and double only while they stay small.
        """
        about = self._file.metadata.row_group(group)
        most_rows = min(_BATCH_ROWS, max(1, _BATCH_BYTES * about.num_rows // max(about.total_byte_size, 1)))
        for batch in self._file.iter_batches(1, row_groups=[group], columns=self._columns, use_threads=False):
            rows_that_fit = _BATCH_BYTES * len(batch) // max(batch.get_total_buffer_size(), 1)
            self._file.reader.set_batch_size(max(1, min(2 * len(batch), rows_that_fit, most_rows)))
            yield batch


class _ArrowTable:
    """An Arrow file is a stream, as `save_to_disk` writes it, or has a footer, as a Feather file does."""

    def __init__(self, stream: IO[bytes], column: str | None, *, has_footer: bool) -> None:
        self._source = _mapped_if_possible(stream)
        self._reader = (pa.ipc.open_file if has_footer else pa.ipc.open_stream)(self._source)
        self.schema, self._column, self._has_footer = self._reader.schema, column, has_footer
        # In a stream, a batch may need the dictionaries that were sent before it.
        self.can_be_entered = has_footer or not any(_has_dictionary(field.type) for field in self.schema)
        self._last: tuple[int, Any] = (-1, None)  # The next rows are mostly in the batch that was read last.

    def batches(self) -> Iterator[pa.RecordBatch]:
        whole = (
            map(self._reader.get_batch, range(self._reader.num_record_batches)) if self._has_footer else self._reader
        )
        for batch in whole:
            yield from _small_batches(_validated(batch))
        if not self._has_footer:
            self._refuse_second_stream()

    def groups(self) -> list[Group]:
        groups = []
        for key, batch in self._batches_with_keys():
            size = batch.get_total_buffer_size()
            groups.append(Group(key, len(batch), size, 0 if isinstance(self._source, pa.BufferReader) else size))
        return groups

    def _batches_with_keys(self) -> Iterator[tuple[int, pa.RecordBatch]]:
        if self._has_footer:
            yield from zip(count(), map(self._reader.get_batch, range(self._reader.num_record_batches)))
            return
        offset = self._source.tell()
        for batch in self._reader:
            yield offset, batch
            offset = self._source.tell()
        self._refuse_second_stream()

    def _refuse_second_stream(self) -> None:
        if self._source.read(1):
            raise pa.ArrowInvalid("more data follows the end of its stream")

    def rows(self, group: int, start: int, stop: int) -> Iterator[pa.RecordBatch]:
        if self._last[0] != group:
            self._last = (-1, None)  # Two batches are never held at once.
            batch = self._batch(group)
            self._last = (group, _validated(batch.select([self._column]) if self._column else batch))
        return _small_batches(self._last[1].slice(start, stop - start))

    def _batch(self, key: int) -> pa.RecordBatch:
        if self._has_footer:
            return self._reader.get_batch(key)
        self._source.seek(key)
        return pa.ipc.read_record_batch(pa.ipc.read_message(self._source), self.schema)


def _mapped_if_possible(stream: IO[bytes]) -> pa.NativeFile:
    with suppress(OSError, ValueError):  # An object, a pipe and a gzipped file cannot be mapped.
        if isinstance(getattr(stream, "raw", None), FileIO):
            return pa.BufferReader(pa.py_buffer(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)))
    return pa.PythonFile(stream, "r")


def _has_dictionary(kind: pa.DataType) -> bool:
    inner = (kind.field(number).type for number in range(kind.num_fields))
    return pa.types.is_dictionary(kind) or any(map(_has_dictionary, inner))


def _validated(rows: pa.RecordBatch) -> pa.RecordBatch:
    """Return a batch whose offsets all lie within it. pyarrow trusts them, and a wrong one would end the process."""
    for column in rows.columns:
        try:
            column.validate(full=True)
        except pa.ArrowInvalid as error:
            if "UTF8" not in str(error):  # Text that is not UTF-8 costs only its row.
                raise
    return rows


def _small_batches(rows: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Cut a batch, without a copy, into batches that are small enough to become Python values."""
    start, length = 0, _BATCH_ROWS
    while start < len(rows):
        small = rows.slice(start, length)
        if len(small) > 1 and small.nbytes > _BATCH_BYTES:
            length = len(small) // 2
            continue
        yield small
        start, length = start + len(small), min(2 * length, _BATCH_ROWS)
