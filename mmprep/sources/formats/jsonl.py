"""JSONL has one row to a line."""

from collections.abc import Iterator

from mmprep.errors import UsageError
from mmprep.rows import records
from mmprep.sources.formats.base import Bookmark, OpenManifest, Slice
from mmprep.sources.formats.json_text import BLOCK_CHARACTERS, JsonText
from mmprep.sources.formats.marked_text import MARK_CHARACTERS, MarkedText
from mmprep.sources.formats.signatures import foreign_format

_AROUND_A_ROW = " \t\r\n\ufeff\x1a"  # Files that were joined have a BOM, or DOS's end mark, in the middle.


class JsonLines(JsonText):
    suffixes = (".jsonl", ".ndjson")

    def recognises(self, manifest: OpenManifest) -> bool:
        return True  # The first line may be the broken one, so JSONL takes whatever no other input does.

    def slices(self, manifest: OpenManifest, max_rows: int) -> Iterator[Slice]:
        if what := foreign_format(manifest):
            raise UsageError(f"{manifest.location}: {what}")
        return super().slices(manifest, max_rows)

    def row_texts(self, text: MarkedText, location: str, start: Bookmark | None) -> Iterator[tuple[int, str]]:
        readline, number, unmarked = text.stream.readline, start.number if start else 0, 0
        text.mark(Bookmark(text.position(), number))
        while line := readline(records.MAX_ROW_CHARACTERS + 1):
            number += 1
            unmarked += len(line)
            if len(line) > records.MAX_ROW_CHARACTERS:
                while line and not line.endswith("\n"):
                    line = readline(BLOCK_CHARACTERS)
                yield number, records.TOO_LONG
            elif row := line.strip(_AROUND_A_ROW):
                yield number, row
            if unmarked > MARK_CHARACTERS:
                text.mark(Bookmark(text.position(), number))
                unmarked = 0


JSONL = JsonLines()
