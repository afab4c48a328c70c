"""A JSON file holds an array of rows, or indented rows one after another.

It may also be one object that holds the rows: in a list under a key such as "data", or keyed by their ids.
"""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import IO, Any

from mmprep.errors import BuildError
from mmprep.rows.key_words import key_words, words
from mmprep.rows.media_values import media_in
from mmprep.rows.records import MAX_ROW_CHARACTERS
from mmprep.rows.turns import ROLES, is_turns
from mmprep.sources.formats.base import OpenManifest, Place
from mmprep.sources.formats.jsonl import JsonText, RowText
from mmprep.sources.formats.text import BLOCK_CHARACTERS, open_text, opening_text, utf8_length

_SPACE = re.compile(r"[ \t\r\n\ufeff]*")
_INDENTED_OBJECT = re.compile(r"\{\s*\n\s+\"")
_MOST_KEYS_OF_A_TURN = 4  # A table of single messages has ids and more beside them.
_OPENS_A_LONG_ROW = re.compile(r'\[\s*("|\{\s*"(role|from|content|value)")')


class JsonArray(JsonText):
    suffixes = (".json",)

    def recognises(self, manifest: OpenManifest) -> bool:
        start = opening_text(manifest)
        is_named_jsonl = manifest.location.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson"))
        if is_named_jsonl and _OPENS_A_LONG_ROW.match(start) and "\n" not in start.rstrip():
            return False  # The end of its first line is out of sight.
        return _is_array(start) or bool(_INDENTED_OBJECT.match(start))

    def row_texts(self, manifest: OpenManifest) -> Iterator[RowText]:
        with open_text(manifest, manifest.start) as text:
            yield from _JsonValues(text, manifest.location, manifest.start or Place(0, 1)).rows()


JSON = JsonArray()


def _is_array(start: str) -> bool:
    """Tell a JSON array from a JSONL file whose first line is a list, or by mistake a line of a log."""
    first, _, rest = start.partition("\n")
    first = first.rstrip()
    is_closed = first.endswith("]") or ("]" in first and "{" not in first and not first.endswith(","))
    return start.startswith("[") and not (is_closed and rest.lstrip().startswith(("{", "[")))


class _JsonValues:
    """This finds the elements of a JSON array, or indented objects one after another.

    The standard library's scanner runs over a sliding window. Unlike a streaming parser it takes the NaN that
    Python writes, and gives each row's text as it stands.
    """

    def __init__(self, text: IO[str], path: str, start: Place) -> None:
        self._text, self._path, self._start = text, path, start
        self._window, self._at, self._lines_before, self._number = "", 0, 0, start.line - 1
        self._scan = json.JSONDecoder().raw_decode
        self._counted, self._offset = 0, start.offset  # a place in the window, and its offset in the file

    def rows(self) -> Iterator[RowText]:
        if self._start.is_in_array:
            yield from self._rest_of_array()
        while mark := self._peek():
            if mark == "[" and not self._opens_a_conversation():
                self._at += 1
                yield from self._rest_of_array()
            else:
                yield self._value(is_in_array=False)

    def _opens_a_conversation(self) -> bool:
        """Say whether the array at hand is one row, a bare list of turns, and not an array of rows."""
        try:
            first, _ = self._scan(self._window, _SPACE.match(self._window, self._at + 1).end())  # type: ignore[union-attr]
        except (RecursionError, ValueError):
            return False
        if not isinstance(first, dict) or len(first) > _MOST_KEYS_OF_A_TURN:
            return False
        return str(first.get("role", first.get("from"))).lower() in ROLES and not first.keys().isdisjoint(
            ("content", "value")
        )

    def _rest_of_array(self) -> Iterator[RowText]:
        while self._peek() != "]":
            yield self._value(is_in_array=True)
            if self._peek() == ",":
                self._at += 1
            elif self._peek() != "]":
                raise self._broken("a comma or the closing ] is missing", self._at)
        self._at += 1

    def _more(self) -> bool:
        block = self._text.read(max(BLOCK_CHARACTERS, len(self._window) - self._at))
        if block:
            self._count_bytes()
            self._lines_before += self._window.count("\n", 0, self._at)
            self._window, self._at, self._counted = self._window[self._at :] + block, 0, 0
        return bool(block)

    def _count_bytes(self) -> None:
        """Bring `_offset` up to where the scan stands."""
        self._offset += utf8_length(self._window[self._counted : self._at])
        self._counted = self._at

    def _peek(self) -> str:
        while True:
            self._at = _SPACE.match(self._window, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._window) or not self._more():
                return self._window[self._at : self._at + 1]

    def _value(self, *, is_in_array: bool) -> RowText:
        self._count_bytes()
        while True:
            try:
                _, end = self._scan(self._window, self._at)
                if end < len(self._window) or not self._more():
                    break
            except json.JSONDecodeError as error:
                ran_out = error.pos > len(self._window) - 16 or error.msg.startswith("Unterminated string")
                if len(self._window) - self._at > MAX_ROW_CHARACTERS:
                    raise self._broken(f"a row is over {MAX_ROW_CHARACTERS >> 20} MiB", self._at) from error
                if not (ran_out and self._more()):
                    raise self._broken("the file ends early" if ran_out else error.msg, error.pos) from error
            except (RecursionError, ValueError) as error:
                raise self._broken("a row is nested too deeply, or a number is too long", self._at) from error
        row, self._at = self._window[self._at : end], end
        self._number += 1
        return self._number, row.replace("\r\n", "\n").replace("\r", "\n"), self._offset, is_in_array

    def _broken(self, cause: str, position: int) -> BuildError:
        line = self._lines_before + self._window.count("\n", 0, position) + 1
        return BuildError(
            f"{self._path}:{line}: not valid JSON after row {self._number:,} ({cause}). Fix the file there: "
            "in a JSON array the rows after a fault cannot be found. In JSONL a fault costs only its line."
        )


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
