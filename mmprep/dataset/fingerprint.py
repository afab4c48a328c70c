"""A version's fingerprint is a hash of its content, whatever files that lies in. It is made of its parts' digests."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import xxhash

from mmprep.common.arrays import list_offsets, one_array, to_numpy
from mmprep.dataset.index import TEXT


def table_digest(table: pa.Table) -> bytes:
    """Return a hash of a table's values, whatever pieces they lie in."""
    state = xxhash.xxh3_128(len(table).to_bytes(8))
    for column in table.columns:
        _add(state, one_array(column))
    return state.digest()


def summed(digests: Iterable[str]) -> str:
    """Return a hash of some hashes that is the same however they are grouped, as rejects are by their files."""
    return f"{sum(int(digest, 16) for digest in digests) % (1 << 128):032x}"


def _add(state: xxhash.xxh3_128, array: pa.Array) -> None:
    if pa.types.is_list(array.type) or pa.types.is_large_list(array.type):
        state.update(np.diff(list_offsets(array)).tobytes())
        _add(state, array.flatten())
    elif pa.types.is_string(array.type) or pa.types.is_large_string(array.type):
        wide = array.cast(TEXT)
        _, offsets, data = wide.buffers()
        ends = np.frombuffer(offsets or bytes(8), np.int64, len(wide) + 1, wide.offset * 8)
        state.update(np.diff(ends).tobytes())
        state.update((data or b"")[ends[0] : ends[-1]])
    else:
        state.update(to_numpy(array).tobytes())
