"""Workers write each block's packs into token shards. A shard that an earlier build wrote is kept, and shared."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import msgspec
import numpy as np
import pyarrow as pa

from mmprep.common.arrays import list_offsets, offsets_of, one_array, ranges
from mmprep.common.hashing import checksum, key_of
from mmprep.dataset.folder import Folder
from mmprep.dataset.index import FileInfo, write_bytes
from mmprep.dataset.shards import SHARD_TOKENS, narrowed, usable_files, write_pack_shard
from mmprep.executors.base import Job
from mmprep.pipeline.work.cache import Namespace
from mmprep.pipeline.work.context import ALGORITHMS, Context
from mmprep.pipeline.work.fragments import FragmentedTable
from mmprep.pipeline.work.samples import Packs, Samples
from mmprep.pipeline.work.tokens import TOKENS, Tokens

_WINDOW_TOKENS = 1 << 22


class _Receipt(msgspec.Struct, frozen=True):
    """A work file keeps this, under a hash of the tokens that went into the shard."""

    name: str
    info: FileInfo


@dataclass(frozen=True)
class _Content:
    """A shard's samples are these results of these files of the token cache."""

    files: list[str]
    results: np.ndarray
    lengths: np.ndarray
    position_rows: int


class TokenShards:
    """Where each pack and each sample lies is known at once, and the shards' names once `jobs` have run."""

    def __init__(self, context: Context, tokens: Tokens, samples: Samples, packs: Packs) -> None:
        self._context, self._tokens, self._samples, self._packs = context, tokens, samples, packs
        pack_tokens = packs.sums(samples.lengths)
        self.packs = [block[run] for block in packs.blocks for run in _runs(pack_tokens[block])]  # of each shard
        self.shard_of_pack = np.empty(len(packs), np.int32)
        self.token_starts = np.empty(len(samples), np.int64)
        for number, held in enumerate(self.packs):
            members = packs.samples_of(held)
            self.shard_of_pack[held] = number
            self.token_starts[members] = offsets_of(samples.lengths[members])[:-1]
        self.names = [""] * len(self.packs)
        self.files: dict[str, FileInfo] = {}

    def missing(self) -> dict[int, str]:
        """Take up the shards that are there already. Return the others' numbers, each with its receipt's prefix."""
        folder, cached = self._context.folder, self._context.cache.files_by_key(Namespace.SHARDS)
        keys = [_key(self._content(number)) for number in range(len(self.packs))]
        found = {number: name for number, key in enumerate(keys) if (name := cached.get(key))}
        receipts = {number: _read_receipt(folder, name) for number, name in found.items()}
        usable = usable_files(folder, {receipt.name: receipt.info for receipt in receipts.values()})
        for number, receipt in receipts.items():
            if receipt.name in usable:
                self.take_up(number, found[number])
                self._context.done.packs_reused += len(self.packs[number])
        return {number: Namespace.SHARDS.prefix(key) for number, key in enumerate(keys) if not self.names[number]}

    def job(self, number: int, prefix: str) -> Job:
        """Return the job that writes a shard. Its result is for `take_up`."""
        return Job(_write_shard, (self._context.folder, prefix, self._content(number)), label=number)

    def take_up(self, number: int, receipt_name: str) -> None:
        receipt = _read_receipt(self._context.folder, receipt_name)
        self.names[number], self.files[receipt.name] = receipt.name, receipt.info
        self._context.cache.keep([receipt_name])

    def _content(self, number: int) -> _Content:
        members = self._packs.samples_of(self.packs[number])
        files, results = self._tokens.results.local_rows(
            self._tokens.result_of_candidate[self._samples.candidates[members]]
        )
        return _Content(files, results, self._samples.lengths[members], self._context.family.position_rows)


def _runs(pack_tokens: np.ndarray) -> Iterator[slice]:
    """Yield runs of packs. Each ends with the pack that brings it to `SHARD_TOKENS`."""
    tokens_before, first = offsets_of(pack_tokens), 0
    while first < len(pack_tokens):
        stop = min(int(np.searchsorted(tokens_before, tokens_before[first] + SHARD_TOKENS)), len(pack_tokens))
        yield slice(first, stop)
        first = stop


def _key(content: _Content) -> bytes:
    """A work file's name is its checksum, so the names stand for the tokens."""
    return key_of(ALGORITHMS["pack"], content.files, checksum(content.results.data), content.position_rows)


def _read_receipt(folder: Folder, name: str) -> _Receipt:
    return msgspec.json.decode(folder.read(name), type=_Receipt)


# What follows runs in a worker.


def _write_shard(folder: Folder, prefix: str, content: _Content) -> str:
    cache, offsets = FragmentedTable(folder, content.files, TOKENS), offsets_of(content.lengths)
    total = offsets[-1]
    ids, flags = np.empty(total, np.int32), np.empty(total, np.uint8)
    positions = np.empty((total, content.position_rows), np.int32)

    # Tokens are gathered from the cache a window at a time, so that no second copy of the shard is held.
    window_starts = np.searchsorted(offsets, np.arange(0, total, _WINDOW_TOKENS))
    for first, stop in pairwise(np.unique([*window_starts, len(content.results)])):
        span = slice(offsets[first], offsets[stop])
        table = cache.take(content.results[first:stop], ["input_ids", "token_flags", "positions"])
        ids[span], flags[span] = _flat(table["input_ids"]), _flat(table["token_flags"])
        if content.position_rows:
            _fill_positions(positions[span], table["positions"], content.lengths[first:stop])

    tensors = {"input_ids": narrowed(ids), "token_flags": flags, "sample_offsets": offsets}
    if content.position_rows:
        tensors["positions"] = narrowed(positions)
    return write_bytes(folder, prefix, msgspec.json.encode(_Receipt(*write_pack_shard(folder, tensors))), ".json")


def _flat(lists: pa.ChunkedArray) -> np.ndarray:
    return one_array(lists).flatten().to_numpy()


def _fill_positions(target: np.ndarray, stored: pa.ChunkedArray, lengths: np.ndarray) -> None:
    """Fill `target` [tokens, rows]. A sample without media has no stored positions, and its tokens count up from 0."""
    target[:] = ranges(np.zeros_like(lengths), lengths)[:, None]
    has_positions = np.diff(list_offsets(stored)) > 0
    target[np.repeat(has_positions, lengths)] = _flat(stored).reshape(-1, target.shape[1])
