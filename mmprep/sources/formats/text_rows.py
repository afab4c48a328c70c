"""Small text formats share this: their rows are worked out as the file is streamed, and travel with their slices."""

import json
from abc import abstractmethod
from collections.abc import Iterator
from itertools import islice
from typing import Any

from mmprep.common import json_values
from mmprep.common.hashing import checksum, key_of
from mmprep.errors import BuildError, RowError
from mmprep.io import locations
from mmprep.rows import records
from mmprep.rows.records import BrokenRecord, Record, TextRecord
from mmprep.sources.formats.base import Input, OpenManifest, Slice
from mmprep.sources.formats.marked_text import lines_of


class TextRows(Input):
    """The rows also depend on the files around the manifest, so every build streams it, and sees any change."""

    suffixes = ()
    is_remembered = False

    @abstractmethod
    def records(self, manifest: OpenManifest) -> Iterator[Record]: ...

    def slices(self, manifest: OpenManifest, max_rows: int) -> Iterator[Slice]:
        rows = self.records(manifest)
        while batch := list(islice(rows, max_rows)):
            written = "\n".join(map(repr, batch)).encode(errors="surrogatepass")
            yield Slice(len(batch), len(written), key_of(checksum(written)), batch)

    def read(self, content: list[Record]) -> Iterator[Record]:
        return iter(content)


def filled_lines(manifest: OpenManifest) -> Iterator[tuple[int, str]]:
    """Yield the number and the text of each line that is not blank."""
    for number, line, _ in lines_of(manifest):
        if line == records.TOO_LONG:
            raise BuildError(f"{manifest.location}:{number}: the line has no end. Write one row on each line.")
        if text := line.strip(" \r\n\ufeff\x1a"):  # Files that were joined have a BOM in the middle.
            yield number, text


def filled_lines_at(location: str) -> Iterator[tuple[int, str]]:
    with locations.open_location(location) as stream:
        yield from filled_lines(OpenManifest(location, stream, stream.peek(4)))


def decoded(data: bytes) -> str:
    """Return the text of a whole file in UTF-8 or UTF-16, or raise `UnicodeError`."""
    return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")


def row_record(line: int, fields: dict[str, Any]) -> Record:
    return TextRecord(line, json_values.dumps(fields))


def broken_record(line: int, text: str, error: RowError) -> Record:
    return BrokenRecord(line, locations.storable(text), error)
