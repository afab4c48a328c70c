"""A row that fits no dialect is rejected with the nearest shape, and a way to map its fields."""

import difflib
from typing import Any

from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.manifest.row import Row


def unknown_shape(row: Row, shapes: list[tuple[str, ...]]) -> RowError:
    found = [key for key, value in row.values.items() if value is not None][:20]
    if len(found) <= 3 and (key := next((key for key in found if _holds_rows(row.values[key], shapes)), None)):
        return RowError(Reason.UNKNOWN_SHAPE, f'its field "{key[:50]}" holds the rows. Save that list alone.')

    def likeness(ours: str, theirs: str) -> float:
        return difflib.SequenceMatcher(None, ours, theirs[:50].lower()).ratio() ** 3

    nearest = max(shapes, key=lambda shape: sum(max((likeness(k, f) for f in found), default=0) for k in shape))
    theirs = max((key for key in found if key not in nearest), key=lambda f: likeness(nearest[0], f), default="NAME")
    return RowError(
        Reason.UNKNOWN_SHAPE,
        f"the keys {[key[:50] for key in found]} fit no known shape. The nearest is {list(nearest)}. "
        f"Rename the field, or map it: --set fields.{nearest[0]}={theirs[:50]}",
    )


def _holds_rows(value: Any, shapes: list[tuple[str, ...]]) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and any(shape[0] in first for shape in shapes)
