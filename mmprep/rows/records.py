"""A record is one row as an input gives it: still as JSON text, or as values that a table held."""

import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import xxhash

from mmprep.codes import Reason
from mmprep.common import json_values
from mmprep.errors import RowError
from mmprep.io.types import ArchiveMember, Cell
from mmprep.rows.media_fields import MediaColumns
from mmprep.rows.values import MAX_NESTING, is_too_deep, kind_of

MAX_ROW_CHARACTERS = 256 << 20
TOO_LONG = ""  # This stands in for the text of a row that is over the limit.


@dataclass(frozen=True)
class TextRecord:
    """A row of a JSON file is parsed only when its fields are asked for, so that a broken one costs only itself."""

    line: int
    text: str

    def fields(self) -> dict[str, Any]:
        """Return the row's fields, or raise `RowError`. A bare list of turns is a conversation."""
        value = self.json_value()
        if isinstance(value, dict):
            return value
        if isinstance(value, list) and value and all(isinstance(turn, dict) for turn in value):
            return {"messages": value}
        fix = "Write each row as a JSON object or as a list of turns, or convert it with --transform"
        raise RowError(Reason.UNKNOWN_SHAPE, f"the row is {kind_of(value)}. {fix}.")

    def json_value(self) -> Any:
        if self.text == TOO_LONG:
            raise _too_long()
        return _checked(_parsed(self.text), self.text)


@dataclass(frozen=True)
class ArchiveRecord(TextRecord):
    """A row of a tar names its media, which is not read with it."""

    members: dict[str, ArchiveMember] = field(default_factory=dict)  # the members, by the paths that stand for them


@dataclass(frozen=True)
class ValueRecord:
    """A row of a table holds Python values, and inline media as bytes."""

    line: int
    values: dict[str, Any]
    # The container and the address of each value of bytes that can be read again in place, by that value's `id`.
    addresses: dict[int, tuple[bytes, Cell]] = field(default_factory=dict)
    media_columns: MediaColumns = ()  # those that the table says hold media

    @cached_property
    def text(self) -> str:
        """The row as JSON serves only to recognise it in a later build, and to show it if it is rejected."""
        return json_values.dumps(self.values)

    def fields(self) -> dict[str, Any]:
        """Return the row's fields, or raise `RowError`."""
        return _checked(self.values, self.text)


@dataclass(frozen=True)
class BrokenRecord:
    """An input has found that this row cannot be read. `text` is what the rejects show of it."""

    line: int
    text: str
    error: RowError

    def fields(self) -> dict[str, Any]:
        raise self.error


Record = TextRecord | ValueRecord | BrokenRecord


def as_written(record: Record) -> Any:
    """Return the row as its file has it, which in JSON may be any value. Raise `RowError` if it cannot be read."""
    return record.json_value() if type(record) is TextRecord else record.fields()


def record_like(record: Record, values: dict[str, Any]) -> Record:
    """Return a record of the same kind, since a null means something in JSON and nothing in a table."""
    if isinstance(record, ValueRecord):
        return replace(record, values=values)
    return TextRecord(record.line, json_values.dumps(values))


def row_hash(text: str) -> int:
    """Return the hash that the index keeps of a record's text."""
    return xxhash.xxh3_64_intdigest(text.encode(errors="backslashreplace"))


def _too_long() -> RowError:
    return RowError(Reason.ROW_TOO_LARGE, f"the row is over {MAX_ROW_CHARACTERS >> 20} MiB. Put its media in files.")


def _too_deep() -> RowError:
    return RowError(Reason.ROW_TOO_LARGE, f"the row is nested over {MAX_NESTING} levels deep. Flatten it.")


def _not_text() -> RowError:
    return RowError(
        Reason.BAD_ENCODING, "the row holds bytes that are not UTF-8, or half a surrogate pair. Save the file as UTF-8."
    )


def _parsed(text: str) -> Any:
    try:
        return json_values.loads(text)
    except RecursionError:
        raise _too_deep() from None
    except json.JSONDecodeError as error:
        if text[: error.pos].rstrip().endswith(",") and text.startswith(("}", "]"), error.pos):
            cause = f"a comma stands before the closing {text[error.pos]} at column {error.colno}"
            raise RowError(Reason.BAD_JSON, f"not valid JSON ({cause}). Remove that comma.") from None
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise RowError(Reason.BAD_JSON, f"not valid JSON ({cause}). Write one whole JSON object a line.") from None
    except ValueError:
        raise RowError(Reason.BAD_JSON, "a number has thousands of digits. Write it as a string.") from None


def _checked(value: Any, text: str) -> Any:
    """Return a row that the later stages can store. A look at its text spares most rows the walk over their values."""
    may_be_deep = text.count("[") + text.count("{") > MAX_NESTING
    if may_be_deep and is_too_deep(value):
        raise _too_deep()
    may_hold_surrogates = not text.isascii() or "\\ud" in text or "\\uD" in text
    if may_hold_surrogates:
        try:
            json_values.dumps(value).encode()
        except UnicodeError:
            raise _not_text() from None
    return value
