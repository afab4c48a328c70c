"""These are the dialects of conversations. The first that recognises a row reads it."""

from importlib import import_module
from typing import Any

from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.rows.dialects import clips, speech
from mmprep.rows.dialects.unknown import DOCUMENT_FIX, unknown_shape
from mmprep.rows.row import Row
from mmprep.rows.turns import DraftTurn

DIALECT_NAMES = (
    "chat",
    "alpaca",
    "problem",
    "cauldron",
    "named",  # It guesses from the words of keys, so it stays last.
)
DIALECTS = tuple(import_module(f"mmprep.rows.dialects.{name}") for name in DIALECT_NAMES)


def read_turns(row: Row) -> tuple[list[DraftTurn], Any, bool]:
    """Return the row's turns, its ground truth if it has one apart from them, and whether its dialect has no tags."""
    for dialect in DIALECTS:
        if dialect.recognises(row):
            turns, answer = dialect.read(row)
            return turns, answer, getattr(dialect, "IS_UNTAGGED", False)
    if row.peek(speech.SHAPES[0][0]) is not None:
        raise RowError(Reason.UNKNOWN_SHAPE, 'it is a speech row, which needs task = "asr". Use --recipe whisper.')
    if row.peek("video") is not None and row.peek("caption", *clips.WINDOW_FIELDS) is not None:
        raise RowError(Reason.UNKNOWN_SHAPE, 'it is a captioned video, which needs task = "clips". Use --recipe clips.')
    if isinstance(row.peek("text"), str) and len(row.values) == 1 + ("id" in row.values):
        if _is_a_table(row.peek("text")):
            fix = "Give it a first line that names its columns, and the suffix .tsv or .csv"
            raise RowError(Reason.UNKNOWN_SHAPE, f"it seems to be a table with no header. {fix}.")
        raise RowError(Reason.UNKNOWN_SHAPE, f"it is plain text. {DOCUMENT_FIX}", {"task": "pretrain"})
    raise unknown_shape(row, [shape for dialect in DIALECTS for shape in dialect.SHAPES])


def _is_a_table(text: str) -> bool:
    lines = text[:10_000].strip().splitlines()[:5]
    return len(lines) > 1 and any(all(delimiter in line for line in lines) for delimiter in "\t|")
