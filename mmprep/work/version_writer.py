"""The work tables are joined into a version's token shards and index tables."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import pyarrow as pa

from mmprep.codes import code_of
from mmprep.store import schemas
from mmprep.store.fingerprint import Fingerprint
from mmprep.store.media_writer import shards_of
from mmprep.store.pack_shards import SHARD_TOKENS, narrowed, write_pack_shard
from mmprep.store.tables import FileInfo, distinct, list_offsets, offsets_of, one_array, ranges, windows, write_index
from mmprep.store.version import SPLITS
from mmprep.work.context import Context
from mmprep.work.items import Items
from mmprep.work.ledger import Ledger
from mmprep.work.packs import Packs
from mmprep.work.samples import Samples
from mmprep.work.tokens import MEDIA_TOKEN_COUNTS, Tokens

_WINDOW = 1 << 15
_WINDOW_TOKENS = 1 << 22


@dataclass(frozen=True)
class Results:
    """This is what the stages before packing have made."""

    ledger: Ledger
    items: Items
    tokens: Tokens
    samples: Samples


@dataclass
class Written:
    """These are a version's files, which no reader sees until dataset.json names them."""

    tables: dict[str, str] = field(default_factory=dict)
    files: dict[str, FileInfo] = field(default_factory=dict)
    warnings: Counter[str] = field(default_factory=Counter)  # the number of samples with each code
    encodings: set[str] = field(default_factory=set)
    fingerprint: Fingerprint = field(default_factory=Fingerprint)


