"""Parquet and Arrow files are sliced in one of two ways.

A table that holds bytes is cut into ranges by its index alone, and the workers read them from the file. The driver
reads any other table, and one that the workers cannot open, and its slices carry their rows as an Arrow stream.
"""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import pyarrow as pa

from mmprep.common.hashing import checksum, key_of
from mmprep.io import locations
from mmprep.io.containers.tables import PARQUET_SIGNATURE, Group, Table, open_table
from mmprep.io.signatures import Signature, signature_of_open
from mmprep.io.types import Cell
from mmprep.rows import records
from mmprep.rows.records import Record, TextRecord
from mmprep.sources.formats.base import SLICE_BYTES, Input, OpenManifest, Slice, manifest_changed, reading_errors
from mmprep.sources.formats.table_rows import Features, columns_with_bytes, records_of, within_limit

_ARROW_START = re.compile(rb"ARROW1\0\0|\xff\xff\xff\xff...\0", re.DOTALL)
_Batch = tuple[pa.RecordBatch, Features, Cell]  # with the address of its first row


class _GroupRows(NamedTuple):
    group: int
    start: int
    stop: int


@dataclass(frozen=True)
class _Range:
    first_line: int
    location: str  # as the user named it
    container: bytes
    signature: Signature
    ranges: tuple[_GroupRows, ...]
    is_last: bool


@dataclass(frozen=True)
class _Carried:
    first_line: int
    features: Features
    stream: bytes | None  # None stands for one row that is over the size limit.


@dataclass(frozen=True)
class _OpenTable:
    key: tuple[bytes, Signature]
    stream: IO[bytes]
    file: Table
    features: Features


_open: _OpenTable | None = None  # It outlives a worker's job, since the next range goes on where this one stops.


class Tables(Input):
    suffixes = (".parquet", ".arrow", ".feather")
    holds_media = True

    def recognises(self, manifest: OpenManifest) -> bool:
        return manifest.head.startswith(PARQUET_SIGNATURE) or _ARROW_START.match(manifest.head) is not None

    def slices(self, manifest: OpenManifest, max_rows: int) -> Iterator[Slice]:
        table = open_table(manifest.stream, manifest.head)
        if manifest.container is not None and table.can_be_entered and columns_with_bytes(table.schema):
            return _ranges(manifest, manifest.container, table.groups(), max_rows)
        return _carried(table.batches(), Features.of(table.schema), max_rows)

    def read(self, content: _Range | _Carried) -> Iterator[Record]:
        line = content.first_line
        if isinstance(content, _Range):
            with reading_errors(content.location):
                for rows, features, first_cell in _checked_batches(content):
                    yield from records_of(rows, line, features, content.container, first_cell)
                    line += len(rows)
        elif content.stream is None:
            yield TextRecord(line, records.TOO_LONG)
        else:
            for rows in pa.ipc.open_stream(content.stream):
                yield from records_of(rows, line, content.features)
                line += len(rows)


TABLES = Tables()


def close_table() -> None:
    """Close the file that this process last read a range of."""
    global _open
    table, _open = _open, None
    if table is not None:
        table.stream.close()


def _ranges(manifest: OpenManifest, container: bytes, groups: list[Group], max_rows: int) -> Iterator[Slice]:
    signature = signature_of_open(manifest.location, manifest.stream)
    file_key, first_line, total = (
        key_of(signature.size, signature.version, signature.ctime_ns, groups),
        1,
        sum(group.rows for group in groups),
    )
    reader_bytes = max((group.reader_bytes for group in groups), default=0)
    for ranges, rows, nbytes in _cut(groups, max_rows):
        content = _Range(first_line, manifest.location, container, signature, tuple(ranges), first_line + rows > total)
        yield Slice(rows, nbytes, key_of(file_key, first_line), content, reader_bytes=reader_bytes)
        first_line += rows


def _cut(groups: list[Group], max_rows: int) -> Iterator[tuple[list[_GroupRows], int, int]]:
    """Yield the ranges of each slice, with its rows and its bytes. Small groups are joined, and large ones cut."""
    ranges: list[_GroupRows] = []
    rows = nbytes = 0
    for group in groups:
        step = max(1, min(max_rows, SLICE_BYTES * group.rows // max(group.nbytes, 1)))
        for start in range(0, group.rows, step):
            count = min(step, group.rows - start)
            size = group.nbytes * count // group.rows
            if ranges and (rows + count > max_rows or nbytes + size > SLICE_BYTES):
                yield ranges, rows, nbytes
                ranges, rows, nbytes = [], 0, 0
            ranges.append(_GroupRows(group.key, start, start + count))
            rows, nbytes = rows + count, nbytes + size
    if ranges:
        yield ranges, rows, nbytes


def _checked_batches(content: _Range) -> Iterator[_Batch]:
    """Yield batches that are known to be of the file as the driver saw it.

    They are held back a slice's worth at a time, since a look at an object in storage costs a request.
    """
    global _open
    if _open is not None and _open.key != (content.container, content.signature):
        close_table()
    table, _open = _open, None
    stream: Any = table.stream if table else _open_stream(content)
    held: list[_Batch] = []
    try:
        if table is None:
            _check_unchanged(content, stream)
            file = open_table(stream, stream.peek(8))
            table = _OpenTable((content.container, content.signature), stream, file, Features.of(file.schema))
        nbytes = 0
        for group, row, stop in content.ranges:
            for rows in table.file.rows(group, row, stop):
                if nbytes > SLICE_BYTES:
                    _check_unchanged(content, stream)
                    yield from held
                    held, nbytes = [], 0
                held.append((rows, table.features, Cell(group, row, ())))
                row, nbytes = row + len(rows), nbytes + rows.nbytes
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
    if not signature_of_open(content.location, stream).has_content_of(content.signature):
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
            digest = key_of(first_line, checksum(stream), features.media_columns, features.labelled)
            piece = Slice(sum(map(len, joined)), len(stream), digest, _Carried(first_line, features, stream))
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
