"""The samples of two versions are compared: which were added, which removed, and what changed in the others."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mmprep.common.arrays import list_offsets, occurrences, one_array, to_numpy
from mmprep.dataset.index import SPLITS, TEXT, tensors_in
from mmprep.dataset.reader import Reader
from mmprep.inspect.repeated_answers import SampleTokens, span_hashes


def mixed(*columns: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of each row of some columns of whole numbers."""
    hashes = np.zeros(len(columns[0]), np.uint64)
    for values in columns:
        hashes = (hashes + values.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(29)
    return hashes


def shared_numbers(old: pa.ChunkedArray, new: pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
    """Number the values of two columns, so that equal values have equal numbers in both."""
    coded = one_array(pa.chunked_array([*old.chunks, *new.chunks], old.type)).dictionary_encode(null_encoding="encode")
    numbers = to_numpy(coded.indices)
    return numbers[: len(old)], numbers[len(old) :]


class Matching:
    def __init__(self, old_count: int, new_count: int) -> None:
        self.new_of_old, self.old_of_new = np.full(old_count, -1), np.full(new_count, -1)

    def unpaired(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the old rows and the new rows that have no partner so far."""
        return np.flatnonzero(self.new_of_old < 0), np.flatnonzero(self.old_of_new < 0)

    def pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the paired rows, in the order of the new ones."""
        new = np.flatnonzero(self.old_of_new >= 0)
        return self.old_of_new[new], new

    def pair(self, old: np.ndarray, old_keys: np.ndarray, new: np.ndarray, new_keys: np.ndarray) -> None:
        """Pair those of these rows whose keys are equal. Rows with one key are paired in order."""
        _, in_old, in_new = np.intersect1d(_numbered(old_keys), _numbered(new_keys), True, return_indices=True)
        self.new_of_old[old[in_old]], self.old_of_new[new[in_new]] = new[in_new], old[in_old]

    def pair_rest(self, old_keys: np.ndarray, new_keys: np.ndarray) -> None:
        """Pair the rows that are left, given a key for every row."""
        old, new = self.unpaired()
        self.pair(old, old_keys[old], new, new_keys[new])

    def gaps(self) -> tuple[np.ndarray, np.ndarray]:
        """Return for each unpaired row a key of its gap: of the pair before the gap, and of the gap's length."""
        old, new = self.unpaired()
        old_before = _last_paired(self.new_of_old)[old]
        new_before = np.append(self.old_of_new, -1)[_last_paired(self.old_of_new)[new]]  # as an old row, too
        return _with_counts(old_before), _with_counts(new_before)


def _numbered(keys: np.ndarray) -> np.ndarray:
    """Make keys distinct, by mixing in how often each has stood before."""
    return mixed(keys, occurrences(keys))


def _last_paired(partners: np.ndarray) -> np.ndarray:
    """Return for each row the last one up to it that has a partner, or -1."""
    return np.maximum.accumulate(np.where(partners >= 0, np.arange(len(partners)), -1))


def _with_counts(values: np.ndarray) -> np.ndarray:
    _, numbers, counts = np.unique(values, return_inverse=True, return_counts=True)
    return mixed(values, counts[numbers])


class Side:
    """The samples of both splits of one version are numbered as one table, the train split's first."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.table = pa.concat_tables([reader.samples(split).table for split in SPLITS])
        self.splits = np.repeat([0, 1], [reader.samples(split).rows for split in SPLITS])
        self._tokens = [SampleTokens(reader, split) for split in SPLITS]

    def numbers(self, column: str) -> np.ndarray:
        return to_numpy(self.table[column])

    @property
    def token_places(self) -> np.ndarray:
        """A shard is named by its content, so samples at equal places have equal tokens."""
        shards = [np.array([int(name[6:22], 16) for name in each.shards], np.uint64) for each in self._tokens]
        of_sample = [hashes[each.shard_of_sample] for hashes, each in zip(shards, self._tokens, strict=True)]
        return mixed(np.concatenate(of_sample), self.numbers("token_start"), self.numbers("length"))

    def token_hashes(self, samples: np.ndarray) -> np.ndarray:
        hashes = np.empty(len(samples), np.uint64)
        for split, tokens in enumerate(self._tokens):
            is_own = self.splits[samples] == split
            hashes[is_own] = tokens.hashes(samples[is_own] - np.searchsorted(self.splits, split))
        return hashes

    def media_hashes(self, number_of_item: np.ndarray) -> np.ndarray:
        """Return a hash of each sample's list of media, given a number that stands for each item."""
        lists = one_array(self.table["media"])
        offsets, hashes = list_offsets(lists), np.zeros(len(self.table), np.uint64)
        samples = np.flatnonzero(np.diff(offsets))
        items = number_of_item[to_numpy(lists.flatten())].astype(np.int64)
        hashes[samples] = span_hashes(items, offsets[samples], offsets[samples + 1])
        return hashes

    def describe(self, sample: int) -> dict[str, Any]:
        (row,) = self.table.select(["id", "source", "line", "part"]).slice(sample, 1).to_pylist()
        split = int(self.splits[sample])
        return row | {"split": SPLITS[split], "sample": sample - int(np.searchsorted(self.splits, split))}


@dataclass(frozen=True)
class SampleChanges:
    removed: np.ndarray  # samples of the old version
    added: np.ndarray  # samples of the new version
    paired: np.ndarray  # the other samples of the new version
    differences: dict[str, np.ndarray]  # "tokens", "media" and so on → whether that changed, for each of `paired`


def compare_samples(old: Side, new: Side) -> SampleChanges:
    requested, stored = _media_hashes(old, new, ["key"]), _media_hashes(old, new, ["plan", "tensor"])
    matching = _match(old, new, stored)
    before, after = matching.pairs()
    tokens_differ = old.token_places[before] != new.token_places[after]
    tokens_differ[tokens_differ] = old.token_hashes(before[tokens_differ]) != new.token_hashes(after[tokens_differ])
    differences = {
        "tokens": tokens_differ,
        # Another file may give the same pixels, and another encoder other bytes for the same request.
        "media": (requested[0][before] != requested[1][after]) & (stored[0][before] != stored[1][after]),
        "split": old.splits[before] != new.splits[after],
    }
    for column in ("id", "group", "extras", "details"):
        differences[column] = to_numpy(pc.not_equal(old.table[column].take(before), new.table[column].take(after)))
    differences["id"] &= has_own_id(old.table)[before] | has_own_id(new.table)[after]
    return SampleChanges(*matching.unpaired(), after, differences)


def has_own_id(table: pa.Table) -> np.ndarray:
    """Return whether each row has an id of its own, and not its file and line, which move as rows come and go."""
    sources = one_array(table["source"]).dictionary_encode()
    names = pa.array(map(os.path.basename, sources.dictionary.to_pylist()), TEXT).take(sources.indices)
    places = pc.binary_join_element_wise(names, table["line"].cast(TEXT), pa.scalar(":", TEXT))
    return to_numpy(pc.not_equal(table["id"], places))


def pair_by_id(matching: Matching, old: pa.Table, new: pa.Table) -> None:
    """Pair the rows that are left and have equal ids of their own, those of one file first."""
    ids, sources = (shared_numbers(old[column], new[column]) for column in ("id", "source"))
    parts = to_numpy(old["part"]), to_numpy(new["part"])
    is_own = has_own_id(old), has_own_id(new)
    for columns in ((ids, parts, sources), (ids, parts)):
        old_keys, new_keys = (mixed(*side) for side in zip(*columns, strict=True))
        before, after = (rows[own[rows]] for rows, own in zip(matching.unpaired(), is_own, strict=True))
        matching.pair(before, old_keys[before], after, new_keys[after])


def _match(old: Side, new: Side, media: list[np.ndarray]) -> Matching:
    """Pair samples by their row's text, then by id, then by content, and last by their place between pairs."""
    matching, sides = Matching(len(old.table), len(new.table)), (old, new)
    sources = shared_numbers(old.table["source"], new.table["source"])
    ids = shared_numbers(old.table["id"], new.table["id"])
    rows = [
        mixed(side.numbers("row_hash"), side.numbers("part"), np.where(has_own_id(side.table), own, -1))
        for side, own in zip(sides, ids, strict=True)
    ]
    if old.numbers("output").any() or new.numbers("output").any():  # A transform may now make other rows of a line.
        tokens = [side.token_hashes(np.arange(len(side.table))) for side in sides]
        matching.pair_rest(*map(mixed, rows, tokens, media, (old.splits, new.splits)))
    matching.pair_rest(mixed(rows[0], sources[0], old.splits), mixed(rows[1], sources[1], new.splits))
    matching.pair_rest(*rows)
    if not all(map(len, matching.unpaired())):
        return matching
    pair_by_id(matching, old.table, new.table)

    before, after = matching.unpaired()
    contents = mixed(old.token_hashes(before), media[0][before]), mixed(new.token_hashes(after), media[1][after])
    matching.pair(before, contents[0], after, contents[1])

    # A row without an id was edited if as many rows took the place of its run, as a diff of the two files would say.
    (before, after), gaps = matching.unpaired(), matching.gaps()
    keys = mixed(gaps[0], sources[0][before]), mixed(gaps[1], sources[1][after])
    is_nameless = ~has_own_id(old.table)[before], ~has_own_id(new.table)[after]
    matching.pair(before[is_nameless[0]], keys[0][is_nameless[0]], after[is_nameless[1]], keys[1][is_nameless[1]])
    return matching


def _media_hashes(old: Side, new: Side, columns: list[str]) -> list[np.ndarray]:
    """Return for each side a hash of each sample's media, by these columns of the media table."""
    tables = [_items(side.reader) for side in (old, new)]
    numbers = zip(*(shared_numbers(tables[0][column], tables[1][column]) for column in columns), strict=True)
    return [side.media_hashes(mixed(*own)) for side, own in zip((old, new), numbers, strict=True)]


def _items(reader: Reader) -> pa.Table:
    """Return each item's key and its plan, with the names of its stored tensors as one text."""
    items = reader.items.select(["key", "plan", "tensors"])
    names = pa.ListArray.from_arrays(list_offsets(items["tensors"]), one_array(tensors_in(items)["tensor"]))
    return items.append_column("tensor", pc.binary_join(names, " "))
