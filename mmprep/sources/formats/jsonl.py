"""JSONL has one row to a line."""

from collections.abc import Iterator

from mmprep.errors import UsageError
from mmprep.rows import records
from mmprep.sources.formats.base import OpenManifest, Slice
from mmprep.sources.formats.foreign import foreign_format
from mmprep.sources.formats.json_text import JsonText, RowText
from mmprep.sources.formats.marked_text import lines_of

_AROUND_A_ROW = " \t\r\n\ufeff\x1a"  # Files that were joined have a BOM, or DOS's end mark, in the middle.


class JsonLines(JsonText):
    suffixes = (".jsonl", ".ndjson")

    def recognises(self, manifest: OpenManifest) -> bool:
        return True  # The first line may be the broken one, so JSONL takes whatever no other input does.

    def slices(self, manifest: OpenManifest, max_rows: int) -> Iterator[Slice]:
        if what := foreign_format(manifest):
            raise UsageError(f"{manifest.location}: {what}")
        return super().slices(manifest, max_rows)

    def row_texts(self, manifest: OpenManifest) -> Iterator[RowText]:
        for number, line, offset in lines_of(manifest, manifest.start):
            if (row := line.strip(_AROUND_A_ROW)) or line == records.TOO_LONG:
                yield number, row, offset, False


JSONL = JsonLines()
