"""`split.validation` holds out the rows whose split point, a number from 0 to 1, is below it.

A row's point follows from its first media file, or else from its first question. Nothing that a task, a model or a
template does to the row has a part in it, so what one build holds out, no other trains on.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import replace

from mmprep.common.arrays import constant, offsets_of, to_numpy, windows
from mmprep.common.hashing import unit_interval
from mmprep.errors import RowError
from mmprep.io.content import SPLIT_BYTES
from mmprep.pipeline.stages.bucket_duplicates import contents_as_videos
from mmprep.pipeline.work.context import Context
from mmprep.pipeline.work.plans import Files
from mmprep.pipeline.work.rows import Rows
from mmprep.rows import pairs
from mmprep.rows.dialects.registry import DIALECTS, read_turns
from mmprep.rows.parsed import Document, ParsedRow
from mmprep.rows.records import Record, ValueRecord
from mmprep.rows.row import Renames, Row
from mmprep.rows.settings import ParseSettings
from mmprep.tasks.parsing import parse_record

_WINDOW = 50_000
_QUESTION_FIELDS = ("messages", "conversations", "instruction", "query", "prompt", "problem", "question")


@dataclass(frozen=True)
class Sides:
    """Each array has a value for each row."""

    is_held_out: np.ndarray  # by its source, or by `split.validation`
    first_file: np.ndarray  # the one that its split point follows from, or -1


def sides_of(context: Context, rows: Rows, files: Files) -> Sides:
    first_file = constant(-1, len(rows))
    if not (share := context.recipe.split.validation):
        return Sides(rows.is_validation, first_file)
    is_below = np.empty(len(rows), bool)
    for number, fragment in enumerate(rows.table):
        is_below[rows.table.span(number)] = to_numpy(fragment["split_point"].fill_null(np.inf)) < share
    if len(files.file_of_ref):
        first_file = _first_files(rows, files)
        has_file = first_file >= 0
        is_below[has_file] = _file_points(context, files, first_file[has_file]) < share
    return Sides(rows.is_validation | is_below, first_file)


def _first_files(rows: Rows, files: Files) -> np.ndarray:
    ref_counts, is_unusable = rows.table.column("file_refs"), files.table.is_set("reason")
    with_media, first_file = np.flatnonzero(ref_counts), np.full(len(rows), -1)
    first_refs = offsets_of(ref_counts)[with_media]
    # Saved frames go where the video goes that they were taken from, if that is at hand.
    videos = files.file_of_ref[first_refs + rows.table.column("split_ref")[with_media]]
    found = np.where(is_unusable[videos], files.file_of_ref[first_refs], videos)
    first_file[with_media] = np.where(is_unusable[found], -1, found)
    return first_file


def split_point_of(content: bytes) -> float:
    """Return the point that a file gives the rows that begin with it. Its name and its place play no part."""
    return unit_interval(content[:SPLIT_BYTES])


def _file_points(context: Context, files: Files, numbers: np.ndarray) -> np.ndarray:
    distinct, places = np.unique(numbers, return_inverse=True)
    points = np.empty(len(distinct))
    for window in windows(len(distinct), _WINDOW):
        points[window] = list(map(split_point_of, contents_as_videos(context, files, distinct[window])))
    return points[places]


# What follows runs in a worker.


def text_split_point(written: Record, transformed: Record, fields: Renames, parsed: ParsedRow[Any]) -> float:
    """Return the point of a row that has no media.

    A question that the row has as it is written comes first, since another build may transform or map it otherwise.
    """
    other_fields = {ours: theirs for ours, theirs in fields.items() if ours not in _QUESTION_FIELDS}
    for record in [written] if transformed is written else [written, transformed]:
        for renames in [fields] if other_fields == fields else [other_fields, fields]:
            with suppress(RowError):
                row = Row(record.fields(), renames, is_from_table=isinstance(record, ValueRecord))
                if question := _first_question(row):
                    return unit_interval(Document([question]))  # A document with the same text has the same point.
    return unit_interval(parsed.content)


def video_behind_frames(record: Record, settings: ParseSettings, parsed: ParsedRow[Any]) -> ParsedRow[Any] | None:
    """Return a row that begins with saved frames with only their video, whatever `video.preprocessed` says."""
    if parsed.media[0].sources[0].kind != "tensor":
        return None
    with suppress(RowError):
        first = parse_record(record, replace(settings, preprocessed="prefer")).media[0]
        if first.has_video_behind_saved_frames:
            return ParsedRow(parsed.content, [replace(first, sources=first.sources[1:2])])
    return None


def _first_question(row: Row) -> str:
    """Return the text of the first user turn, or nothing if the row is no conversation and no pair of them.

    Later turns and the answers do not count. So all answers to a question, and all that follows them, are on one side.
    """
    if any(dialect.recognises(row) for dialect in DIALECTS):
        turns = read_turns(row)[0]
    elif row.peek(*pairs.FIELD_NAMES) is not None:
        turns = pairs.read_sides(row)[0]
    else:
        return ""
    questions = (turn.text.strip() for turn in turns if turn.role == "user")
    return next(filter(None, questions), "")
