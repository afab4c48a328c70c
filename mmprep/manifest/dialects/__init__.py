"""The row shapes that are read. A dialect is a module with `SHAPES`, the sets of keys it knows, and `read`."""

import difflib
from typing import Any

from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.manifest.dialects import alpaca, chat, clips, problem, speech
from mmprep.manifest.row import Row
from mmprep.manifest.turns import DraftTurn

DIALECTS = (chat, alpaca, problem)


def read_turns(row: Row) -> tuple[list[DraftTurn], Any]:
    """Return the row's turns, and its ground truth if it has one apart from them."""
    fitting = [each for each in DIALECTS if any(row.peek(shape[0]) is not None for shape in each.SHAPES)]
    if fitting[:2] == [alpaca, problem] and row.peek(*alpaca.ANSWER_KEYS) is None:
        return problem.read(row)  # Its "instruction" or "query" has no answer, so it is only another field.
    if fitting:
        return fitting[0].read(row)
    if row.peek(speech.SHAPES[0][0]) is not None:
        raise RowError(Reason.UNKNOWN_SHAPE, 'it is a speech row, which needs task = "asr". Use --recipe whisper.')
    if row.peek("video") is not None and row.peek(*clips.CAPTION_KEYS) is not None:
        raise RowError(Reason.UNKNOWN_SHAPE, 'it is a captioned video, which needs task = "clips". Use --recipe clips.')
    raise unknown_shape(row, [shape for dialect in DIALECTS for shape in dialect.SHAPES])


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
