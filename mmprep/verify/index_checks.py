"""The index is held to the shards: each table is read once, and so is each shard's header.

Only a few numbers for each row stay in memory. Packs, samples and media items may lie in any shard, in any order.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor

import numpy as np
import pyarrow as pa

from mmprep.common.arrays import list_offsets, to_numpy, windows
from mmprep.common.hashing import key_of
from mmprep.dataset.codecs.registry import CODECS
from mmprep.dataset.folder import Folder
from mmprep.dataset.shards import read_header
from mmprep.dataset.version import SPLITS, Version
from mmprep.media.types import decode_plan

_BATCHES_MAPPED = 16  # at a time, since the pages of a mapped file count as the process's memory

Fault = tuple[str, str]  # a file, and what is wrong with it


def index_faults(folder: Folder, version: Version, threads: Executor) -> Iterator[Fault]:
    """Yield each table that disagrees with another, or with a shard. All the files must be intact."""
    yield from _media_faults(folder, version, threads)
    media_items = _row_count(folder, version.media_file)
    for split in SPLITS:
        yield from _sample_faults(folder, version, split, media_items, threads)


def _media_faults(folder: Folder, version: Version, threads: Executor) -> Iterator[Fault]:
    name, shards = version.media_file, _ShardNumbers()
    count = _row_count(folder, name)
    shard_of_item, claims = np.empty(count, np.int32), np.empty(count, np.uint64)
    for rows, batch in _batches(folder, name):
        shard_of_item[rows], claims[rows] = shards.of(batch), _claims(batch)

    def check(shard: str, items: np.ndarray) -> str | None:
        header = read_header(folder, shard) if shard in version.files else {}
        held = {_digest(tensor, about.shape, about.offset, about.nbytes) for tensor, about in header.items()}
        for item, claim in zip(items.tolist(), claims[items].tolist(), strict=True):
            if claim not in held:
                return f"disagrees with {shard} about media item {item:,}"
        return None

    return shards.first_fault(name, shard_of_item, check, threads)


def _claims(media: pa.RecordBatch) -> np.ndarray:
    """Return a digest of what each row says of its tensor."""
    plans, encodings, tensors, offsets, sizes = (
        media[column].to_pylist() for column in ("plan", "encoding", "tensor", "offset", "nbytes")
    )
    shapes = {plan: decode_plan(plan).shape for plan in set(plans)}
    codecs = {encoding: CODECS[encoding] for encoding in set(encodings)}
    digests = [
        _digest(tensor, codecs[encoding].tensor_shape(shapes[plan], nbytes), offset, nbytes)
        for plan, encoding, tensor, offset, nbytes in zip(plans, encodings, tensors, offsets, sizes, strict=True)
    ]
    return np.array(digests, np.uint64)


def _digest(tensor: str, shape: tuple[int, ...], offset: int, nbytes: int) -> int:
    return int.from_bytes(key_of(tensor, shape, offset, nbytes)[:8])


def _sample_faults(
    folder: Folder, version: Version, split: str, media_items: int, threads: Executor
) -> Iterator[Fault]:
    name, packs_name = version.samples_file(split), version.packs_file(split)
    count, shards = _row_count(folder, name), _ShardNumbers()
    not_once = packs_name, "does not hold each sample exactly once"

    pack_of_sample, shard_of_sample, listed_count = np.full(count, -1), np.empty(count, np.int32), 0
    for rows, packs in _batches(folder, packs_name):
        listed, sizes = to_numpy(packs["samples"].flatten()), np.diff(list_offsets(packs["samples"]))
        if not _are_below(listed, count):
            yield not_once
            return
        pack_of_sample[listed] = np.arange(rows.start, rows.stop).repeat(sizes)
        shard_of_sample[listed] = shards.of(packs).repeat(sizes)
        listed_count += len(listed)
    if listed_count != count or (pack_of_sample < 0).any():
        yield not_once
        return

    starts, lengths = np.empty(count, np.int64), np.empty(count, np.int32)
    for rows, samples in _batches(folder, name):
        if (to_numpy(samples["pack"]) != pack_of_sample[rows]).any():
            yield not_once
            return
        if not _are_below(to_numpy(samples["media"].flatten()), media_items):
            yield name, "names media that the media table lacks"
        starts[rows], lengths[rows] = to_numpy(samples["token_start"]), to_numpy(samples["length"])
    del pack_of_sample

    def check(shard: str, own: np.ndarray) -> str | None:
        fault = f"disagrees with {shard} about where its samples lie"
        tensor = read_header(folder, shard).get("sample_offsets") if shard in version.files else None
        if tensor is None:
            return fault
        offsets = np.frombuffer(folder.read_range(shard, tensor.offset, tensor.nbytes), np.int64)
        at = np.searchsorted(offsets, starts[own]).clip(0, len(offsets) - 2)
        return fault if (offsets[at] != starts[own]).any() or (np.diff(offsets)[at] != lengths[own]).any() else None

    yield from shards.first_fault(name, shard_of_sample, check, threads)


class _ShardNumbers:
    """This numbers the shards that a table names, in order of appearance."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def of(self, batch: pa.RecordBatch) -> np.ndarray:
        """Return the number of each row's shard."""
        coded = batch["shard"].dictionary_encode()
        numbers = [self._numbers.setdefault(shard, len(self._numbers)) for shard in coded.dictionary.to_pylist()]
        return np.array(numbers, np.int32)[to_numpy(coded.indices)]

    def first_fault(
        self, table: str, shard_of_row: np.ndarray, check: Callable[[str, np.ndarray], str | None], threads: Executor
    ) -> Iterator[Fault]:
        """Call `check` with each shard and its rows, and yield the first fault that it returns, if there is one."""
        ends = np.cumsum(np.bincount(shard_of_row, minlength=len(self._numbers)))
        rows = np.split(np.argsort(shard_of_row, kind="stable"), ends[:-1])
        if fault := next(filter(None, threads.map(check, self._numbers, rows)), None):
            yield table, fault


def _are_below(numbers: np.ndarray, count: int) -> bool:
    return not len(numbers) or bool(0 <= numbers.min() <= numbers.max() < count)


def _row_count(folder: Folder, name: str) -> int:
    return sum(len(batch) for _, batch in _batches(folder, name))


def _batches(folder: Folder, name: str) -> Iterator[tuple[slice, pa.RecordBatch]]:
    """Yield each record batch of a table, with the rows that it holds."""
    first = 0
    for window in windows(pa.ipc.open_file(folder.map(name)).num_record_batches, _BATCHES_MAPPED):
        reader = pa.ipc.open_file(folder.map(name))
        for batch in map(reader.get_batch, range(window.start, window.stop)):
            yield slice(first, first + len(batch)), batch
            first += len(batch)
