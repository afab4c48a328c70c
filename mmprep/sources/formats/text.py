"""What the text formats share: telling text from a binary file, and reading it line by line."""

import io
import json
import os
import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any, TypeVar

from mmprep.common import json_values
from mmprep.common.hashing import checksum, key_of
from mmprep.errors import BuildError, RowError, UsageError
from mmprep.io import locations
from mmprep.rows import records
from mmprep.rows.records import BrokenRecord, Record, TextRecord
from mmprep.sources.formats.base import SLICE_BYTES, Input, OpenManifest, Place, Slice

T = TypeVar("T")
BLOCK_CHARACTERS = 1 << 20
Line = tuple[int, str, int]  # its number from 1, its text with its line break, and its offset if the file is UTF-8


_JSON_START = re.compile(r'[\s\[]*(\{\s*(["\'}]|$)|\[\s*("|\]\s*$|$))')


def opening_text(manifest: OpenManifest) -> str:
    """Return the text that the manifest starts with, after any white space."""
    return manifest.head.decode(json.detect_encoding(manifest.head), "ignore").lstrip()


def starts_like_json(start: str) -> bool:
    """Say whether a text opens with JSON's rows, and not just with a bracket, as "[Draft] Foxes" does."""
    return _JSON_START.match(start[:1000]) is not None


def is_utf8(manifest: OpenManifest) -> bool:
    return json.detect_encoding(manifest.head).startswith("utf-8")


def utf8_length(text: str) -> int:
    """Return the bytes that `text` took in a UTF-8 file."""
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


@contextmanager
def open_text(manifest: OpenManifest, start: Place | None) -> Iterator[io.TextIOWrapper]:
    """Yield the manifest's text, with its line breaks and a UTF-8 BOM as they are written.

    Bytes that are not text become lone surrogates, which reject their own row only.
    """
    if start is not None:
        manifest.stream.seek(start.offset)
    if is_utf8(manifest):
        text = io.TextIOWrapper(manifest.stream, "utf-8", "surrogateescape", newline="")
    else:
        text = io.TextIOWrapper(manifest.stream, json.detect_encoding(manifest.head), "surrogatepass", newline="")
    try:
        yield text
    finally:
        with suppress(ValueError):  # The stream may be closed by now.
            text.detach()


def lines_of(manifest: OpenManifest, start: Place | None = None) -> Iterator[Line]:
    """Yield the lines from `start` on. One that is over the limit for a row has `TOO_LONG` for its text."""
    number, offset = (start.line, start.offset) if start else (1, 0)
    with open_text(manifest, start) as text:
        while line := text.readline(records.MAX_ROW_CHARACTERS + 1):
            size = utf8_length(line)
            if len(line) > records.MAX_ROW_CHARACTERS:
                while line and not line.endswith(("\n", "\r")):
                    size += utf8_length(line := text.readline(BLOCK_CHARACTERS))
                line = records.TOO_LONG
            yield number, line, offset
            number, offset = number + 1, offset + size


def in_slices(rows: Iterable[T], max_rows: int, size_of: Callable[[T], int]) -> Iterator[tuple[list[T], int]]:
    """Yield the rows of each slice, with their size."""
    batch: list[T] = []
    size = 0
    for row in rows:
        batch.append(row)
        size += size_of(row)
        if len(batch) == max_rows or size > SLICE_BYTES:
            yield batch, size
            batch, size = [], 0
    if batch:
        yield batch, size


_UNPACK = "Unpack it, and name its folder or the manifest that lists its rows"
_MEDIA_ROOT = "Name the manifest that lists its rows, and give the zip as --media-root"
_DECOMPRESS = "Decompress it, or compress it with gzip instead"
_EXPORT = "Save its rows as JSONL, CSV or Parquet"
_LIST = "Name a manifest whose rows give its path, or its folder, with a .txt file beside each such file"

# The pattern that a file starts with, what the file is, and the fix. The first that matches counts.
_SIGNATURES = (
    (rb"PK\x03\x04.*(\[Content_Types\]\.xml|xl/|docProps/|opendocument)", "a spreadsheet or office file", _EXPORT),
    (rb"PK(\x03\x04|\x05\x06|\x07\x08)", "a zip archive", _MEDIA_ROOT),
    (rb"7z\xbc\xaf\x27\x1c|Rar!\x1a\x07", "a 7z or RAR archive", _UNPACK),
    (rb"FEA1", "a Feather file of version 1", "Save it again with a current pyarrow"),
    (rb"\xfd7zXZ\x00", "compressed with xz", _DECOMPRESS),
    (rb"\x28\xb5\x2f\xfd", "compressed with zstd", _DECOMPRESS),
    (rb"BZh[1-9]", "compressed with bzip2", _DECOMPRESS),
    (rb"\x04\x22\x4d\x18", "compressed with LZ4", _DECOMPRESS),
    (rb"\x1f\x8b", "compressed with gzip twice", "Decompress it once"),
    (rb"\xd0\xcf\x11\xe0", "a spreadsheet or office file", _EXPORT),
    (rb"SQLite format 3\x00", "an SQLite database", _EXPORT),
    (rb"\x89HDF", "an HDF5 file", _EXPORT),
    (rb"\x93NUMPY", "a NumPy file", _EXPORT),
    (rb"\x80[\x02-\x05]", "a Python pickle", _EXPORT),
    (rb"%PDF-", "a PDF file", _EXPORT),
    (rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|II\*\x00|MM\x00\*|....ftyp(avif|hei[cx]|mif1)", "an image", _LIST),
    (rb"RIFF....WAVE|fLaC|OggS|ID3[\x02-\x04]|\xff[\xfb\xf3\xf2\xf1]|....ftypM4A", "an audio file", _LIST),
    (rb"....ftyp|\x1aE\xdf\xa3|RIFF....AVI |FLV\x01", "a video", _LIST),
)
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_LFS_POINTER_BYTES = 1024
_LFS_FAULT = "it is a Git LFS pointer, and not the file itself. Run `git lfs pull` in the clone."
_ROW_START = re.compile(r'^\s*\{\s*"', re.MULTILINE)
_CONTROL_CHARACTER = re.compile("[\x01-\x08]")  # Zeros are left out: a text file may have a hole of them.


def foreign_format(manifest: OpenManifest) -> str | None:
    """Say what the manifest is and what to do about it, if it is a binary file. Return None for text."""
    if manifest.head.startswith(b'{"'):
        return None
    if manifest.head.startswith(_LFS_POINTER):
        return _LFS_FAULT
    for pattern, what, fix in _SIGNATURES:
        if re.match(pattern, manifest.head, re.DOTALL):
            return f"it is {what}, which is not read as a manifest. {fix}."
    text = opening_text(manifest)
    has_rows = _ROW_START.search(text) or _ROW_START.search(manifest.head.decode("latin-1"))
    if not has_rows and _CONTROL_CHARACTER.search(text):
        return f"it is a binary file of an unknown kind, which is not read as a manifest. {_EXPORT}."
    return None


def refuse_lfs_pointer(location: str) -> None:
    """Raise for a file that a clone without Git LFS has left as a pointer, before hours are spent on the others."""
    if os.path.isfile(location) and os.path.getsize(location) < _LFS_POINTER_BYTES and os.access(location, os.R_OK):
        with open(location, "rb") as file:
            if file.read().startswith(_LFS_POINTER):
                raise UsageError(f"{location}: {_LFS_FAULT}")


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
