"""A row that fits no dialect is rejected with what it seems to be, or else with the nearest shape."""

import difflib
from typing import Any

from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.rows.captions import CAPTION_KEYS
from mmprep.rows.media_values import media_in
from mmprep.rows.row import Row

DOCUMENT_FIX = 'To train on all of it as a document, use task = "pretrain".'


def unknown_shape(row: Row, shapes: list[tuple[str, ...]]) -> RowError:
    """Return the reject. A mapping is suggested later, and only one that is seen to work."""
    values = {key: value for key, value in row.values.items() if value is not None}
    if len(values) <= 3 and (key := next((key for key in values if _holds_rows(values[key], shapes)), None)):
        shares_media = any(media_in(other, value) for other, value in values.items() if other != key)
        fix = "Write a row for each with the media, as --transform can" if shares_media else "Save that list alone"
        return RowError(Reason.UNKNOWN_SHAPE, f'its field "{key[:50]}" holds the rows. {fix}.')
    if _is_keyed_by_id(list(values.values())):
        cause = f"it is one JSON object of {len(values):,} entries keyed by id, such as {next(iter(values))[:50]!r}"
        return RowError(Reason.UNKNOWN_SHAPE, f"{cause}. Write each entry as a row of its own, with its id as a field.")
    if values.keys() >= {"sources", "sampling_rate"} or values.keys() >= {"recording_id", "start", "duration"}:
        cause = "it is a recording or a supervision of Lhotse's, and only cuts have both audio and text"
        return RowError(Reason.UNKNOWN_SHAPE, f"{cause}. Join them with CutSet.from_manifests, and pack the cuts.")
    found = [key[:50] for key in values][:20]

    def likeness(shape: tuple[str, ...]) -> float:
        ratios = ([difflib.SequenceMatcher(None, ours, key.lower()).ratio() for key in found] for ours in shape)
        return sum(max(own, default=0) ** 3 for own in ratios)

    nearest = list(max(shapes, key=likeness))
    fix = "Rename its fields, or reshape it with --transform."
    has_media = any(media_in(key, value) for key, value in values.items())
    if has_media and values.keys().isdisjoint(CAPTION_KEYS):
        fix = 'Rename its fields; or if its caption is empty or missing, add one as "text".'
    cause = f"the keys {found} fit no known shape. The nearest is {nearest}. {fix}"
    if isinstance(values.get("text"), str):
        return RowError(Reason.UNKNOWN_SHAPE, f"{cause} {DOCUMENT_FIX}", None if has_media else {"task": "pretrain"})
    return RowError(Reason.UNKNOWN_SHAPE, cause)


def _holds_rows(value: Any, shapes: list[tuple[str, ...]]) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and any(shape[0] in first for shape in shapes)


def _is_keyed_by_id(values: list[Any]) -> bool:
    """Say whether every value is an object, or a list of them, and all have a key in common."""
    objects = [value[0] if isinstance(value, list) and value else value for value in values[:100]]
    if not objects or not all(isinstance(each, dict) for each in objects):
        return False
    is_one_conversation = len(values) == 1 and isinstance(values[0], list)
    return not is_one_conversation and bool(set.intersection(*map(set, objects)))
