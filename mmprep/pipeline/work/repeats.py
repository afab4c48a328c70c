"""Equal keys are found among more than memory should hold, by a partitioned hash join through a scratch file."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from mmprep.common.arrays import KEY_DTYPE, first_of_each, first_words, index_type, offsets_of, windows

_HELD_KEYS = 1 << 18
_RECORD = np.dtype([("key", KEY_DTYPE), ("place", np.int64)])


def first_places(pieces: Iterable[np.ndarray], count: int, scratch: Path) -> np.ndarray:
    """Return for each of `count` keys the first place where it stands, as `first_of_each` does."""
    firsts = np.empty(count, index_type(count))
    for records in _partitions(_batches(pieces), -(-count // _HELD_KEYS), scratch):
        firsts[records["place"]] = records["place"][first_of_each(np.ascontiguousarray(records["key"]))]
    return firsts


def is_own_place(firsts: np.ndarray) -> np.ndarray:
    """Return whether each key stands for the first time, given its first place."""
    is_first = np.empty(len(firsts), bool)
    for window in windows(len(firsts), _HELD_KEYS):
        is_first[window] = firsts[window] == np.arange(window.start, window.stop)
    return is_first


def _batches(pieces: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    waiting: list[np.ndarray] = []
    first = stop = 0
    for keys in pieces:
        waiting.append(records := np.empty(len(keys), _RECORD))
        records["key"], records["place"] = keys, np.arange(stop, stop := stop + len(keys))
        if stop - first >= _HELD_KEYS:
            yield np.concatenate(waiting)
            waiting, first = [], stop
    if waiting:
        yield np.concatenate(waiting)


def _partitions(batches: Iterator[np.ndarray], count: int, scratch: Path) -> Iterator[np.ndarray]:
    """Yield the records in groups, each in the order of their places. Equal keys are in one group."""
    if count <= 1:
        yield from batches
        return
    with tempfile.TemporaryFile(dir=scratch) as file:
        bounds = []  # for each batch: where each partition's records begin in the file
        for records in batches:
            partitions = (first_words(records["key"]) % np.uint64(count)).astype(np.int64)
            bounds.append(file.tell() + _RECORD.itemsize * offsets_of(np.bincount(partitions, minlength=count)))
            file.write(records[np.argsort(partitions, kind="stable")].tobytes())
        for number in range(count):
            data = bytearray()
            for own in bounds:
                file.seek(own[number])
                data += file.read(own[number + 1] - own[number])
            yield np.frombuffer(data, _RECORD)
