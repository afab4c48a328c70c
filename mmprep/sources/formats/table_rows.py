"""Rows of Arrow data become records, with the address of each value that may be media."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa

from mmprep.io.containers.table_values import holds_waveforms, python_rows
from mmprep.io.types import IN_PLACE_BYTES, Cell, Kind, ValuePath
from mmprep.rows import records
from mmprep.rows.media_fields import MediaColumns
from mmprep.rows.media_values import kind_of_inline
from mmprep.rows.records import Record, TextRecord, ValueRecord


def columns_with_bytes(schema: pa.Schema) -> list[str]:
    return [field.name for field in schema if _holds_bytes(field.type) or holds_waveforms(field.type)]


_KINDS: dict[str, Kind] = {"Image": "image", "Video": "video", "Audio": "audio"}


@dataclass(frozen=True)
class Features:
    """The `datasets` library says in a table's schema which columns hold media, and what its classes are named."""

    media_columns: MediaColumns
    labelled: dict[str, Any]  # the description of each column that has a `ClassLabel` in it

    @classmethod
    def of(cls, schema: pa.Schema) -> Self:
        described = _described(schema)
        kinds = {
            field.name: "audio" if holds_waveforms(field.type) else _kind(described.get(field.name)) for field in schema
        }
        return cls(
            tuple((name, kind) for name, kind in kinds.items() if kind is not None),
            {name: feature for name, feature in described.items() if '"ClassLabel"' in json.dumps(feature)},
        )

    def with_class_names(self, row: dict[str, Any]) -> dict[str, Any]:
        """Return the row with the name of each class in place of its number."""
        return row | {name: _named(row[name], feature) for name, feature in self.labelled.items() if name in row}


def _described(schema: pa.Schema) -> dict[str, Any]:
    try:
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    except (TypeError, LookupError, ValueError, RecursionError):
        return {}


def _element(feature: Any) -> Any:
    """Return the description of a list's elements, in any version's spelling; of anything else, its own."""
    while True:
        if isinstance(feature, list) and feature:
            feature = feature[0]
        elif isinstance(feature, dict) and feature.get("_type") in ("List", "LargeList", "Sequence"):
            feature = feature.get("feature")
        else:
            return feature


def _kind(feature: Any) -> Kind | None:
    feature = _element(feature)
    return _KINDS.get(str(feature.get("_type"))) if isinstance(feature, dict) else None


def _named(value: Any, feature: Any) -> Any:
    """A number that names no class, as -1 does in a test split, becomes null."""
    feature = _element(feature)
    if not isinstance(feature, dict):
        return value
    if isinstance(value, list):
        return [_named(item, feature) for item in value]
    if isinstance(value, dict):
        return {key: _named(item, feature.get(key)) for key, item in value.items()}
    if type(value) is int and feature.get("_type") == "ClassLabel" and isinstance(names := feature.get("names"), list):
        return names[value] if 0 <= value < len(names) else None
    return value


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
