"""A text manifest is read line by line, with the offset at which each line starts."""

import io
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from mmprep.rows import records
from mmprep.sources.formats.base import SLICE_BYTES, OpenManifest, Place

T = TypeVar("T")
BLOCK_CHARACTERS = 1 << 20
Line = tuple[int, str, int]  # its number from 1, its text with its line break, and its offset if the file is UTF-8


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
