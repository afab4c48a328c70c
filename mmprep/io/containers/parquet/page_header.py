"""A page's header is read here, because pyarrow does not show pages. It is written in Thrift's compact protocol."""

from dataclasses import dataclass
from typing import IO, Any

from mmprep.io.containers.parquet.page_stream import UnusualPage, varint

# The numbers of the fields and the constants that are used here, from the format's parquet.thrift.
_TYPE, _FULL_SIZE, _STORED_SIZE, _DATA_V1, _DICTIONARY, _DATA_V2 = 1, 2, 3, 5, 7, 8
_V1_ENCODING, _DICTIONARY_VALUES = 2, 1
_V2_ENCODING, _V2_LEVEL_SIZES, _V2_IS_COMPRESSED = 4, (5, 6), 7
_PLAIN = 0
# Thrift's types.
_TRUE, _FALSE, _INTEGERS, _INT32, _BINARY, _STRUCT = 1, 2, (4, 5, 6), 5, 8, 12


@dataclass(frozen=True)
class Page:
    offset: int  # of its header in the file
    start: int  # of its body
    end: int
    full_size: int  # of its body, decompressed
    kind: int
    header_rest: bytes  # what follows the type and the two sizes
    holds_plain_values: bool  # Each value follows its length, as in a dictionary.
    has_levels_within: bool  # Version 1 compresses the levels with the values, each kind after its length.
    level_bytes_before: int  # Version 2 puts them first, uncompressed.
    is_compressed: bool
    dictionary_values: int

    def header(self, full_size: int, stored_size: int) -> bytes:
        """Return the header with other sizes."""
        next_int32 = bytes([1 << 4 | _INT32])
        fields = (next_int32 + varint(2 * number) for number in (self.kind, full_size, stored_size))
        return b"".join(fields) + self.header_rest


def read_page(file: IO[bytes], offset: int) -> Page:
    """Return the page whose header is at `offset`."""
    file.seek(offset)
    fields, ends = _struct(file)
    start = file.tell()
    if list(fields)[:3] != [_TYPE, _FULL_SIZE, _STORED_SIZE]:
        raise UnusualPage
    if not all(isinstance(fields[size], int) and fields[size] >= 0 for size in (_FULL_SIZE, _STORED_SIZE)):
        raise UnusualPage
    if not all(isinstance(fields.get(part, {}), dict) for part in (_DATA_V1, _DICTIONARY, _DATA_V2)):
        raise UnusualPage
    first, second = fields.get(_DATA_V1, {}), fields.get(_DATA_V2, {})
    is_plain = _PLAIN in (first.get(_V1_ENCODING), second.get(_V2_ENCODING))
    file.seek(ends[_STORED_SIZE])
    return Page(
        offset=offset,
        start=start,
        end=start + fields[_STORED_SIZE],
        full_size=fields[_FULL_SIZE],
        kind=fields[_TYPE],
        header_rest=file.read(start - ends[_STORED_SIZE]),
        holds_plain_values=is_plain or _DICTIONARY in fields,
        has_levels_within=bool(first),
        level_bytes_before=sum(second.get(field, 0) for field in _V2_LEVEL_SIZES),
        is_compressed=second.get(_V2_IS_COMPRESSED, True),
        dictionary_values=fields.get(_DICTIONARY, {}).get(_DICTIONARY_VALUES, 0),
    )


def read_varint(file: IO[bytes]) -> int:
    number = 0
    for shift in range(0, 70, 7):
        byte = _byte(file)
        number |= (byte & 127) << shift
        if byte < 128:
            return number
    raise UnusualPage


def _byte(file: IO[bytes]) -> int:
    if not (data := file.read(1)):
        raise UnusualPage
    return data[0]


def _struct(file: IO[bytes], depth: int = 0) -> tuple[dict[int, Any], dict[int, int]]:
    """Return a struct's fields by their numbers, and where each ends. Binary fields, the statistics, are skipped."""
    fields: dict[int, Any] = {}
    ends, number = {}, 0
    while byte := _byte(file):
        step, kind = divmod(byte, 16)
        number += step
        if step and kind in (_TRUE, _FALSE):
            fields[number] = kind == _TRUE
        elif step and kind in _INTEGERS:
            zigzag = read_varint(file)
            fields[number] = (zigzag >> 1) ^ -(zigzag & 1)
        elif step and kind == _BINARY:
            size = read_varint(file)
            file.seek(file.tell() + size)
        elif step and kind == _STRUCT and depth < 3:
            fields[number] = _struct(file, depth + 1)[0]
        else:
            raise UnusualPage
        ends[number] = file.tell()
    return fields, ends
