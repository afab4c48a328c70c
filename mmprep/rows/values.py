"""Single values are read as people write them: as JSON, as Python does, or as the text of a CSV cell."""

import ast
import math
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mmprep.codes import Reason
from mmprep.common import json_values
from mmprep.errors import RowError

MAX_NESTING = 100
_LONGEST_LITERAL = 100_000
_DECIMAL_COMMA = re.compile(r"\s*-?\d+,\d+\s*")
_MAY_BE_THOUSANDS = re.compile(r"\s*-?[1-9]\d{0,2},\d{3}\s*")


def is_too_deep(value: Any) -> bool:
    """Say whether lists and objects are nested more than `MAX_NESTING` levels deep."""
    depth, level = 0, [value]
    while level and depth <= MAX_NESTING:
        depth += 1
        children = (child for node in level for child in _children(node))
        level = [child for child in children if isinstance(child, dict | list)]
    return depth > MAX_NESTING


def _children(node: Any) -> Any:
    return node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()


def kind_of(value: Any) -> str:
    names = {dict: "an object", list: "a list", str: "text", bool: "true or false", type(None): "null"}
    return names.get(type(value), "a number" if isinstance(value, int | float) else type(value).__name__)


def bad_field(name: str, value: Any, wanted: str) -> RowError:
    shown = json_values.dumps(value)
    return RowError(Reason.BAD_FIELD, f'"{name}" is {shown if len(shown) <= 40 else kind_of(value)}. Make it {wanted}.')


def as_text(value: Any, name: str) -> str:
    """Return text as it is, and a number (an answer such as 4) as JSON spells it."""
    if isinstance(value, str):
        return value
    if isinstance(value, int | float) and value == value:
        return json_values.dumps(value)
    raise bad_field(name, value, "text")


def with_decimal_point(value: Any) -> Any:
    """Return "0.25" for "0,25", as many locales' spreadsheets write it. "1,500" has two readings, and stays."""
    if isinstance(value, str) and _DECIMAL_COMMA.fullmatch(value) and not _MAY_BE_THOUSANDS.fullmatch(value):
        return value.replace(",", ".")
    return value


def as_number(value: Any, name: str, *, least: float = 0.0, whole: bool = False) -> Any:
    """Return the number, also from text such as "2.0"; None for null or empty text."""
    if value is None or (isinstance(value, str) and not value.strip()):
        return None
    try:
        number = math.nan if isinstance(value, bool) else float(with_decimal_point(value))
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not least <= number < 2**53 or (whole and number % 1):
        bound = "above 0" if 0 < least < 1 else f"of at least {least:g}"
        raise bad_field(name, value, f"a {'whole ' if whole else ''}number {bound}")
    return int(number) if whole else number


def as_json(value: Any, name: str, wanted: str) -> Any:
    """Return `value`, parsed first if it is JSON inside a string."""
    if not isinstance(value, str):
        return value
    try:
        parsed = json_values.loads(value)
        json_values.dumps(parsed).encode()
    except (ValueError, RecursionError):
        raise bad_field(name, value, wanted) from None
    if is_too_deep(parsed):
        raise bad_field(name, value, wanted)
    return parsed


def as_list(value: Any) -> list[Any] | None:
    """Return a list, also from text that spells one as JSON or as Python does; None for anything else."""
    if isinstance(value, str) and value.startswith("["):
        for parse in (json_values.loads, _python_literal):
            with suppress(RowError, ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                parsed = as_json(json_values.dumps(parse(value)), "", "")
                return parsed if isinstance(parsed, list) else None
    return value if isinstance(value, list) else None


def _python_literal(text: str) -> Any:
    """This is how pandas writes a list into a cell. Nothing in it is run."""
    with warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(text) if len(text) < _LONGEST_LITERAL else None


def without_nulls(value: Any) -> Any:
    """Drop the null keys that a round trip through Arrow adds to nested objects."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def as_flag(value: Any) -> bool | None:
    """Return true or false, also from that word as text; None for anything else."""
    if isinstance(value, str):
        return {"true": True, "false": False}.get(value.strip().lower())
    return value if isinstance(value, bool) else None


def as_flags(value: Any) -> list[bool] | None:
    """Return a list of 0 and 1, or of false and true, as flags; None for any other value."""
    items = as_list(value)
    if not items or not all(as_flag(item) is not None or item in (0, 1) for item in items):
        return None
    return [bool(item) if as_flag(item) is None else bool(as_flag(item)) for item in items]


_LIST_OR_OBJECT = re.compile(r"\s*(\[.*\]|\{.*\})\s*", re.DOTALL)
_TURNS = re.compile(r"\s*\[\s*\{\s*['\"](role|content|from|value|type)['\"].*\]\s*", re.DOTALL)
_TEXTS = re.compile(r"\s*\[\s*['\"].*['\"]\s*\]\s*", re.DOTALL)
_NUMBER = re.compile(r"\s*-?(\d{1,15}|\d{0,15}\.\d+)(?P<exponent>[eE]-\d\d?)?\s*")
# Our name for a field → how a cell looks when it holds JSON, and not the field's own text.
_JSON_CELLS = {
    **dict.fromkeys(("image", "images", "video", "videos", "audio", "audios", "preprocessed_video"), _LIST_OR_OBJECT),
    **dict.fromkeys(("messages", "conversations", "texts", "reward_model"), _LIST_OR_OBJECT),
    **dict.fromkeys(("prompt", "completion"), _TURNS),
    "caption": _TEXTS,
}


class Cells(dict[str, Any]):
    """These are the fields of a row of a CSV file. Every cell is text, also one that stands for a list or a number."""

    columns: tuple[str, ...] = ()  # also those whose cells are empty

    def key_for(self, name: str) -> str:
        """Return the key that a recipe means by a name, which may be the header in another spelling."""
        return name if name in self else next((key for key in self if folded(key) == folded(name)), name)


def folded(header: str) -> str:
    """Return what "File Name", "fileName" and "file_name" have in common."""
    return re.sub(r"[\s_-]", "", header.lower())


def with_json_read(cells: Cells, renames: Mapping[str, str | tuple[str, ...]]) -> dict[str, Any]:
    """Return the fields, with lists and objects in place of the cells that hold them. Raise `RowError` for bad JSON."""
    names = {key: key for key in cells}
    for ours, theirs in renames.items():
        names |= {key: ours for key in ((theirs,) if isinstance(theirs, str) else theirs) if key in cells}
    values = dict(cells)
    for key, name in names.items():
        if name in _JSON_CELLS and isinstance(cells[key], str) and _JSON_CELLS[name].fullmatch(cells[key]):
            values[key] = as_json(cells[key], key, "valid JSON, with double quotes, as json.dumps writes it")
    return values


def as_typed(cell: Any) -> Any:
    """Return the number that a cell spells, or else the cell."""
    if isinstance(cell, str) and (number := _NUMBER.fullmatch(with_decimal_point(cell))):
        return float(number[0]) if "." in number[0] or number["exponent"] else int(number[0])
    return cell
