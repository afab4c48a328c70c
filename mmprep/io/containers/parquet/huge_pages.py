"""A page that is too large to hold is shown to pyarrow with a short stand-in for each large value.

By default pyarrow ends a page only every 1,024 values, so 128 videos of 6 MB make one page of 768 MB, and reading a
single row of it takes twice that. Such a column is streamed once here, and written again in memory with stand-ins that
give each value's place. pyarrow reads that in place of the column, and still does all the work of building rows.
"""

import io
import os
from collections.abc import Iterator
from typing import IO, Any

import msgspec
import pyarrow as pa
import xxhash

from mmprep.io.containers.parquet.page_header import Page, read_page, read_varint
from mmprep.io.containers.parquet.page_stream import CODECS, PageStream, UnusualPage
from mmprep.io.types import IN_PLACE_BYTES, PageSpan

HUGE_PAGE_BYTES = 64 << 20  # pyarrow takes about five times a page's size to read a column.

_MAX_REWRITTEN_BYTES = 128 << 20
_STAND_IN = b"\0mmprep stand-in\xf3\x9c\x51\x07"


def without_huge_pages(stream: IO[bytes], metadata: Any, group: int, column: str = "") -> IO[bytes] | None:
    """Return a view of the file in which this row group's huge pages of bytes have stand-ins; None if it has none.

    With `column`, the pages of most other columns are left as they are.
    """
    about = metadata.row_group(group)
    patches: dict[int, bytes] = {}
    for number in range(about.num_columns if about.total_byte_size > HUGE_PAGE_BYTES else 0):
        chunk, leaf = about.column(number), metadata.schema.column(number)
        if not chunk.path_in_schema.startswith(column):
            continue
        holds_bytes = chunk.physical_type == "BYTE_ARRAY" and leaf.logical_type.type == "NONE"
        if holds_bytes and chunk.total_uncompressed_size > HUGE_PAGE_BYTES and chunk.compression.lower() in CODECS:
            try:
                patches |= _rewritten_chunk(stream, chunk, leaf)
            except (UnusualPage, pa.ArrowInvalid, OSError):
                continue  # pyarrow reads the column as it is, or says what is wrong with it.
    return io.BufferedReader(_Patched(stream, patches)) if patches else None


def span_of(value: bytes) -> PageSpan | None:
    """Return the place that a stand-in gives, or None for any other value."""
    return msgspec.msgpack.decode(value[len(_STAND_IN) :], type=PageSpan) if value.startswith(_STAND_IN) else None


def _rewritten_chunk(stream: IO[bytes], chunk: Any, leaf: Any) -> dict[int, bytes]:
    """Return the column's new pages by their offset. A reader stops at its last value, so the old rest may stay."""
    start = min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)))
    pages = list(_pages(stream, start, start + chunk.total_compressed_size))
    if all(page.full_size <= HUGE_PAGE_BYTES for page in pages):
        return {}
    room, rewritten = min(chunk.total_compressed_size, _MAX_REWRITTEN_BYTES), bytearray()
    level_kinds = (leaf.max_repetition_level > 0) + (leaf.max_definition_level > 0)
    for page in pages:
        if page.holds_plain_values:
            rewritten += _rewritten_page(stream, page, chunk.compression.lower(), level_kinds)
        elif page.full_size <= _MAX_REWRITTEN_BYTES:
            stream.seek(page.offset)
            rewritten += stream.read(page.end - page.offset)
        else:
            raise UnusualPage
        if len(rewritten) > room:
            raise UnusualPage
    return {start: bytes(rewritten)}


def _pages(stream: IO[bytes], offset: int, end: int) -> Iterator[Page]:
    while offset < end:
        page = read_page(stream, offset)
        yield page
        offset = page.end


def _rewritten_page(stream: IO[bytes], page: Page, codec: str, level_kinds: int) -> bytes:
    codec = codec if page.is_compressed else "uncompressed"
    stream.seek(page.start)
    levels_before = stream.read(page.level_bytes_before)
    if codec == "snappy" and stream.tell() < page.end:
        read_varint(stream)
    values, body = PageStream(stream, codec, stream.tell(), page.end), bytearray()
    for _ in range(level_kinds if page.has_levels_within else 0):
        body += _after_length(values.read(_length(values)))
    while not values.at_end():
        size = _length(values)
        if size < IN_PLACE_BYTES:
            body += _after_length(values.read(size))
        else:
            (start, skip), state = values.place(), xxhash.xxh3_128()
            for piece in values.pieces(size):
                state.update(piece)
            span = PageSpan(codec, start, page.end, skip, size, state.digest())
            body += _after_length(_STAND_IN + msgspec.msgpack.encode(span))
        if len(body) > _MAX_REWRITTEN_BYTES:
            raise UnusualPage
    stored = bytes(body) if codec == "uncompressed" else pa.compress(body, codec, asbytes=True)
    return page.header(len(levels_before) + len(body), len(levels_before) + len(stored)) + levels_before + stored


def _length(values: PageStream) -> int:
    return int.from_bytes(values.read(4), "little")


def _after_length(value: bytes) -> bytes:
    return len(value).to_bytes(4, "little") + value


class _Patched(io.RawIOBase):
    """This is a file with other bytes at some offsets."""

    def __init__(self, stream: IO[bytes], patches: dict[int, bytes]) -> None:
        self._stream, self._patches, self._position = stream, patches, 0
        self._size = stream.seek(0, os.SEEK_END)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, target: Any) -> int:
        start = self._stream.seek(self._position)
        data = bytearray(self._stream.read(len(target)))
        self._position = end = start + len(data)
        for offset, patch in self._patches.items():
            low, high = max(start, offset), min(end, offset + len(patch))
            if low < high:
                data[low - start : high - start] = patch[low - offset : high - offset]
        target[: len(data)] = data
        return len(data)
