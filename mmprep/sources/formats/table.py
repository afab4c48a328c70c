"""Parquet and Arrow files are sliced in one of two ways.

A table that holds bytes is cut into ranges by its index alone, and the workers read them from the file. The driver
reads any other table, and one that the workers cannot open, and its slices carry their rows as an Arrow stream.
"""

import os
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import IO, NamedTuple, Protocol

import pyarrow as pa

from mmprep.common.hashing import checksum, key_of
from mmprep.io import locations
from mmprep.rows import records
from mmprep.rows.records import Record, TextRecord
from mmprep.sources.formats.base import SLICE_BYTES, Input, OpenManifest, Slice
from mmprep.sources.formats.features import Features
from mmprep.sources.formats.table_rows import Run, columns_with_bytes, records_of, within_limit
from mmprep.sources.watching import FileState, manifest_changed, reading_errors, state_of


class Group(NamedTuple):
    """A file can be entered at a group of rows: in Parquet a row group, and in Arrow a batch."""

    rows: int
    nbytes: int  # about as many as its values have


class TableFile(Protocol):
    schema: pa.Schema

    def groups(self) -> list[Group]:
        """Return the groups, without reading their rows."""

    def runs(self, group: int, start: int, stop: int) -> Iterator[Run]:
        """Yield these rows of a group. Calls that go forwards cost one pass in all."""


class _Piece(NamedTuple):
    group: int
    start: int
    stop: int


@dataclass(frozen=True)
class _Range:
    first_line: int
    location: str  # as the user named it
    container: bytes
    state: FileState
    pieces: tuple[_Piece, ...]
    is_last: bool


@dataclass(frozen=True)
class _Carried:
    first_line: int
    features: Features
    stream: bytes | None  # None stands for one row that is over the size limit.


@dataclass(frozen=True)
class _OpenTable:
    key: tuple[bytes, FileState]
    stream: IO[bytes]
    file: TableFile
    features: Features


_open: _OpenTable | None = None  # It outlives a worker's job, since the next range goes on where this one stops.


class TableInput(Input):
    holds_media = True

    @abstractmethod
    def open(self, stream: IO[bytes]) -> TableFile:
        """Open a file whose rows are read by range."""

    @abstractmethod
    def read_through(self, manifest: OpenManifest) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
        """Return the schema, and all the rows in small batches, which are read only when they are asked for."""

    def slices(self, manifest: OpenManifest, max_rows: int) -> Iterator[Slice]:
        schema, batches = self.read_through(manifest)
        if manifest.container is not None and columns_with_bytes(schema):
            return _ranges(manifest, manifest.container, self.open(manifest.stream).groups(), max_rows)
        return _carried(batches, Features.of(schema), max_rows)

    def read(self, content: _Range | _Carried) -> Iterator[Record]:
        if isinstance(content, _Range):
            with reading_errors(content.location):
                yield from _read_range(content, self.open)
        elif content.stream is None:
            yield TextRecord(content.first_line, records.TOO_LONG)
        else:
            line = content.first_line
            for rows in pa.ipc.open_stream(content.stream):
                yield from records_of(Run(rows), line, content.features, None)
                line += len(rows)


def close_table() -> None:
    """Close the file that this process last read a range of."""
    global _open
    table, _open = _open, None
    if table is not None:
        table.stream.close()


def _ranges(manifest: OpenManifest, container: bytes, groups: list[Group], max_rows: int) -> Iterator[Slice]:
    state = state_of(manifest.location, manifest.stream)
    file_stamp, first_line, total = key_of(state, groups), 1, sum(group.rows for group in groups)
    for pieces, rows, nbytes in _cut(groups, max_rows):
        content = _Range(first_line, manifest.location, container, state, tuple(pieces), first_line + rows > total)
        yield Slice(rows, nbytes, key_of(file_stamp, first_line), content)
        first_line += rows


