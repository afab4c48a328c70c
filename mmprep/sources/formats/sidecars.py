"""In a folder of media, each file and its sidecars are one row, as a.mp4 and a.txt are. So is each document."""

import os
import posixpath
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

from mmprep.codes import Reason
from mmprep.common import json_values
from mmprep.common.hashing import checksum, key_of
from mmprep.errors import BuildError, RowError, UsageError
from mmprep.io import listing, locations
from mmprep.io.signatures import Signature, wait_for_next_tick
from mmprep.io.types import kind_by_suffix
from mmprep.rows import records
from mmprep.rows.records import BrokenRecord, Record, TextRecord
from mmprep.sources.formats.base import Input, OpenManifest, Slice
from mmprep.sources.formats.csv_header import starts_like_a_table
from mmprep.sources.formats.sidecar_pairs import DOCUMENT_SUFFIXES, Pair, rows_among
from mmprep.sources.formats.subtitles import subtitled_record
from mmprep.sources.formats.text import (
    broken_record,
    decoded,
    foreign_format,
    in_slices,
    opening_text,
    row_record,
    starts_like_json,
)
from mmprep.sources.readings import TextFileRecord, keys_with_lines

_REQUESTS_AT_ONCE = 16


@dataclass(frozen=True)
class _Row:
    line: int  # its place in the order of the names
    pair: Pair
    signatures: dict[str, Signature]  # of its sidecars and subtitles
    is_document: bool

    @property
    def nbytes(self) -> int:
        return sum(signature.size for signature in self.signatures.values())


@dataclass(frozen=True)
class _Content:
    folder: str
    rows: list[_Row]


class Sidecars(Input):
    """The driver only lists the folder. A sidecar is read by a worker, and again once its signature changes."""

    suffixes = ()

    def recognises(self, manifest: OpenManifest) -> bool:
        return manifest.is_folder

    def slices(self, manifest: OpenManifest, max_rows: int) -> Iterator[Slice]:
        tree = listing.Tree(locations.absolute(manifest.location))
        if (pairing := rows_among(tree.paths)) is None:
            raise UsageError(f"{manifest.location} is a folder, and not a manifest. Name it on its own.")
        all_rows = (
            _Row(
                line,
                pair,
                {path: tree.signature(path) for path in pair.sidecars + pair.subtitles},
                pairing.are_documents,
            )
            for line, pair in enumerate(pairing.pairs, 1)
        )
        for rows, nbytes in in_slices(all_rows, max_rows, lambda row: row.nbytes):
            signatures = [signature for row in rows for signature in row.signatures.values()]
            wait_for_next_tick(signatures)
            media = [(row.line, list(map(locations.path_bytes, row.pair.media))) for row in rows]
            salt = b"" if all(signature.is_reliable for signature in signatures) else os.urandom(16)
            yield Slice(
                len(rows), nbytes, key_of(media, signatures, pairing.are_documents, salt), _Content(tree.folder, rows)
            )

    def read(self, content: _Content) -> Iterator[Record]:
        read_row = partial(_record, content.folder)
        if locations.is_local(content.folder):
            return map(read_row, content.rows)
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            return iter(list(pool.map(read_row, content.rows)))


SIDECARS = Sidecars()


def _record(folder: str, row: _Row) -> Record:
    if row.nbytes > records.MAX_ROW_CHARACTERS:
        return TextRecord(row.line, records.TOO_LONG)
    pair = row.pair
    if not pair.subtitles:
        return _with_sidecars(folder, row)
    tracks = {path: _content(folder, path, row.signatures[path].size) for path in pair.subtitles}
    with_sidecars = _with_sidecars(folder, row) if pair.sidecars else None
    return subtitled_record(row.line, pair.name, pair.media, tracks, with_sidecars)


def _with_sidecars(folder: str, row: _Row) -> Record:
    try:
        if row.is_document:
            path = row.pair.name
            return TextRecord(
                row.line, json_values.dumps({"id": path, "text": _text(folder, path, row.signatures[path].size)})
            )
        fields = _fields(folder, row)
    except RowError as error:
        files = [locations.storable(path) for path in row.pair.media + row.pair.sidecars]
        return BrokenRecord(row.line, json_values.dumps({"files": files}), error)
    keys = keys_with_lines(fields, [fields["text"]]) if row.pair.texts else ()
    return TextFileRecord(row.line, json_values.dumps(fields), keys)


def _fields(folder: str, row: _Row) -> dict[str, Any]:
    media = _only_media(row.pair)
    fields: dict[str, Any] = {}
    for path in row.pair.sidecars:
        text = _text(folder, path, row.signatures[path].size)
        own = _object(path, text) if path in row.pair.fields else {"text": text.strip()}
        if any(fields.get(key) not in (None, value) for key, value in own.items() if value is not None):
            raise RowError(Reason.BAD_FIELD, f"{' and '.join(row.pair.sidecars)} give different texts. Keep one.")
        fields = own | fields
    kind = kind_by_suffix(media)
    for key in (kind, f"{kind}s"):
        named = fields.pop(str(key), None)
        names = named if isinstance(named, list) else [named]
        if named and [os.path.basename(str(name)) for name in names] != [os.path.basename(media)]:
            raise RowError(
                Reason.BAD_MEDIA_ENTRY,
                f'"{key}" in {row.pair.fields[0]} is not just {media}, which lies beside it. '
                "Remove that key, or name the JSON files as manifests, with a glob.",
            )
    return {"id": row.pair.name} | fields | {str(kind): media}


def _only_media(pair: Pair) -> str:
    if not pair.media:
        raise RowError(
            Reason.MEDIA_MISSING,
            f"{pair.sidecars[0]} has no image, video or audio file of the same name. Add that, or remove the sidecar.",
        )
    if not pair.sidecars:
        raise RowError(
            Reason.NO_CAPTION, f"{' and '.join(pair.media)} has no sidecar. Write {pair.name}.txt, or move it away."
        )
    if len(pair.media) > 1:
        own_sidecar = pair.media[0] + os.path.splitext(pair.sidecars[0])[1]
        raise RowError(
            Reason.BAD_MEDIA_ENTRY,
            f"{pair.sidecars[0]} may be about {' or '.join(pair.media)}. Rename it, as in {own_sidecar}.",
        )
    return pair.media[0]


def _text(folder: str, path: str, size: int) -> str:
    try:
        return decoded(_content(folder, path, size))
    except UnicodeError:
        raise RowError(Reason.BAD_ENCODING, f"{path} is not UTF-8. Save it as UTF-8.") from None


def _content(folder: str, path: str, size: int) -> bytes:
    """A file that cannot be read stops the build. As a reject, it would be remembered until the file changed."""
    location = listing.joined(folder, path)
    try:
        with locations.open_location(location, size) as file:
            return file.read()
    except OSError as error:
        raise BuildError(f"{location} cannot be read: {error.strerror}. Fix that, and run the command again.") from None


def _object(path: str, text: str) -> dict[str, Any]:
    try:
        return TextRecord(0, text or " ").fields()
    except RowError as error:
        raise error.within(path) from None


class Documents(Input):
    """A text or Markdown file that is named itself is one document."""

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
