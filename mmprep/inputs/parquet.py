"""Parquet rows stay Arrow data in the driver, and become Python values in a worker."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import xxhash

from mmprep.hashing import checksum, key_of
from mmprep.inputs import records
from mmprep.inputs.base import SLICE_BYTES, Input, OpenManifest, Slice
from mmprep.inputs.records import Record, TextRecord, ValueRecord
from mmprep.media.members import read_checked
from mmprep.media.parquet.batches import batches_of, open_parquet, python_rows
from mmprep.media.parquet.huge_pages import span_of, without_huge_pages
from mmprep.media.types import IN_PLACE_BYTES, Address, Cell, PageSpan


@dataclass(frozen=True)
class _Content:
    first_line: int
    stream: bytes | None  # None stands for one row that is over the size limit.
    container: bytes | None
    has_stand_ins: bool


@dataclass(frozen=True)
class _Batch:
    rows: pa.RecordBatch | None  # None stands for one row that is over the size limit.
    nbytes: int  # with the values that stand-ins take the place of
    has_stand_ins: bool


class Parquet(Input):
    """A slice carries its rows as an Arrow stream, since one row group may hold a million of them."""

    suffixes = (".parquet",)
    holds_media = True

    def recognises(self, manifest: OpenManifest) -> bool:
        return manifest.head.startswith(b"PAR1")

    def slices(self, manifest: OpenManifest, max_rows: int) -> Iterator[Slice]:
        first_line = 1
        for batches in _runs(_batches(manifest), max_rows):
            piece = _slice(first_line, batches, manifest.container)
            first_line += piece.rows
            yield piece

    def read(self, content: _Content) -> Iterator[Record]:
        if content.stream is None:
            yield TextRecord(content.first_line, records.TOO_LONG)
            return
        reader = pa.ipc.open_stream(content.stream)
        columns_with_bytes = [field.name for field in reader.schema if _holds_bytes(field.type)]
        rows = (row for batch in reader for row in python_rows(batch))
        for line, row in enumerate(rows, content.first_line):
            values = {key: value for key, value in row.items() if value is not None}
            if columns_with_bytes and content.container is not None:
                yield _with_addresses(line, values, columns_with_bytes, content.container, content.has_stand_ins)
            else:
                yield ValueRecord(line, values)


PARQUET = Parquet()


def _batches(manifest: OpenManifest) -> Iterator[_Batch]:
    file = open_parquet(manifest.stream)
    metadata = file.metadata
    for group in range(metadata.num_row_groups):
        about = metadata.row_group(group)
        view = without_huge_pages(manifest.stream, metadata, group) if manifest.container else None
        for rows in batches_of(open_parquet(view, metadata) if view else file, group):
            nbytes = len(rows) * about.total_byte_size // about.num_rows if view else 0
            held_bytes = rows.get_total_buffer_size()
            if held_bytes <= records.MAX_ROW_CHARACTERS:
                yield _Batch(rows, max(nbytes, held_bytes), bool(view))
                continue
            for row in (rows.slice(number, 1) for number in range(len(rows))):
                yield _Batch(row if row.nbytes <= records.MAX_ROW_CHARACTERS else None, row.nbytes, bool(view))


def _runs(batches: Iterator[_Batch], max_rows: int) -> Iterator[list[_Batch]]:
    """Group the batches into those of one slice. A row that is over the size limit stands alone."""
    run: list[_Batch] = []
    rows = size = 0
    for batch in batches:
        if run and (batch.rows is None or rows + len(batch.rows) > max_rows):
            yield run
            run, rows, size = [], 0, 0
        run.append(batch)
        rows += len(batch.rows or ())
        size += batch.nbytes
        if batch.rows is None or rows >= max_rows or size > SLICE_BYTES:
            yield run
            run, rows, size = [], 0, 0
    if run:
        yield run


def _slice(first_line: int, batches: list[_Batch], container: bytes | None) -> Slice:
    tables = [batch.rows for batch in batches if batch.rows is not None]
    if not tables:
        return Slice(1, 0, key_of(first_line, None), _Content(first_line, None, container, False))
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, tables[0].schema) as writer:
        for table in tables:
            writer.write_batch(table)
    stream = sink.getvalue().to_pybytes()
    content = _Content(first_line, stream, container, any(batch.has_stand_ins for batch in batches))
    nbytes = sum(batch.nbytes for batch in batches)
    return Slice(sum(map(len, tables)), nbytes, key_of(first_line, checksum(stream)), content)


def _holds_bytes(kind: pa.DataType) -> bool:
    if isinstance(kind, pa.BaseExtensionType):
        return _holds_bytes(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return _holds_bytes(kind.value_type)
    is_bytes = pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind)
    inner = (kind.field(number).type for number in range(kind.num_fields))
    return is_bytes or pa.types.is_fixed_size_binary(kind) or any(map(_holds_bytes, inner))


def _with_addresses(
    line: int, values: dict[str, Any], columns: list[str], container: bytes, has_stand_ins: bool
) -> Record:
    """Return the row with the address of each large value of bytes, and with its stand-ins replaced by their values."""
    found = [each for name in columns for each in _bytes_within(values.get(name), (name,))]
    spans = [span_of(data) if has_stand_ins else None for _, data in found]
    if sum(span.size for span in spans if span) > records.MAX_ROW_CHARACTERS:
        return TextRecord(line, records.TOO_LONG)
    addresses: dict[int, tuple[bytes, Address]] = {}
    for (path, data), span in zip(found, spans, strict=True):
        if span is not None:
            data = _value_at(container, span)
            values = _replaced(values, path, data)
            addresses[id(data)] = container, span
        elif len(data) >= IN_PLACE_BYTES:
            addresses[id(data)] = container, Cell(line - 1, path)
    return ValueRecord(line, values, addresses)


def _value_at(container: bytes, span: PageSpan) -> bytes:
    return read_checked(container, span, lambda data: xxhash.xxh3_128_digest(data) == span.checksum)


def _bytes_within(value: Any, path: tuple[str | int, ...]) -> Iterator[tuple[tuple[str | int, ...], bytes]]:
    if isinstance(value, bytes):
        yield path, value
    elif isinstance(value, dict | list | tuple):
        for step, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _bytes_within(inner, (*path, step))


def _replaced(value: Any, path: tuple[Any, ...], data: bytes) -> Any:
    """Return `value` with `data` at `path`. The entries of a map are tuples, which cannot be changed in place."""
    if not path:
        return data
    changed = list(value) if isinstance(value, tuple) else value
    changed[path[0]] = _replaced(value[path[0]], path[1:], data)
    return tuple(changed) if isinstance(value, tuple) else changed
