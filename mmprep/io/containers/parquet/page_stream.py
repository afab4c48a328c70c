"""A page of any size is decompressed piece by piece, and can be entered again at a place that was noted."""

from collections.abc import Iterator
from typing import IO

import pyarrow as pa

CODECS = ("uncompressed", "snappy", "zstd", "gzip", "brotli")

_PIECE_BYTES = 1 << 20
_SNAPPY_BLOCK_BYTES = 1 << 16
_SNAPPY_WINDOW_BYTES = 80_000  # more than a block can take when it is compressed

# A piece of the page: the offset in the file to start decompressing at, the bytes that then come before it, its bytes.
_Piece = tuple[int, int, bytes]


class UnusualPage(Exception):
    """The page is damaged, or is written in a way that only pyarrow reads."""


class PageStream:
    """This reads what the file's bytes from `start` to `end` decompress to."""

    def __init__(self, file: IO[bytes], codec: str, start: int, end: int) -> None:
        if codec == "snappy":
            self._pieces = _snappy_pieces(file, start, end)
        elif codec == "uncompressed":
            self._pieces = _plain_pieces(file, start, end)
        else:
            self._pieces = _streamed_pieces(file, codec, start, end)
        self._start, self._skip, self._rest = start, 0, memoryview(b"")

    def place(self) -> tuple[int, int]:
        """Return where a new stream must start, and how much it must skip, to stand where this one does."""
        return self._start, self._skip

    def at_end(self) -> bool:
        if not self._rest and (piece := next(self._pieces, None)):
            self._start, self._skip, self._rest = piece[0], piece[1], memoryview(piece[2])
        return not self._rest

    def pieces(self, size: int) -> Iterator[memoryview]:
        """Yield the next `size` bytes."""
        while size:
            if self.at_end():
                raise UnusualPage
            piece, self._rest = self._rest[:size], self._rest[size:]
            self._skip += len(piece)
            size -= len(piece)
            yield piece

    def read(self, size: int) -> bytes:
        return b"".join(self.pieces(size))


def varint(number: int) -> bytes:
    """Write a number as Thrift and Snappy do: seven bits to a byte, the lowest first."""
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def _plain_pieces(file: IO[bytes], start: int, end: int) -> Iterator[_Piece]:
    for offset in range(start, end, _SNAPPY_BLOCK_BYTES):
        file.seek(offset)
        yield offset, 0, file.read(min(_SNAPPY_BLOCK_BYTES, end - offset))


def _streamed_pieces(file: IO[bytes], codec: str, start: int, end: int) -> Iterator[_Piece]:
    source = pa.PythonFile(file, "r")
    stream, skip = pa.CompressedInputStream(source.get_stream(start, end - start), codec), 0
    while piece := stream.read(_PIECE_BYTES):
        yield start, skip, piece
        skip += len(piece)


def _snappy_pieces(file: IO[bytes], start: int, end: int) -> Iterator[_Piece]:
    """Snappy has no streaming decoder, but it compresses each 64 KiB apart, so each can be decompressed alone.

    `start` lies after the size that a page opens with. A block that refers to an earlier one makes pyarrow raise.
    """
    while start < end:
        file.seek(start)
        window = file.read(min(_SNAPPY_WINDOW_BYTES, end - start))
        used, size = _snappy_block(window)
        yield start, 0, pa.decompress(varint(size) + window[:used], size, "snappy", asbytes=True)
        start += used


def _snappy_block(window: bytes) -> tuple[int, int]:
    """Return the compressed and the full size of the block that `window` starts with, by adding up its elements."""
    used = size = 0
    while size < _SNAPPY_BLOCK_BYTES and used < len(window):
        kind, length = window[used] & 3, (window[used] >> 2) + 1
        if kind == 0:  # Literal bytes follow. A length over 60 says how many bytes hold the real one.
            length_bytes = max(length - 60, 0)
            if length_bytes:
                length = int.from_bytes(window[used + 1 : used + 1 + length_bytes], "little") + 1
            used += 1 + length_bytes + length
        elif kind == 1:  # The other kinds copy earlier bytes, from an offset of one, two or four bytes.
            length = ((length - 1) & 7) + 4
            used += 2
        else:
            used += 3 if kind == 2 else 5
        size += length
    if not 0 < used <= len(window):
        raise UnusualPage
    return used, size
