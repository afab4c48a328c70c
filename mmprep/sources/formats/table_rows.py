"""Rows of Arrow data become records, with the address of each value that may be media."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import xxhash

from mmprep.io.containers.members import read_checked
from mmprep.io.containers.parquet.batches import python_rows
from mmprep.io.containers.parquet.huge_pages import span_of
from mmprep.io.containers.waveforms import holds_waveforms
from mmprep.io.types import IN_PLACE_BYTES, Address, PageSpan, ValuePath
from mmprep.rows import records
from mmprep.rows.media_values import kind_of_inline
from mmprep.rows.records import Record, TextRecord, ValueRecord
from mmprep.sources.formats.features import Features


@dataclass(frozen=True)
class Run:
    """These are a few rows that follow each other."""

    rows: pa.RecordBatch
    # This gives a value's address from its row in the run, its path and its size, where the file can be read again.
    address: Callable[[int, ValuePath, int], Address] | None = None
    has_stand_ins: bool = False  # See `huge_pages`.


def columns_with_bytes(schema: pa.Schema) -> list[str]:
    return [field.name for field in schema if _holds_bytes(field.type) or holds_waveforms(field.type)]


def within_limit(rows: pa.RecordBatch) -> Iterator[pa.RecordBatch | None]:
    """Yield the rows in order, with None in place of each one that is over the size limit."""
    if rows.get_total_buffer_size() <= records.MAX_ROW_CHARACTERS or rows.nbytes <= records.MAX_ROW_CHARACTERS:
        yield rows
        return
    for row in (rows.slice(number, 1) for number in range(len(rows))):
        yield row if row.nbytes <= records.MAX_ROW_CHARACTERS else None


def records_of(run: Run, first_line: int, features: Features, container: bytes | None) -> Iterator[Record]:
    columns = columns_with_bytes(run.rows.schema)
    rows = (row for part in within_limit(run.rows) for row in ([None] if part is None else python_rows(part)))
    for number, row in enumerate(rows):
        if row is None:
            yield TextRecord(first_line + number, records.TOO_LONG)
            continue
        values = {key: value for key, value in features.with_class_names(row).items() if value is not None}
        addresses = {} if container is None else _addresses(run, number, values, columns, container)
        if addresses is None:
            yield TextRecord(first_line + number, records.TOO_LONG)
        else:
            yield ValueRecord(first_line + number, values, addresses, media_columns=features.media_columns)


def _holds_bytes(kind: pa.DataType) -> bool:
    if isinstance(kind, pa.BaseExtensionType):
        return _holds_bytes(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return _holds_bytes(kind.value_type)
    is_bytes = pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind)
    inner = (kind.field(number).type for number in range(kind.num_fields))
    return is_bytes or pa.types.is_fixed_size_binary(kind) or any(map(_holds_bytes, inner))


def _addresses(
    run: Run, number: int, values: dict[str, Any], columns: list[str], container: bytes
) -> dict[int, tuple[bytes, Address]] | None:
    """Return a row's addresses, and put its values in place of their stand-ins; None if those are over the limit."""
    found = [each for name in columns for each in _bytes_within(values.get(name), (name,))]
    spans = [span_of(data) if run.has_stand_ins else None for _, data in found]
    if sum(span.size for span in spans if span) > records.MAX_ROW_CHARACTERS:
        return None
    addresses: dict[int, tuple[bytes, Address]] = {}
    for (path, data), span in zip(found, spans, strict=True):
        if span is not None:
            data = _value_at(container, span)
            _replaced(values, path, data)
            addresses[id(data)] = container, span
        elif run.address is not None and _may_be_media(data):
            addresses[id(data)] = container, run.address(number, path, len(data))
    return addresses


def _may_be_media(data: bytes) -> bool:
    """A small value of another kind, such as a hash or an error's text, gets no address, so its row's text is kept."""
    return len(data) >= IN_PLACE_BYTES or kind_of_inline(data) is not None


def _value_at(container: bytes, span: PageSpan) -> bytes:
    return read_checked(container, span, lambda data: xxhash.xxh3_128_digest(data) == span.checksum)


def _bytes_within(value: Any, path: ValuePath) -> Iterator[tuple[ValuePath, bytes]]:
    if isinstance(value, bytes):
        yield path, value
    elif isinstance(value, dict | list | tuple):
        for step, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _bytes_within(inner, (*path, step))


def _replaced(value: Any, path: tuple[Any, ...], data: bytes) -> Any:
    """Return `value` with `data` at `path`. It is changed in place, but for the entries of a map, which are tuples."""
    if not path:
        return data
    changed = list(value) if isinstance(value, tuple) else value
    changed[path[0]] = _replaced(value[path[0]], path[1:], data)
    return tuple(changed) if isinstance(value, tuple) else changed
