"""A text or Markdown file is one document. A folder of them is read as one of sidecars is."""

import posixpath
from collections.abc import Iterator

from mmprep.codes import Reason
from mmprep.common.hashing import checksum, key_of
from mmprep.errors import RowError
from mmprep.rows import records
from mmprep.rows.records import Record, TextRecord
from mmprep.sources.formats.base import Input, OpenManifest, Slice
from mmprep.sources.formats.csv_header import starts_like_a_table
from mmprep.sources.formats.foreign import foreign_format
from mmprep.sources.formats.json_text import opening_text, starts_like_json
from mmprep.sources.formats.sidecar_pairs import DOCUMENT_SUFFIXES
from mmprep.sources.formats.text_rows import broken_record, decoded, row_record


class Documents(Input):
    suffixes = ()  # A README.txt beside a folder's manifests is none of them.

    def recognises(self, manifest: OpenManifest) -> bool:
        name = manifest.location.lower().removesuffix(".gz")
        if not name.endswith(DOCUMENT_SUFFIXES) or foreign_format(manifest):
            return False
        start = opening_text(manifest)
        lines = start.splitlines()
        is_jsonl = 2 * sum(line.startswith('{"') for line in lines) >= max(len(lines), 1)
        return not name.endswith(".txt") or not (starts_like_json(start) or is_jsonl or starts_like_a_table(lines))

    def slices(self, manifest: OpenManifest, max_rows: int) -> Iterator[Slice]:
        data = manifest.stream.read(records.MAX_ROW_CHARACTERS + 1)
        yield Slice(1, len(data), key_of(checksum(data)), (posixpath.basename(manifest.location), data))

    def read(self, content: tuple[str, bytes]) -> Iterator[Record]:
        name, data = content
        if len(data) > records.MAX_ROW_CHARACTERS:
            yield TextRecord(1, records.TOO_LONG)
            return
        try:
            yield row_record(1, {"id": name, "text": decoded(data)})
        except UnicodeError:
            yield broken_record(1, name, RowError(Reason.BAD_ENCODING, f"{name} is not UTF-8. Save it as UTF-8."))


DOCUMENTS = Documents()
