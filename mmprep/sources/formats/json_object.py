"""A JSON file may be one object that holds the rows: in a list under a key such as "data", or keyed by their ids."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from mmprep.rows.key_words import key_words, words
from mmprep.rows.media_values import media_in
from mmprep.rows.turns import is_turns
from mmprep.sources.formats.base import OpenManifest
from mmprep.sources.formats.json_array import JsonArray
from mmprep.sources.formats.json_text import RowText, opening_text

_HOLDS_ROWS = words("data dataset annotation annotations instances examples rows samples items records entries train")
_OPENS_OBJECTS = re.compile(r'"([^"]{1,200})"\s*:\s*(?:\[\s*)?\{')
_MOST_SHARED_CHARACTERS = 4096  # Each row gets a copy of what stands beside the rows.


class JsonObject(JsonArray):
    """The object is parsed whole, so it has the size limit of one row, and one process cuts it."""

    gives_places = False

    def recognises(self, manifest: OpenManifest) -> bool:
        start = opening_text(manifest)
        if not manifest.location.lower().removesuffix(".gz").endswith(".json") or not start.startswith("{"):
            return False
        if any(line.startswith("{") for line in start.splitlines()[1:]):
            return False  # JSONL is often saved as .json too.
        keys = _OPENS_OBJECTS.findall(start)
        return any(key_words(key) <= _HOLDS_ROWS for key in keys) or any(map(_is_an_id, keys[:1]))

    def row_texts(self, manifest: OpenManifest) -> Iterator[RowText]:
        values = super().row_texts(manifest)
        first, second = next(values), next(values, None)
        rows = _rows_within(json.loads(first[1])) if second is None else None
        if rows is None:
            return chain([first], [second] if second else [], values)
        return ((number, json.dumps(row, ensure_ascii=False), 0, False) for number, row in enumerate(rows, 1))


JSON_OBJECT = JsonObject()


def _rows_within(whole: dict[str, Any]) -> list[dict[str, Any]] | None:
    """Return the rows that an object holds, or None if it may be a row itself."""
    if (rows := _keyed_by_id(whole)) is not None:
        return rows
    holders = [key for key in whole if key_words(key) <= _HOLDS_ROWS and isinstance(whole[key], list | dict)]
    if len(holders) != 1:
        return None
    held, shared = whole[holders[0]], {key: value for key, value in whole.items() if key != holders[0]}
    rows = _keyed_by_id(held) if isinstance(held, dict) else held
    if not rows or is_turns(rows) or not all(isinstance(row, dict) for row in rows):
        return None
    names_media = any(media_in(key, value) for key, value in shared.items())
    if names_media or len(json.dumps(shared)) > _MOST_SHARED_CHARACTERS:
        return None
    return [shared | row for row in rows]


def _keyed_by_id(whole: dict[str, Any]) -> list[dict[str, Any]] | None:
    if len(whole) < 2 or not all(isinstance(row, dict) for row in whole.values()) or is_turns(list(whole.values())):
        return None
    if 2 * sum(map(_is_an_id, whole)) <= len(whole):
        return None
    return [{"id": key} | row for key, row in whole.items()]


def _is_an_id(key: str) -> bool:
    """Its digits tell an id from the fields of a row such as {"chosen": {…}, "rejected": {…}}."""
    return any(map(str.isdigit, key))
