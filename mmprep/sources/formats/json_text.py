"""The inputs for JSON and for JSONL share this: they only find where each row's text begins and ends."""

import json
import re
from abc import abstractmethod
from collections.abc import Iterator
from itertools import dropwhile

from mmprep.common.hashing import checksum, key_of
from mmprep.rows.records import TextRecord
from mmprep.sources.formats.base import SLICE_BYTES, Bookmark, Input, OpenManifest, Place, Slice
from mmprep.sources.formats.marked_text import MarkedText

BLOCK_CHARACTERS = 1 << 20
_JSON_START = re.compile(r'[\s\[]*(\{\s*(["\'}]|$)|\[\s*("|\]\s*$|$))')


def opening_text(manifest: OpenManifest) -> str:
    """Return the text that the manifest starts with, after any white space."""
    return manifest.head.decode(json.detect_encoding(manifest.head), "ignore").lstrip()


def starts_like_json(start: str) -> bool:
    """Say whether a text opens with JSON's rows, and not just with a bracket, as "[Draft] Foxes" does."""
    return _JSON_START.match(start[:1000]) is not None


class JsonText(Input):
    """A slice's content is its rows' lines and their text."""

    gives_places = True

    @abstractmethod
    def row_texts(self, text: MarkedText, location: str, start: Bookmark | None) -> Iterator[tuple[int, str]]:
        """Yield each row's line and its text. `text` stands at `start`, or else at the start of the file."""

    def slices(self, manifest: OpenManifest, max_rows: int) -> Iterator[Slice]:
        text = MarkedText(manifest)
        return _slices(self.row_texts(text, manifest.location, None), text, max_rows)

    def slices_from(self, manifest: OpenManifest, place: Place, max_rows: int) -> Iterator[Slice]:
        text = MarkedText(manifest)
        text.go_to(place.bookmark)
        rows = self.row_texts(text, manifest.location, place.bookmark)
        return _slices(dropwhile(lambda row: row[0] < place.line, rows), text, max_rows)

    def read(self, content: tuple[list[int], list[str]]) -> Iterator[TextRecord]:
        return map(TextRecord, *content)


def _slices(rows: Iterator[tuple[int, str]], source: MarkedText, max_rows: int) -> Iterator[Slice]:
    lines: list[int] = []
    texts: list[str] = []
    size = 0
    for line, text in rows:
        lines.append(line)
        texts.append(text)
        size += len(text)
        if len(lines) == max_rows or size > SLICE_BYTES:
            yield _slice(lines, texts, size, source)
            lines, texts, size = [], [], 0
    if lines:
        yield _slice(lines, texts, size, source)


def _slice(lines: list[int], texts: list[str], size: int, source: MarkedText) -> Slice:
    stamp = key_of(lines, checksum("\n".join(texts).encode(errors="surrogatepass")))
    return Slice(len(lines), size, stamp, (lines, texts), source.place_of(lines[0]))
