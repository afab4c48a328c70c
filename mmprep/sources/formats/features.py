"""The `datasets` library says in a table's schema which columns hold media, and what its classes are named."""

import json
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa

from mmprep.io.containers.table_values import holds_waveforms
from mmprep.io.types import Kind
from mmprep.rows.media_columns import MediaColumns

_KINDS: dict[str, Kind] = {"Image": "image", "Video": "video", "Audio": "audio"}


@dataclass(frozen=True)
class Features:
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
