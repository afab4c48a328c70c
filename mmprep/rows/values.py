"""These functions read single values as people spell them."""

import ast
import math
import warnings
from contextlib import suppress
from typing import Any

from mmprep.codes import Reason
from mmprep.common import json_values
from mmprep.errors import RowError

MAX_NESTING = 100
_LONGEST_LITERAL = 100_000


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


def as_number(value: Any, name: str, *, least: float = 0.0, whole: bool = False) -> Any:
    """Return the number, also from text such as "2.0"; None for null or empty text."""
    if value is None or (isinstance(value, str) and not value.strip()):
        return None
    try:
        number = math.nan if isinstance(value, bool) else float(value)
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
