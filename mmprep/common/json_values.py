"""JSON for users' own fields, which must come back untouched: NaN, huge integers, and Parquet's other types."""

import base64
import datetime
import decimal
import json
import uuid
from collections.abc import Callable
from typing import Any

import msgspec

_TAG = "__mmprep_type__"
# `datetime` stands before `date`, which is its base class.
_TYPES: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "bytes": (bytes, lambda value: base64.b64encode(value).decode(), base64.b64decode),
    "datetime": (datetime.datetime, lambda value: value.isoformat(), datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    "timedelta": (datetime.timedelta, datetime.timedelta.total_seconds, lambda s: datetime.timedelta(seconds=s)),
    "decimal": (decimal.Decimal, str, decimal.Decimal),
    "uuid": (uuid.UUID, str, uuid.UUID),
}


def _tagged(value: Any) -> Any:
    for name, (kind, encode, _) in _TYPES.items():
        if isinstance(value, kind):
            return {_TAG: name, "value": encode(value)}
    return str(value)


def can_keep(value: Any) -> bool:
    """Say whether a single value comes back from `dumps` and `loads` as it is."""
    return value is None or isinstance(value, (str, int, float, *(kind for kind, _, _ in _TYPES.values())))


def _untagged(value: dict[str, Any]) -> Any:
    try:
        return _TYPES[value[_TAG]][2](value["value"])
    except (KeyError, TypeError, ValueError, ArithmeticError, AttributeError):
        return value


dumps = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_tagged).encode


def loads(text: str) -> Any:
    """Parse JSON, also the NaN and Infinity that Python writes. Raises `json.JSONDecodeError`."""
    if _TAG in text:
        return json.loads(text, object_hook=_untagged)
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError):
        return json.loads(text)
