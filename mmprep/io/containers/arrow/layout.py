"""The places of an Arrow file's batches are read here, because pyarrow tells them only by reading every batch.

A stream is a run of messages, each a header and a body. A file is the same, with a footer that lists them. Headers and
footers are FlatBuffers, and the numbers of their fields are those of the format's Message.fbs and File.fbs.
"""

import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

import pyarrow as pa

FILE_SIGNATURE = b"ARROW1"
MESSAGE_SIGNATURE = b"\xff\xff\xff\xff"
SCHEMA, DICTIONARY, BATCH = 1, 2, 3  # kinds of message

_KIND, _HEADER, _BODY_SIZE = 1, 2, 3  # fields of a message
_ROWS = 0  # of a batch's header
_BATCH_BLOCKS = 3  # of a footer
_BLOCK_BYTES = 24
_END_MARK_BYTES = 8


@dataclass(frozen=True)
class Message:
    kind: int
    start: int
    end: int
    rows: int


def is_file_format(stream: IO[bytes]) -> bool:
    return _read(stream, 0, len(FILE_SIGNATURE)) == FILE_SIGNATURE


def messages(stream: IO[bytes]) -> list[Message]:
    """Return all the messages of a stream, or the batches of a file."""
    try:
        found = list(_listed(stream) if is_file_format(stream) else _walked(stream))
    except struct.error:
        raise pa.ArrowInvalid("a header is damaged") from None
    if any(each.kind not in ((DICTIONARY, BATCH) if each.start else (SCHEMA,)) for each in found):
        raise pa.ArrowInvalid("a header is damaged")
    return found


def _walked(stream: IO[bytes]) -> Iterator[Message]:
    offset, size = 0, stream.seek(0, os.SEEK_END)
    while offset < size and (message := _message(stream, offset)):
        yield message
        offset = message.end
    if size - offset > _END_MARK_BYTES:
        raise pa.ArrowInvalid("more data follows the end of its stream")


def _listed(stream: IO[bytes]) -> Iterator[Message]:
    end = stream.seek(0, os.SEEK_END) - 10
    footer_size, signature = struct.unpack("<I6s", _read(stream, end, 10))
    if signature != FILE_SIGNATURE:
        raise pa.ArrowInvalid("it is cut off")
    footer = _read(stream, end - footer_size, footer_size)
    if (field := _field(footer, _follow(footer, 0), _BATCH_BLOCKS)) is None:
        return
    blocks = _follow(footer, field)
    for number in range(_number("I", footer, blocks)):
        if (message := _message(stream, _number("q", footer, blocks + 4 + number * _BLOCK_BYTES))) is None:
            raise pa.ArrowInvalid("its footer is damaged")
        yield message


def _message(stream: IO[bytes], start: int) -> Message | None:
    """Return the message at `start`, or None for the mark that ends a stream."""
    signature, size = struct.unpack("<4sI", _read(stream, start, 8))
    if signature != MESSAGE_SIGNATURE:
        raise pa.ArrowInvalid(f"no message starts at byte {start}")
    if not size:
        return None
    data = _read(stream, start + 8, size)
    table = _follow(data, 0)
    kind, header = _number("B", data, _field(data, table, _KIND)), _field(data, table, _HEADER)
    rows = _number("Q", data, _field(data, _follow(data, header), _ROWS)) if kind == BATCH and header else 0
    end = start + 8 + size + _number("Q", data, _field(data, table, _BODY_SIZE))
    if end > stream.seek(0, os.SEEK_END):
        raise pa.ArrowInvalid("it is cut off")
    if rows >= 1 << 31:
        raise pa.ArrowInvalid("a header is damaged")
    return Message(kind, start, end, rows)


def _read(stream: IO[bytes], offset: int, size: int) -> bytes:
    if offset < 0 or offset + size > stream.seek(0, os.SEEK_END):
        raise pa.ArrowInvalid("it is cut off")
    stream.seek(offset)
    return stream.read(size)


def _number(code: str, data: bytes, place: int | None) -> int:
    """A field that is left out is 0."""
    return 0 if place is None else int(struct.unpack_from(f"<{code}", data, place)[0])


def _follow(data: bytes, place: int) -> int:
    return place + _number("I", data, place)


def _field(data: bytes, table: int, number: int) -> int | None:
    """Return where a table's field lies. A table points back to a list of its fields' offsets, after two sizes."""
    offsets, slot = table - _number("i", data, table), 4 + 2 * number
    offset = _number("H", data, offsets + slot) if slot < _number("H", data, offsets) else 0
    return table + offset if offset else None
