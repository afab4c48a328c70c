"""JSONL has one row to a line."""

from collections.abc import Iterator
from typing import IO

from mmprep.errors import UsageError
from mmprep.inputs import records
from mmprep.inputs.base import OpenManifest, Slice
from mmprep.inputs.json_text import BLOCK_CHARACTERS, JsonText
from mmprep.inputs.signatures import foreign_format

_AROUND_A_ROW = " \t\r\n\ufeff\x1a"  # Files that were joined have a BOM, or DOS's end mark, in the middle.


class JsonLines(JsonText):
    suffixes = (".jsonl", ".ndjson")

    def recognises(self, manifest: OpenManifest) -> bool:
        return True  # The first line may be the broken one, so JSONL takes whatever no other input does.

    def slices(self, manifest: OpenManifest, max_rows: int) -> Iterator[Slice]:
        if what := foreign_format(manifest):
            raise UsageError(f"{manifest.location}: {what}")
        return super().slices(manifest, max_rows)

    def row_texts(self, text: IO[str], location: str) -> Iterator[tuple[int, str]]:
        number = 0
        while line := text.readline(records.MAX_ROW_CHARACTERS + 1):
            number += 1
            if len(line) > records.MAX_ROW_CHARACTERS:
                while line and not line.endswith("\n"):
                    line = text.readline(BLOCK_CHARACTERS)
                yield number, records.TOO_LONG
            elif row := line.strip(_AROUND_A_ROW):
                yield number, row


JSONL = JsonLines()
