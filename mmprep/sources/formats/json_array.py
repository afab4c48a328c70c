"""A JSON file holds an array of rows, or indented rows one after another."""

import json
import re
from collections.abc import Iterator
from typing import IO

from mmprep.errors import BuildError
from mmprep.rows.records import MAX_ROW_CHARACTERS
from mmprep.rows.turns import ROLES
from mmprep.sources.formats.base import OpenManifest, Place
from mmprep.sources.formats.json_text import JsonText, RowText, opening_text
from mmprep.sources.formats.marked_text import BLOCK_CHARACTERS, open_text, utf8_length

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
