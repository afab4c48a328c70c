"""Workers write the packs into token shards, each with its parts of the index. Versions share those files."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import msgspec
import numpy as np
import pyarrow as pa

from mmprep.codes import code_of
from mmprep.common.arrays import distinct, list_offsets, offsets_of, one_array, ranges, side_by_side
from mmprep.common.hashing import checksum, key_of
from mmprep.dataset.folder import Folder
from mmprep.dataset.index import (
    MEDIA_TOKEN_COUNTS,
    SPLITS,
    WARNINGS,
    FileInfo,
    serialized,
    tensors_in,
    write_bytes,
)
from mmprep.dataset.parts import Part, PartEntry, PartWriter
from mmprep.dataset.paths import PublishedPaths
from mmprep.dataset.shards import narrowed, pack_checksums, write_pack_shard
from mmprep.packing.order import inverse
from mmprep.pipeline.work.fragments import Selection
from mmprep.pipeline.work.plans import CANDIDATES
from mmprep.pipeline.work.rows import ROWS
from mmprep.pipeline.work.tokens import TOKENS

_WINDOW_TOKENS = 1 << 22
_OF_ROWS = ["id", "source", "line", "group", "extras", "row_hash", "source_name", "output"]
_OF_TOKENS = ["length", "details", "warnings", "trained_tokens", *MEDIA_TOKEN_COUNTS]


@dataclass(frozen=True)
class ShardContent:
    """This is all that a token shard and its parts are made of. Its samples stand pack by pack."""

    rows: Selection  # These three have one row for each sample.
    candidates: Selection
    tokens: Selection
    lengths: np.ndarray
    ranks: np.ndarray  # each sample's place among these in manifest order
    pack_sizes: np.ndarray  # in samples
    pack_splits: np.ndarray
    media: pa.Table  # the items that the samples use, as rows of `MEDIA`
    media_counts: np.ndarray  # of each sample
    uses: np.ndarray  # their rows of `media`, one sample after another
    source_weights: np.ndarray | None  # of each sample; None if the dataset has no loss weights
    position_rows: int
    paths: PublishedPaths
    has_stable_bytes: bool

    def key(self) -> bytes:
        """A work file's name is its checksum, so the names stand for what they hold."""
        selections = self.rows, self.candidates, self.tokens
        arrays = [each.rows for each in selections]
        arrays += [self.ranks, self.pack_sizes, self.pack_splits, self.media_counts, self.uses]
        return key_of(
            [each.names for each in selections],
            [checksum(np.ascontiguousarray(values, np.int64).data) for values in arrays],
            checksum(serialized(self.media)),
            None if self.source_weights is None else checksum(self.source_weights.data),
            (self.position_rows, self.paths.base, self.paths.names, self.has_stable_bytes),
        )


class Receipt(msgspec.Struct, frozen=True):
    """A work file keeps this, under the key of the shard's content."""

    parts: list[PartEntry]  # one for each split that has packs in the shard
    files: dict[str, FileInfo]
    warnings: dict[str, int]  # the number of samples with each code
    encodings: list[str]


# What follows runs in a worker.


def write_shard(folder: Folder, prefix: str, content: ShardContent) -> tuple[str, bool]:
    """Write a token shard and its parts. Return the receipt's file, and whether the shard was there already."""
    tensors = _token_tensors(folder, content)
    shard, info, was_there = write_pack_shard(folder, tensors)
    bounds = tensors["sample_offsets"][offsets_of(content.pack_sizes)]
    packs = pa.table(
        {
            "shard": [shard] * len(content.pack_sizes),
            "tokens": np.diff(bounds),
            "checksum": pack_checksums(tensors, pairwise(bounds.tolist())),
        }
    )
    del tensors

    samples, warnings = _samples(folder, content)
    writer = PartWriter(folder, content.paths, has_stable_bytes=content.has_stable_bytes)
    parts = list(map(writer.write, _parts(content, samples, packs)))
    encodings = sorted(tensors_in(content.media)["encoding"].unique().to_pylist())
    receipt = Receipt(parts, writer.files | {shard: info}, warnings, encodings)
    return write_bytes(folder, prefix, msgspec.json.encode(receipt), ".json"), was_there


