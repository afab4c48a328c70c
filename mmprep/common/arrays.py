"""Helpers for NumPy arrays and Arrow columns. A key is a hash of 16 bytes."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

KEY = pa.binary(16)


KEY_DTYPE = np.dtype("S16")


def table_of(rows: Sequence[dict[str, Any]], schema: pa.Schema) -> pa.Table:
    """Return `rows` as a table; a key that a row lacks is null."""
    return pa.Table.from_batches([pa.RecordBatch.from_struct_array(pa.array(rows, pa.struct(schema)))], schema)


def side_by_side(*tables: pa.Table) -> pa.Table:
    """Return the columns of all the tables. Of two with one name, the later counts."""
    return pa.table({name: table[name] for table in tables for name in table.column_names})


def one_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if isinstance(column, pa.ChunkedArray):
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return column


def to_numpy(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Return a copy. Keys become "S16", and null numbers 0."""
    array = one_array(column)
    if array.type == KEY:
        data = array.buffers()[1] or b""
        return np.frombuffer(data, KEY_DTYPE, len(array), array.offset * 16).copy()
    return (array.fill_null(0) if array.null_count else array).to_numpy(zero_copy_only=False, writable=True)


def list_offsets(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    offsets = one_array(column).offsets.to_numpy().astype(np.int64)
    return offsets - offsets[0] if len(offsets) else np.zeros(1, np.int64)


def offsets_of(counts: np.ndarray | Sequence[int]) -> np.ndarray:
    """Return where each run starts, and where the last ends: the counts 2, 3 give 0 2 5."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the ranges [start, start + count) one after another: starts 5, 0 and counts 2, 3 give 5 6 0 1 2."""
    offsets = offsets_of(counts)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], counts)


def mixed_keys(keys: np.ndarray, salts: np.ndarray) -> np.ndarray:
    """Return keys that depend on both arguments. `salts` holds one for each key, or one for all."""
    mixed = keys.view(np.uint64).reshape(-1, 2) ^ salts.view(np.uint64).reshape(-1, 2)
    return mixed.view(KEY_DTYPE).ravel()


def windows(count: int, size: int) -> Iterator[slice]:
    """Yield slices that cover `count` things, `size` at a time, for work whose memory must stay bounded."""
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def is_among(values: np.ndarray, sorted_values: np.ndarray) -> np.ndarray:
    """Return whether each value stands in `sorted_values`, with a fraction of the memory that `np.isin` takes."""
    found = np.zeros(len(values), bool)
    for window in windows(len(values) if len(sorted_values) else 0, 1 << 20):
        order = window.start + np.argsort(values[window])
        found[order] = sorted_values[np.searchsorted(sorted_values, values[order], "right") - 1] == values[order]
    return found


def first_words(keys: np.ndarray) -> np.ndarray:
    """Return the first eight bytes of each key as a number, which sorts as those bytes do."""
    return np.ascontiguousarray(keys).view(">u8")[::2].astype(np.uint64)


def key_order(keys: np.ndarray) -> np.ndarray:
    """Return the stable order that sorts keys. Numbers sort ten times as fast, so only ties are compared as bytes."""
    words = first_words(keys)
    order = np.argsort(words)
    words = words[order]
    is_tied = np.zeros(len(keys), bool)
    is_tied[1:] = words[1:] == words[:-1]
    is_tied[:-1] |= is_tied[1:]
    tied = np.sort(order[is_tied])
    order[is_tied] = tied[np.argsort(keys[tied], kind="stable")]
    return order


def first_of_each(keys: np.ndarray) -> np.ndarray:
    """Return for each key the first place where it stands: for the keys b, a, b, c that is [0, 1, 0, 3]."""
    order = key_order(keys) if keys.dtype == KEY_DTYPE else np.argsort(keys, kind="stable")
    is_first = np.ones(len(keys), bool)
    for window in windows(len(keys), 1 << 18):
        neighbours = keys[order[window.start : window.stop + 1]]
        is_first[window.start + 1 : window.stop + 1] = neighbours[1:] != neighbours[:-1]
    firsts = np.arange(len(keys))
    if not is_first.all():
        firsts[order] = order[is_first][np.cumsum(is_first) - 1]
    return firsts


def distinct(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Number the distinct keys in order of appearance. Return where each first stands, and every key's number.

    For the keys b, a, b, c that is [0, 1, 3] and [0, 1, 0, 2].
    """
    firsts = first_of_each(keys)
    is_first = firsts == np.arange(len(keys))
    return np.flatnonzero(is_first), (np.cumsum(is_first) - 1)[firsts]


def count_values(columns: Iterable[pa.ChunkedArray]) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for column in columns:
        counts.update({row["values"]: row["counts"] for row in column.value_counts().to_pylist()})
    return dict(counts.most_common())


# The driver holds a few numbers for each row. What follows keeps those narrow, and their temporary copies small.

_WINDOW = 1 << 18


def index_type(count: int) -> type[np.signedinteger]:
    """Return the narrower of the two types that can number `count` things."""
    return np.int32 if count < 1 << 31 else np.int64


def constant(value: Any, count: int, dtype: Any = None) -> np.ndarray:
    """Return a read-only array of equal values, which takes no memory."""
    return np.broadcast_to(np.asarray(value, dtype), count)


def is_constant(values: np.ndarray) -> bool:
    """Say whether an array is one that `constant` makes."""
    return len(values) > 0 and values.strides == (0,)


def by_windows(function: Callable[..., Any], *arrays: np.ndarray, dtype: Any) -> np.ndarray:
    """Return `function(*arrays)`, for a function that treats each place by itself."""
    if all(map(is_constant, arrays)):
        return constant(function(*(values[:1] for values in arrays))[0], len(arrays[0]), dtype)
    result = np.empty(len(arrays[0]), dtype)
    for window in windows(len(result), _WINDOW):
        result[window] = function(*(values[window] for values in arrays))
    return result


def taken(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Return `values[places]`, for numbers or a mask. A constant array stays one."""
    if is_constant(values):
        return constant(values[0], int(np.count_nonzero(places)) if places.dtype == bool else len(places))
    return values[places] if places.dtype == bool else by_windows(values.__getitem__, places, dtype=values.dtype)


def places_of(mask: np.ndarray) -> np.ndarray:
    """Return `np.flatnonzero(mask)`, in the `index_type`."""
    places, done = np.empty(np.count_nonzero(mask), index_type(len(mask))), 0
    for window in windows(len(mask), _WINDOW):
        found = np.flatnonzero(mask[window]) + window.start
        places[done : (done := done + len(found))] = found
    return places


def totals(labels: np.ndarray, weights: np.ndarray | None = None, *, count: int) -> np.ndarray:
    """Return `np.bincount` for `count` labels."""
    sums = np.zeros(count)
    for window in windows(len(labels), _WINDOW):
        sums += np.bincount(labels[window], None if weights is None else weights[window], count)
    return sums


def occurrences(keys: np.ndarray) -> np.ndarray:
    """Return how often each key has stood before: for the keys b, a, b, b that is [0, 0, 1, 2]."""
    order = np.argsort(keys, kind="stable")
    counts = np.empty(len(keys), np.int64)
    counts[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return counts
