"""Content hashes and cache keys: XXH3, 128 bits."""

from collections.abc import Iterable
from typing import IO, Any

import msgspec
import xxhash

_ENCODER = msgspec.msgpack.Encoder()


def key_of(*values: Any) -> bytes:
    """Return 16 bytes that stand for `values`, which may be anything that msgspec encodes."""
    return xxhash.xxh3_128_digest(_ENCODER.encode(values))


def checksum(data: Any) -> str:
    """Return the hash of a contiguous buffer as 32 hexadecimal digits."""
    return xxhash.xxh3_128_hexdigest(data)


def checksum_of_pieces(pieces: Iterable[Any]) -> str:
    """Return the `checksum` of some buffers, one after another."""
    state = xxhash.xxh3_128()
    for piece in pieces:
        state.update(piece)
    return state.hexdigest()


def file_checksum(file: IO[bytes]) -> str:
    """Return the `checksum` of the rest of `file`."""
    return checksum_of_pieces(iter(lambda: file.read(1 << 20), b""))


def unit_interval(*values: Any) -> float:
    """Map `values` to a number in [0, 1), evenly and the same on every machine."""
    return int.from_bytes(key_of(*values)[:6]) / (1 << 48)