def _token_tensors(folder: Folder, content: ShardContent) -> dict[str, np.ndarray]:
    cache, offsets = content.tokens.table(folder, TOKENS), offsets_of(content.lengths)
    total = offsets[-1]
    ids, flags = np.empty(total, np.int32), np.empty(total, np.uint8)
    positions = np.empty((total, content.position_rows), np.int32)

    weights = None if content.source_weights is None else np.repeat(content.source_weights, content.lengths)
    # Tokens are gathered from the cache a window at a time, so that no second copy of the shard is held.
    window_starts = np.searchsorted(offsets, np.arange(0, total, _WINDOW_TOKENS))
    for first, stop in pairwise(np.unique([*window_starts, len(content.lengths)])):
        span = slice(offsets[first], offsets[stop])
        table = cache.take(content.tokens.rows[first:stop], ["input_ids", "token_flags", "positions", "loss_weights"])
        ids[span], flags[span] = _flat(table["input_ids"]), _flat(table["token_flags"])
        if content.position_rows:
            _fill_positions(positions[span], table["positions"], content.lengths[first:stop])
        if weights is not None:
            has_own = np.diff(list_offsets(table["loss_weights"])) > 0
            weights[span][np.repeat(has_own, content.lengths[first:stop])] *= _flat(table["loss_weights"])

    tensors = {"input_ids": narrowed(ids), "token_flags": flags, "sample_offsets": offsets}
    if content.position_rows:
        tensors["positions"] = narrowed(positions)
    if weights is not None:
        tensors["loss_weights"] = weights
    return tensors


def _flat(lists: pa.ChunkedArray) -> np.ndarray:
    return one_array(lists).flatten().to_numpy()


def _fill_positions(target: np.ndarray, stored: pa.ChunkedArray, lengths: np.ndarray) -> None:
    """Fill `target` [tokens, rows]. A sample without media has no stored positions, and its tokens count up from 0."""
    target[:] = ranges(np.zeros_like(lengths), lengths)[:, None]
    has_positions = np.diff(list_offsets(stored)) > 0
    target[np.repeat(has_positions, lengths)] = _flat(stored).reshape(-1, target.shape[1])


def _samples(folder: Folder, content: ShardContent) -> tuple[pa.Table, Counter[str]]:
    """Join the work tables. Return the samples, and how many have each warning."""
    of_rows = content.rows.take(folder, ROWS, _OF_ROWS)
    of_candidates = content.candidates.take(folder, CANDIDATES, ["part", "warnings"])
    of_tokens = content.tokens.take(folder, TOKENS, _OF_TOKENS)
    warnings, counts = of_candidates["warnings"], Counter[str]()
    if list_offsets(warnings)[-1] or list_offsets(of_tokens["warnings"])[-1]:
        joined = [a + b for a, b in zip(warnings.to_pylist(), of_tokens["warnings"].to_pylist(), strict=True)]
        counts.update(code for own in joined for code in sorted(set(map(code_of, own))))
        warnings = pa.array(joined, WARNINGS)
    own = pa.table({"warnings": warnings, "token_start": offsets_of(content.lengths)[:-1]})
    return side_by_side(of_rows, of_candidates, of_tokens, own), counts


def _parts(content: ShardContent, samples: pa.Table, packs: pa.Table) -> Iterator[Part]:
    """Yield each split's part. Its samples are in manifest order, and its items in the order of their first use."""
    first_uses = offsets_of(content.media_counts)
    for split in np.unique(content.pack_splits).tolist():
        is_own = content.pack_splits == split
        sizes, members = content.pack_sizes[is_own], np.flatnonzero(np.repeat(is_own, content.pack_sizes))
        order = np.argsort(content.ranks[members])
        chosen, counts = members[order], content.media_counts[members[order]]
        uses = content.uses[ranges(first_uses[chosen], counts)]
        first_of_item, row_of_use = distinct(uses)
        numbers = {
            "pack": np.repeat(np.arange(len(sizes)), sizes)[order],
            "media": pa.LargeListArray.from_arrays(offsets_of(counts), row_of_use),
        }
        listed = pa.table({"samples": pa.LargeListArray.from_arrays(offsets_of(sizes), inverse(order))})
        yield Part(
            SPLITS[split],
            samples=side_by_side(samples.take(chosen), pa.table(numbers)),
            packs=side_by_side(packs.filter(is_own), listed),
            media=content.media.take(uses[first_of_item]),
        )
