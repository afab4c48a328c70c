"""A row remembers which of its fields were used. The functions here read values as people spell them."""

import math
from typing import Any

from mmprep import jsonvalues
from mmprep.codes import Reason
from mmprep.errors import RowError

MAX_NESTING = 100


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
    shown = jsonvalues.dumps(value)
    return RowError(Reason.BAD_FIELD, f'"{name}" is {shown if len(shown) <= 40 else kind_of(value)}. Make it {wanted}.')


def as_text(value: Any, name: str) -> str:
    """Return text as it is, and a number (an answer such as 4) as JSON spells it."""
    if isinstance(value, str):
        return value
    if isinstance(value, int | float) and value == value:
        return jsonvalues.dumps(value)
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
        parsed = jsonvalues.loads(value)
        jsonvalues.dumps(parsed).encode()
    except (ValueError, RecursionError):
        raise bad_field(name, value, wanted) from None
    if is_too_deep(parsed):
        raise bad_field(name, value, wanted)
    return parsed


def without_nulls(value: Any) -> Any:
    """Drop the null keys that a round trip through Arrow adds to nested objects."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


class Row:
    """`renames` maps our name for a field to the row's name for it. A null field counts as absent."""

    def __init__(self, values: dict[str, Any], renames: dict[str, str]) -> None:
        self.values = values
        self.renames = renames
        self._used: set[str] = set()

    def _own_name(self, name: str) -> str | None:
        theirs = self.renames.get(name)
        if theirs is not None and theirs in self.values:
            return theirs
        return None if name in self.renames.values() else name

    def peek(self, *names: str) -> Any:
        for name in names:
            if (value := self.values.get(self._own_name(name))) is not None:  # type: ignore[arg-type]
                return value
        return None

    def take(self, *names: str) -> Any:
        """Return the first of these fields that the row has, and keep it out of the extras."""
        found = None
        for name in names:
            own = self._own_name(name)
            if own in self.values and (found is None or self.values[own] is None):
                self._used.add(own)
                found = self.values[own] if found is None else found
        return found

    def nested(self, path: str) -> Any:
        """Return a field by its name, or by a dotted path into nested objects."""
        if path in self.values:
            return self.values[path]
        value: Any = self.values
        for name in path.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        return value

    def extras(self) -> dict[str, Any]:
        return {key: value for key, value in self.values.items() if key not in self._used}


def row_id(row: Row) -> str | None:
    """Return the row's own id as text, if it has one."""
    value = row.take("id")
    return value if value is None or isinstance(value, str) else jsonvalues.dumps(value)


def row_group(row: Row, field: str | None) -> str:
    """Return the value of the field that `bucket.group_by` names."""
    if field is None:
        return ""
    value = row.nested(field)
    if isinstance(value, str) and value.strip():
        return value
    if value is None:
        fault = "null" if field in row.values else "missing"
    else:
        fault = "empty" if isinstance(value, str) else f"{kind_of(value)}, not a string"
    raise RowError(
        Reason.BAD_GROUP, f'bucket.group_by needs the field "{field}", which is {fault}. Give it a text value.'
    )
