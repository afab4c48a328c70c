"""A file is known by a hash of all its bytes, whose first `SPLIT_BYTES` decide the split of the rows that use it.

A large object in a bucket is not fetched whole only to be hashed: its checksum stands in for its bytes. Its split must
still be that of a local copy, so the first bytes of any large file's hash follow from a few blocks alone.
"""

import io
from typing import IO

import xxhash

from mmprep.common.hashing import key_of
from mmprep.io.containers.members import read_cell
from mmprep.io.types import Member, SourceKind

SPLIT_BYTES = 8

_LARGE_ABOVE_BYTES = {"video": 8 << 20, "image": 256 << 20, "audio": 256 << 20, "tensor": 256 << 20}
_SPLIT_BLOCKS = 16
_BLOCK_BYTES = 1 << 16


def is_large(kind: SourceKind, size: int) -> bool:
    return size > _LARGE_ABOVE_BYTES[kind]


def hash_state(kind: SourceKind, size: int) -> xxhash.xxh3_128:
    """Return the state that a file's bytes are fed to."""
    return xxhash.xxh3_128(f"{kind}:{size}:".encode())


def large_content(kind: SourceKind, size: int, stream: IO[bytes], checksum: object) -> bytes:
    """Return the hash of a large file, given a checksum of all its bytes. Datasets' splits rest on these blocks."""
    state = hash_state(kind, size)
    for number in range(_SPLIT_BLOCKS):
        stream.seek((size - _BLOCK_BYTES) * number // (_SPLIT_BLOCKS - 1))
        state.update(stream.read(_BLOCK_BYTES))
    return state.digest()[:SPLIT_BYTES] + key_of(state.digest(), checksum)[SPLIT_BYTES:]


def content_of(kind: SourceKind, data: bytes) -> bytes:
    """Return the hash that a file with these bytes has."""
    state = hash_state(kind, len(data))
    state.update(data)
    if is_large(kind, len(data)):
        return large_content(kind, len(data), io.BytesIO(data), state.digest())
    return state.digest()


def read_member(kind: SourceKind, member: Member) -> bytes:
    return read_cell(member.container, member.address, lambda data: content_of(kind, data) == member.content)
