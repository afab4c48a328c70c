"""A member is media that lies within a manifest, and is read from there by its address."""

import io
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO

from mmprep.errors import BuildError
from mmprep.io import locations
from mmprep.io.containers.arrow.batches import ArrowValues
from mmprep.io.containers.parquet.values import ParquetValues
from mmprep.io.content_hashes import hash_state, is_large, large_content
from mmprep.io.types import Address, Cell, Member, PageSpan, SourceKind


@dataclass
class _OpenContainer:
    location: bytes
    stream: IO[bytes]
    parquet: ParquetValues
    arrow: ArrowValues
    last: tuple[Address, bytes] | None = None  # Probing opens one member several times.


_open: _OpenContainer | None = None  # It outlives a worker's jobs, since the next one goes on where this one stops.


def content_of(kind: SourceKind, data: bytes) -> bytes:
    """Return the hash that a file with these bytes has."""
    state = hash_state(kind, len(data))
    state.update(data)
    if is_large(kind, len(data)):
        return large_content(kind, len(data), io.BytesIO(data), state.digest())
    return state.digest()


def read_member(kind: SourceKind, member: Member) -> bytes:
    return read_checked(member.container, member.address, lambda data: content_of(kind, data) == member.content)


def read_checked(container: bytes, address: Address, is_expected: Callable[[bytes], bool]) -> bytes:
    """Return the bytes at an address. If they are not those that the manifest's rows held, the build stops."""
    for _ in range(2):  # What is open may be an older file of that name.
        try:
            data = _read(container, address)
        except FileNotFoundError:
            data = None
        except BaseException:
            close_container()
            raise
        if data is not None and is_expected(data):
            return data
        close_container()
    raise BuildError(
        f"{locations.storable(os.fsdecode(container))} changed or was removed while the media in it was read. "
        "Nothing was published. Run the command again, and leave the file as it is until the build ends."
    )


def close_container() -> None:
    global _open
    container, _open = _open, None
    if container is not None:
        container.stream.close()


def _read(container: bytes, address: Address) -> bytes | None:
    global _open
    if _open is None or _open.location != container:
        close_container()
        stream = locations.open_location(os.fsdecode(container))
        _open = _OpenContainer(container, stream, ParquetValues(stream), ArrowValues(stream))
    if _open.last is None or _open.last[0] != address:
        data = _open.parquet.read(address) if isinstance(address, Cell | PageSpan) else _open.arrow.read(address)
        if data is None:
            return None
        _open.last = address, data
    return _open.last[1]
