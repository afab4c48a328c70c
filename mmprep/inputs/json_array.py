"""A JSON file holds an array of rows, or indented rows one after another."""

import json
import re
from collections.abc import Iterator
from typing import IO

from mmprep.errors import BuildError
from mmprep.inputs.base import OpenManifest
from mmprep.inputs.json_text import BLOCK_CHARACTERS, JsonText, opening_text
from mmprep.inputs.records import MAX_ROW_CHARACTERS

_SPACE = re.compile(r"[ \t\r\n]*")
_INDENTED_OBJECT = re.compile(r"\{\s*\n\s+\"")


class JsonArray(JsonText):
    suffixes = (".json",)

    def recognises(self, manifest: OpenManifest) -> bool:
        start = opening_text(manifest)
        return _is_array(start) or bool(_INDENTED_OBJECT.match(start))

    def row_texts(self, text: IO[str], location: str) -> Iterator[tuple[int, str]]:
        return _JsonValues(text, location).rows()


JSON = JsonArray()


def _is_array(start: str) -> bool:
    """Tell a JSON array from a JSONL file whose first line is, by mistake, a list or a line of a log."""
    first, _, rest = start.partition("\n")
    is_closed = first.rstrip().endswith("]") or ("]" in first and "{" not in first)
    return start.startswith("[") and not (is_closed and rest.lstrip().startswith(("{", "[")))


class _JsonValues:
    """This finds the elements of a JSON array, or indented objects one after another.

    The standard library's scanner runs over a sliding window. Unlike a streaming parser it takes the NaN that
    Python writes, and gives each row's text as it stands.
    """

    def __init__(self, text: IO[str], path: str) -> None:
        self._text, self._path = text, path
        self._window, self._at, self._lines_before, self._number = "", 0, 0, 0
        self._scan = json.JSONDecoder().raw_decode

    def rows(self) -> Iterator[tuple[int, str]]:
        while mark := self._peek():
            if mark != "[":
                yield self._value()
                continue
            self._at += 1
            while self._peek() != "]":
                yield self._value()
                if self._peek() == ",":
                    self._at += 1
                elif self._peek() != "]":
                    raise self._broken("a comma or the closing ] is missing", self._at)
            self._at += 1

    def _more(self) -> bool:
        block = self._text.read(max(BLOCK_CHARACTERS, len(self._window) - self._at))
        if block:
            self._lines_before += self._window.count("\n", 0, self._at)
            self._window, self._at = self._window[self._at :] + block, 0
        return bool(block)

    def _peek(self) -> str:
        while True:
            self._at = _SPACE.match(self._window, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._window) or not self._more():
                return self._window[self._at : self._at + 1]

    def _value(self) -> tuple[int, str]:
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
        return self._number, row

    def _broken(self, cause: str, position: int) -> BuildError:
        line = self._lines_before + self._window.count("\n", 0, position) + 1
        return BuildError(
            f"{self._path}:{line}: not valid JSON after row {self._number:,} ({cause}). Fix the file there: "
            "in a JSON array the rows after a fault cannot be found. In JSONL a fault costs only its line."
        )
