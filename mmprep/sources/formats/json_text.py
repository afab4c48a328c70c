"""The inputs for JSON and for JSONL share this: they only find where each row's text begins and ends."""

import json
import re
from abc import abstractmethod
from collections.abc import Iterator

from mmprep.common.hashing import checksum, key_of
from mmprep.rows.records import TextRecord
from mmprep.sources.formats.base import Input, OpenManifest, Place, Slice
from mmprep.sources.formats.marked_text import in_slices

RowText = tuple[int, str, int, bool]  # its line, its text, its offset, and whether it stands in an array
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
    def row_texts(self, manifest: OpenManifest) -> Iterator[RowText]:
        """Yield the rows from the manifest's `start` on."""

    def slices(self, manifest: OpenManifest, max_rows: int) -> Iterator[Slice]:
        for rows, size in in_slices(self.row_texts(manifest), max_rows, lambda row: len(row[1])):
            lines, texts = [row[0] for row in rows], [row[1] for row in rows]
            digest = key_of(lines, checksum("\n".join(texts).encode(errors="surrogatepass")))
            line, _, offset, is_in_array = rows[0]
            yield Slice(len(rows), size, digest, (lines, texts), Place(offset, line, is_in_array))

    def read(self, content: tuple[list[int], list[str]]) -> Iterator[TextRecord]:
        return map(TextRecord, *content)
