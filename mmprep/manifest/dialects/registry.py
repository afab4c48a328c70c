"""These are the dialects of conversations. The first that recognises a row reads it."""

from typing import Any

from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.manifest.dialects import alpaca, chat, clips, problem, speech
from mmprep.manifest.dialects.unknown import unknown_shape
from mmprep.manifest.row import Row
from mmprep.manifest.turns import DraftTurn

DIALECTS = (chat, alpaca, problem)


def read_turns(row: Row) -> tuple[list[DraftTurn], Any]:
    """Return the row's turns, and its ground truth if it has one apart from them."""
    for dialect in DIALECTS:
        if dialect.recognises(row):
            return dialect.read(row)
    if row.peek(speech.SHAPES[0][0]) is not None:
        raise RowError(Reason.UNKNOWN_SHAPE, 'it is a speech row, which needs task = "asr". Use --recipe whisper.')
    if row.peek("video") is not None and row.peek(*clips.CAPTION_KEYS) is not None:
        raise RowError(Reason.UNKNOWN_SHAPE, 'it is a captioned video, which needs task = "clips". Use --recipe clips.')
    raise unknown_shape(row, [shape for dialect in DIALECTS for shape in dialect.SHAPES])
