"""JSONL has one row to a line. Like the inputs for JSON, this one only finds where each row's text begins and ends."""

from abc import abstractmethod
from collections.abc import Iterator

from mmprep.common.hashing import checksum, key_of
from mmprep.errors import UsageError
from mmprep.rows import records
from mmprep.rows.records import TextRecord
from mmprep.sources.formats.base import Input, OpenManifest, Place, Slice
from mmprep.sources.formats.text import foreign_format, in_slices, lines_of

RowText = tuple[int, str, int, bool]  # its line, its text, its offset, and whether it stands in an array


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
