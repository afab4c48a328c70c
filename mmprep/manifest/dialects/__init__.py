"""The row shapes that are read. A dialect is a module with `SHAPES`, the sets of keys it knows, and `read`."""

import difflib
from typing import Any

from mmprep.errors import RowError
from mmprep.manifest.dialects import alpaca, chat, clips, problem, speech
from mmprep.manifest.row import Row
from mmprep.manifest.turns import DraftTurn

DIALECTS = (chat, alpaca, problem)


def read_turns(row: Row) -> tuple[list[DraftTurn], Any]:
    """Return the row's turns, and its ground truth if it has one apart from them."""
    for dialect in DIALECTS:
        if any(row.peek(shape[0]) is not None for shape in dialect.SHAPES):
            return dialect.read(row)
    if row.peek(speech.SHAPES[0][0]) is not None:
        raise RowError("unknown_shape", 'it is a speech row, which needs task = "asr". Use --recipe whisper.')
    if row.peek("video") is not None and row.peek(*clips.CAPTION_KEYS) is not None:
        raise RowError("unknown_shape", 'it is a captioned video, which needs task = "clips". Use --recipe clips.')
    raise unknown_shape(row, [shape for dialect in DIALECTS for shape in dialect.SHAPES])


def unknown_shape(row: Row, shapes: list[tuple[str, ...]]) -> RowError:
    found = [key for key, value in row.values.items() if value is not None][:20]

    def likeness(ours: str, theirs: str) -> float:
        return difflib.SequenceMatcher(None, ours, theirs[:50].lower()).ratio() ** 3

    nearest = max(shapes, key=lambda shape: sum(max((likeness(k, f) for f in found), default=0) for k in shape))
    theirs = max((key for key in found if key not in nearest), key=lambda f: likeness(nearest[0], f), default="NAME")
    return RowError(
        "unknown_shape",
        f"the keys {[key[:50] for key in found]} fit no known shape. The nearest is {list(nearest)}. "
        f"Rename the field, or map it: --set fields.{nearest[0]}={theirs[:50]}",
    )
