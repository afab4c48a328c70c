"""Rows of Arrow data become records, with the address of each value that may be media."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from mmprep.io.containers.table_values import holds_waveforms, python_rows
from mmprep.io.types import IN_PLACE_BYTES, Cell, ValuePath
from mmprep.rows import records
from mmprep.rows.media_values import kind_of_inline
from mmprep.rows.records import Record, TextRecord, ValueRecord
from mmprep.sources.formats.features import Features


def columns_with_bytes(schema: pa.Schema) -> list[str]:
    return [field.name for field in schema if _holds_bytes(field.type) or holds_waveforms(field.type)]


def within_limit(rows: pa.RecordBatch) -> Iterator[pa.RecordBatch | None]:
    """Yield the rows in order, with None in place of each one that is over the size limit."""
    if rows.get_total_buffer_size() <= records.MAX_ROW_CHARACTERS or rows.nbytes <= records.MAX_ROW_CHARACTERS:
        yield rows
        return
    for row in (rows.slice(number, 1) for number in range(len(rows))):
        yield row if row.nbytes <= records.MAX_ROW_CHARACTERS else None


def records_of(
    batch: pa.RecordBatch, first_line: int, features: Features, container: bytes = b"", first_cell: Cell | None = None
) -> Iterator[Record]:
    """`container` and `first_cell` say where the batch lies, if the file can be read again."""
    columns = columns_with_bytes(batch.schema)
    rows = (row for part in within_limit(batch) for row in ([None] if part is None else python_rows(part)))
    for number, row in enumerate(rows):
        if row is None:
            yield TextRecord(first_line + number, records.TOO_LONG)
            continue
        values = {key: value for key, value in features.with_class_names(row).items() if value is not None}
        addresses = {}
        if first_cell is not None:
            for path, data in (found for name in columns for found in _bytes_within(values.get(name), (name,))):
                if _may_be_media(data):
                    addresses[id(data)] = container, Cell(first_cell.group, first_cell.row + number, path)
        yield ValueRecord(first_line + number, values, addresses, media_columns=features.media_columns)


def _holds_bytes(kind: pa.DataType) -> bool:
    if isinstance(kind, pa.BaseExtensionType):
        return _holds_bytes(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return _holds_bytes(kind.value_type)
    is_bytes = pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind)
    inner = (kind.field(number).type for number in range(kind.num_fields))
    return is_bytes or pa.types.is_fixed_size_binary(kind) or any(map(_holds_bytes, inner))


def _may_be_media(data: bytes) -> bool:
    """A small value of another kind, such as a hash or an error's text, gets no address, so its row's text is kept."""
    return len(data) >= IN_PLACE_BYTES or kind_of_inline(data) is not None


def _bytes_within(value: Any, path: ValuePath) -> Iterator[tuple[ValuePath, bytes]]:
    if isinstance(value, bytes):
        yield path, value
    elif isinstance(value, dict | list | tuple):
        for step, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _bytes_within(inner, (*path, step))