def _cut(groups: list[Group], max_rows: int) -> Iterator[tuple[list[_Piece], int, int]]:
    """Yield the pieces of each slice, with its rows and its bytes. Small groups are joined, and large ones cut."""
    pieces: list[_Piece] = []
    rows = nbytes = 0
    for number, group in enumerate(groups):
        step = max(1, min(max_rows, SLICE_BYTES * group.rows // max(group.nbytes, 1)))
        for start in range(0, group.rows, step):
            count = min(step, group.rows - start)
            size = group.nbytes * count // group.rows
            if pieces and (rows + count > max_rows or nbytes + size > SLICE_BYTES):
                yield pieces, rows, nbytes
                pieces, rows, nbytes = [], 0, 0
            pieces.append(_Piece(number, start, start + count))
            rows, nbytes = rows + count, nbytes + size
    if pieces:
        yield pieces, rows, nbytes


def _read_range(content: _Range, open_file: Callable[[IO[bytes]], TableFile]) -> Iterator[Record]:
    line = content.first_line
    for run, features in _checked_runs(content, open_file):
        yield from records_of(run, line, features, content.container)
        line += len(run.rows)


def _checked_runs(content: _Range, open_file: Callable[[IO[bytes]], TableFile]) -> Iterator[tuple[Run, Features]]:
    """Yield runs that are known to be of the file as the driver saw it.

    They are held back a slice's worth at a time, since a look at an object in storage costs a request.
    """
    global _open
    if _open is not None and _open.key != (content.container, content.state):
        close_table()
    table, _open = _open, None
    stream = table.stream if table else _open_stream(content)
    held: list[tuple[Run, Features]] = []
    try:
        if table is None:
            _check_unchanged(content, stream)
            file = open_file(stream)
            table = _OpenTable((content.container, content.state), stream, file, Features.of(file.schema))
        nbytes = 0
        for run in (run for piece in content.pieces for run in table.file.runs(*piece)):
            if nbytes > SLICE_BYTES:
                _check_unchanged(content, stream)
                yield from held
                held, nbytes = [], 0
            held.append((run, table.features))
            nbytes += run.rows.nbytes
        _check_unchanged(content, stream)
    except BaseException as error:
        with stream:
            if isinstance(error, Exception):
                _check_unchanged(content, stream)  # A change explains any fault that the reader has found.
        raise
    close_table()
    _open = table
    if content.is_last:
        close_table()
    yield from held


def _open_stream(content: _Range) -> IO[bytes]:
    try:
        return locations.open_location(os.fsdecode(content.container))
    except FileNotFoundError:
        raise manifest_changed(content.location) from None


def _check_unchanged(content: _Range, stream: IO[bytes]) -> None:
    if not state_of(content.location, stream).has_content_of(content.state):
        raise manifest_changed(content.location)


def _carried(batches: Iterable[pa.RecordBatch], features: Features, max_rows: int) -> Iterator[Slice]:
    first_line = 1
    for joined in _joined(batches, max_rows):
        if joined is None:
            piece = Slice(1, 0, key_of(first_line, None), _Carried(first_line, features, None))
        else:
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, joined[0].schema) as writer:
                for rows in joined:
                    writer.write_batch(rows)
            stream = sink.getvalue().to_pybytes()
            stamp = key_of(first_line, checksum(stream), features.media_columns, features.labelled)
            piece = Slice(sum(map(len, joined)), len(stream), stamp, _Carried(first_line, features, stream))
        first_line += piece.rows
        yield piece


def _joined(batches: Iterable[pa.RecordBatch], max_rows: int) -> Iterator[list[pa.RecordBatch] | None]:
    """Yield the batches of each slice. A row that is over the size limit stands alone, as None."""
    joined: list[pa.RecordBatch] = []
    count = nbytes = 0
    for rows in (part for batch in batches for part in within_limit(batch)):
        if joined and (rows is None or count + len(rows) > max_rows or nbytes > SLICE_BYTES):
            yield joined
            joined, count, nbytes = [], 0, 0
        if rows is None:
            yield None
        else:
            joined.append(rows)
            count, nbytes = count + len(rows), nbytes + rows.nbytes
    if joined:
        yield joined