class VersionWriter:
    def __init__(self, context: Context, results: Results, packs: Packs) -> None:
        self._context, self._packs = context, packs
        self._ledger, self._plans = results.ledger, results.ledger.plans
        self._items, self._tokens, self._samples = results.items, results.tokens, results.samples
        self._written = Written()

        # Writing the token shards fills these in, for the index.
        self._shards: list[str] = []
        self._shard_of_pack = np.empty(len(packs), np.int32)
        self._token_starts = np.empty(len(self._samples), np.int64)

        # The media table has a row for each item that a sample uses, in order of first use.
        uses = self._tokens.kept_requests(self._plans, self._samples.entries)
        first_uses, self._media_row_of_use = distinct(self._items.item_of_request[uses])
        self._request_of_media_row = uses[first_uses]
        self._use_offsets = offsets_of(self._tokens.column("media_count", self._samples.entries))

    def write(self) -> Written:
        with self._context.reporter.progress("Writing packs", len(self._packs), "packs") as advance:
            for packs in self._packs_by_shard():
                self._write_shard(packs)
                advance(packs.stop - packs.start)
            self._write_table("media", schemas.MEDIA, self._media_pieces())
            self._write_table("rejects", schemas.REJECTS, self._reject_pieces())
            for number, split in enumerate(SPLITS):
                self._write_table(f"samples/{split}", schemas.SAMPLES, self._sample_pieces(number))
                self._write_table(f"packs/{split}", schemas.PACKS, self._pack_pieces(number))
        return self._written

    def _packs_by_shard(self) -> Iterator[slice]:
        """Yield runs of packs. Each ends with the pack that brings it to `SHARD_TOKENS`."""
        tokens_before = offsets_of(self._packs.sums(self._samples.lengths))
        first = 0
        while first < len(self._packs):
            stop = min(int(np.searchsorted(tokens_before, tokens_before[first] + SHARD_TOKENS)), len(self._packs))
            yield slice(first, stop)
            first = stop

    def _write_shard(self, packs: slice) -> None:
        samples, position_rows = self._packs.samples_of(packs), self._context.family.position_rows
        offsets = offsets_of(self._samples.lengths[samples])
        total = offsets[-1]
        ids, flags = np.empty(total, np.int32), np.empty(total, np.uint8)
        positions = np.empty((total, position_rows), np.int32)

        # Tokens are gathered from the cache a window at a time, so that no second copy of the shard is held.
        window_starts = np.searchsorted(offsets, np.arange(0, total, _WINDOW_TOKENS))
        for first, stop in pairwise(np.unique([*window_starts, len(samples)])):
            entries, span = self._samples.entries[samples[first:stop]], slice(offsets[first], offsets[stop])
            table = self._tokens.take(entries, ["input_ids", "token_flags", "positions"])
            ids[span], flags[span] = _flat(table["input_ids"]), _flat(table["token_flags"])
            if position_rows:
                _fill_positions(positions[span], table["positions"], np.diff(offsets[first : stop + 1]))

        tensors = {"input_ids": narrowed(ids), "token_flags": flags, "sample_offsets": offsets}
        if position_rows:
            tensors["positions"] = narrowed(positions)
        name, info = write_pack_shard(self._context.folder, tensors)
        self._token_starts[samples] = offsets[:-1]
        self._shard_of_pack[packs] = len(self._shards)
        self._shards.append(name)
        self._written.files[name] = info

    def _write_table(self, title: str, schema: pa.Schema, pieces: Iterator[pa.Table]) -> None:
        name, info = write_index(self._context.folder, f"index/{title.replace('/', '-')}-", schema, pieces)
        self._written.tables[title], self._written.files[name] = name, info

    def _media_pieces(self) -> Iterator[pa.Table]:
        for window in windows(len(self._request_of_media_row), _WINDOW):
            requests = self._request_of_media_row[window]
            records = self._items.records_of(requests)
            self._written.files |= shards_of(records)
            self._written.encodings.update(records["encoding"].to_pylist())
            table = _side_by_side(records, self._plans.requests.take(requests, ["kind", "path", "plan"]))
            self._written.fingerprint.add_media(table, self._context.recipe.decode.store)
            yield table

    def _reject_pieces(self) -> Iterator[pa.Table]:
        for table in self._ledger.rejects():
            self._written.fingerprint.add("rejects", table, ["id", "line", "part", "reason"])
            yield table

    def _packs_of(self, split: int) -> range:
        split_of_pack = self._samples.splits[self._packs.first_samples]
        return range(*np.searchsorted(split_of_pack, [split, split + 1]))

    def _sample_pieces(self, split: int) -> Iterator[pa.Table]:
        of_split, first_pack = np.flatnonzero(self._samples.splits == split), self._packs_of(split).start
        for fragment, held in self._plans.entries.by_fragment(self._samples.entries[of_split]):
            samples = of_split[held]
            entries = self._samples.entries[samples]
            of_rows = self._plans.with_row_columns(
                fragment, entries, ["id", "source", "line", "group", "extras", "row_hash", "source_name", "output"]
            )
            of_tokens = self._tokens.take(
                entries, ["digest", "length", "details", "warnings", "trained_tokens", *MEDIA_TOKEN_COUNTS]
            )
            plan_warnings = self._plans.entries.take(entries, ["warnings"])["warnings"]
            own = {
                "warnings": self._all_warnings(plan_warnings, of_tokens["warnings"]),
                "pack": self._packs.pack_of_sample[samples] - first_pack,
                "token_start": self._token_starts[samples],
                "media": self._media_rows_of(samples),
            }
            table = _side_by_side(of_rows, of_tokens.drop_columns("warnings"), pa.table(own))
            columns = ["id", "line", "part", "group", "extras", "digest", "warnings", "pack", "media"]
            self._written.fingerprint.add(SPLITS[split], table, columns)
            yield table

    def _media_rows_of(self, samples: np.ndarray) -> pa.Array:
        counts = self._use_offsets[samples + 1] - self._use_offsets[samples]
        uses = ranges(self._use_offsets[samples], counts)
        return pa.LargeListArray.from_arrays(offsets_of(counts), self._media_row_of_use[uses])

    def _all_warnings(self, of_plans: pa.ChunkedArray, of_tokens: pa.ChunkedArray) -> pa.Array:
        """Join each sample's warnings from the two stages that give them, and count the codes."""
        if not list_offsets(of_plans)[-1] and not list_offsets(of_tokens)[-1]:
            return one_array(of_plans)
        joined = [first + second for first, second in zip(of_plans.to_pylist(), of_tokens.to_pylist(), strict=True)]
        for warnings in joined:
            self._written.warnings.update(set(map(code_of, warnings)))
        return pa.array(joined, schemas.WARNINGS)

    def _pack_pieces(self, split: int) -> Iterator[pa.Table]:
        packs, samples, of_split = self._packs, self._samples, self._packs_of(split)
        table_row_of_sample = np.cumsum(samples.splits == split) - 1
        sums = {name: packs.sums(self._tokens.column(name, samples.entries)) for name in MEDIA_TOKEN_COUNTS}
        sums["tokens"] = packs.sums(samples.lengths)
        group_names, shards = pa.array(samples.group_names, schemas.TEXT), pa.array(self._shards, schemas.TEXT)
        first_samples = packs.first_samples
        for start in of_split[::_WINDOW]:
            window = slice(start, min(start + _WINDOW, of_split.stop))
            offsets = packs.offsets[window.start : window.stop + 1] - packs.offsets[window.start]
            columns = {
                "samples": pa.LargeListArray.from_arrays(offsets, table_row_of_sample[packs.samples_of(window)]),
                "shard": shards.take(self._shard_of_pack[window]),
                "group": group_names.take(samples.groups[first_samples[window]]),
                "bucket": samples.buckets[first_samples[window]],
            }
            yield pa.table(columns | {name: values[window] for name, values in sums.items()})


def _flat(lists: pa.ChunkedArray) -> np.ndarray:
    return one_array(lists).flatten().to_numpy()


def _fill_positions(target: np.ndarray, stored: pa.ChunkedArray, lengths: np.ndarray) -> None:
    """Fill `target` [tokens, rows]. A sample without media has no stored positions, and its tokens count up from 0."""
    target[:] = ranges(np.zeros_like(lengths), lengths)[:, None]
    has_positions = np.diff(list_offsets(stored)) > 0
    target[np.repeat(has_positions, lengths)] = _flat(stored).reshape(-1, target.shape[1])


def _side_by_side(*tables: pa.Table) -> pa.Table:
    return pa.table({name: table[name] for table in tables for name in table.column_names})
