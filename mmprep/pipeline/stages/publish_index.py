"""The work tables are joined into a version's token shards and index tables."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, starmap

import numpy as np
import pyarrow as pa

from mmprep.codes import code_of
from mmprep.common.arrays import distinct, list_offsets, offsets_of, one_array, ranges, side_by_side, to_numpy, windows
from mmprep.dataset.fingerprint import Fingerprint
from mmprep.dataset.index import MEDIA, PACKS, REJECTS, SAMPLES, TEXT, WARNINGS, FileInfo, index_batches, write_index
from mmprep.dataset.version import SPLITS
from mmprep.executors.base import Job
from mmprep.executors.supervision import run_or_stop
from mmprep.pipeline.stages.publish_shards import TokenShards
from mmprep.pipeline.work.cache import Namespace
from mmprep.pipeline.work.context import Context
from mmprep.pipeline.work.fragments import FragmentedTable
from mmprep.pipeline.work.items import Items
from mmprep.pipeline.work.ledger import Ledger
from mmprep.pipeline.work.media_writer import shards_of
from mmprep.pipeline.work.plans import with_row_columns
from mmprep.pipeline.work.samples import Packs, Samples
from mmprep.pipeline.work.tokens import MEDIA_TOKEN_COUNTS, Tokens

_WINDOW = 1 << 15


@dataclass(frozen=True)
class StageOutputs:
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
    def __init__(self, context: Context, outputs: StageOutputs, packs: Packs) -> None:
        self._context, self._packs = context, packs
        self._ledger, self._plans = outputs.ledger, outputs.ledger.plans
        self._items, self._tokens, self._samples = outputs.items, outputs.tokens, outputs.samples
        self._written = Written()
        self._shards = TokenShards(context, outputs.tokens, outputs.samples, packs)

        # The media table has a row for each item that a sample uses, in order of first use.
        uses = self._tokens.kept_requests(self._plans, self._samples.candidates)
        first_uses, self._media_row_of_use = distinct(self._items.item_of_request[uses])
        self._request_of_media_row = uses[first_uses]
        self._use_offsets = offsets_of(self._tokens.column("media_count", self._samples.candidates))

    def write(self) -> Written:
        self._write_in_workers()
        self._write_table("media", MEDIA, self._media_pieces())
        self._write_table("rejects", REJECTS, self._reject_pieces())
        for number, split in enumerate(SPLITS):
            self._write_table(f"packs/{split}", PACKS, self._pack_pieces(number))
        self._written.tables = dict(sorted(self._written.tables.items()))
        return self._written

    def _write_in_workers(self) -> None:
        """Write the tables of samples, which take longest, and beside them the token shards that are missing."""
        context, shards, written = self._context, self._shards, self._written
        missing = shards.missing()
        tables = WorkTables(self._plans.rows.table, self._plans.candidates, self._tokens.results)
        index_jobs = [
            Job(write_sample_index, (tables, split, self._write_places(number)), label=split)
            for number, split in enumerate(SPLITS)
        ]
        jobs = chain(index_jobs, starmap(shards.job, missing.items()))
        indexes: dict[str, SampleIndex] = {}
        unwritten = sum(len(shards.packs[number]) for number in missing)
        with context.reporter.progress("Writing packs", unwritten, "packs") as advance:
            for job, result in run_or_stop(context.executor, jobs):
                if isinstance(result, SampleIndex):
                    indexes[job.label] = result
                else:
                    shards.take_up(job.label, result)
                    advance(len(shards.packs[job.label]))
        written.files |= shards.files
        for split in SPLITS:
            index = indexes[split]
            written.tables[f"samples/{split}"], written.files[index.name] = index.name, index.info
            written.fingerprint.merge(index.digests)
            written.warnings += index.warnings

    def _write_table(self, title: str, schema: pa.Schema, pieces: Iterator[pa.Table]) -> None:
        name, info = write_index(self._context.folder, f"index/{title.replace('/', '-')}-", schema, pieces)
        self._written.tables[title], self._written.files[name] = name, info

    def _media_pieces(self) -> Iterator[pa.Table]:
        for window in windows(len(self._request_of_media_row), _WINDOW):
            requests = self._request_of_media_row[window]
            results = self._items.results_of(requests)
            self._written.files |= shards_of(results)
            self._written.encodings.update(results["encoding"].to_pylist())
            table = side_by_side(results, self._plans.requests.take(requests, ["kind", "path", "plan"]))
            self._written.fingerprint.add_media(table, self._context.recipe.decode.store)
            yield table

    def _reject_pieces(self) -> Iterator[pa.Table]:
        for table in self._ledger.rejects():
            self._written.fingerprint.add("rejects", table, ["id", "line", "part", "reason"])
            yield table

    def _packs_of(self, split: int) -> range:
        split_of_pack = self._samples.splits[self._packs.first_samples]
        return range(*np.searchsorted(split_of_pack, [split, split + 1]))

    def _write_places(self, split: int) -> str:
        """Write a split's `PLACES` to a work file, which is pruned once the version is published."""
        of_split, first_pack = np.flatnonzero(self._samples.splits == split), self._packs_of(split).start

        def pieces() -> Iterator[pa.Table]:
            for window in windows(len(of_split), _WINDOW):
                samples = of_split[window]
                candidates = self._samples.candidates[samples]
                columns = {
                    "candidate": candidates,
                    "result": self._tokens.result_of_candidate[candidates],
                    "pack": self._packs.pack_of_sample[samples] - first_pack,
                    "token_start": self._shards.token_starts[samples],
                    "media": self._media_rows_of(samples),
                }
                yield pa.table(columns)

        return write_index(self._context.folder, Namespace.PLACES.prefix(), PLACES, pieces())[0]

    def _media_rows_of(self, samples: np.ndarray) -> pa.Array:
        counts = self._use_offsets[samples + 1] - self._use_offsets[samples]
        uses = ranges(self._use_offsets[samples], counts)
        return pa.LargeListArray.from_arrays(offsets_of(counts), self._media_row_of_use[uses])

    def _pack_pieces(self, split: int) -> Iterator[pa.Table]:
        packs, samples, of_split = self._packs, self._samples, self._packs_of(split)
        if not of_split:
            return
        table_row_of_sample = np.cumsum(samples.splits == split) - 1
        sums = {name: packs.sums(self._tokens.column(name, samples.candidates)) for name in MEDIA_TOKEN_COUNTS}
        sums["tokens"] = packs.sums(samples.lengths)
        group_names, shards = pa.array(samples.group_names, TEXT), pa.array(self._shards.names, TEXT)
        first_samples = packs.first_samples
        for start in of_split[::_WINDOW]:
            window = slice(start, min(start + _WINDOW, of_split.stop))
            offsets = packs.offsets[window.start : window.stop + 1] - packs.offsets[window.start]
            members = packs.samples_of(np.arange(window.start, window.stop))
            columns = {
                "samples": pa.LargeListArray.from_arrays(offsets, table_row_of_sample[members]),
                "shard": shards.take(self._shards.shard_of_pack[window]),
                "group": group_names.take(samples.groups[first_samples[window]]),
                "bucket": samples.buckets[first_samples[window]],
            }
            yield pa.table(columns | {name: values[window] for name, values in sums.items()})


# The driver hands over what it has worked out for each sample in a table of this form, which is too large to send.
PLACES = pa.schema(
    {
        "candidate": pa.int64(),
        "result": pa.int64(),
        "pack": pa.int64(),
        "token_start": pa.int64(),
        "media": pa.large_list(pa.int64()),
    }
)
_OF_ROWS = ["id", "source", "line", "group", "extras", "row_hash", "source_name", "output"]
_OF_TOKENS = ["digest", "length", "details", "warnings", "trained_tokens", *MEDIA_TOKEN_COUNTS]
_IN_FINGERPRINT = ["id", "line", "part", "group", "extras", "digest", "pack", "media"]


@dataclass(frozen=True)
class WorkTables:
    rows: FragmentedTable
    candidates: FragmentedTable
    tokens: FragmentedTable


@dataclass
class SampleIndex:
    name: str
    info: FileInfo
    digests: dict[str, bytes]  # its part of the fingerprint
    warnings: Counter[str]  # the number of samples with each code


def write_sample_index(tables: WorkTables, split: str, places_name: str) -> SampleIndex:
    folder, fingerprint, warnings = tables.rows.folder, Fingerprint(), Counter[str]()

    def pieces() -> Iterator[pa.Table]:
        for batch in index_batches(folder, places_name):
            places = pa.Table.from_batches([batch])
            for fragment, held in tables.candidates.by_fragment(to_numpy(places["candidate"])):
                table = _joined(tables, fragment, places[held], warnings)
                fingerprint.add(split, table, _IN_FINGERPRINT)
                yield table

    name, info = write_index(folder, f"index/samples-{split}-", SAMPLES, pieces())
    return SampleIndex(name, info, fingerprint.digests(), warnings)


def _joined(tables: WorkTables, fragment: int, places: pa.Table, counts: Counter[str]) -> pa.Table:
    candidates = to_numpy(places["candidate"])
    of_rows = with_row_columns(tables.rows, tables.candidates, fragment, candidates, _OF_ROWS)
    of_tokens = tables.tokens.take(to_numpy(places["result"]), _OF_TOKENS)
    warnings = _all_warnings(
        tables.candidates.take(candidates, ["warnings"])["warnings"], of_tokens["warnings"], counts
    )
    return side_by_side(of_rows, of_tokens, places, pa.table({"warnings": warnings}))


def _all_warnings(of_plans: pa.ChunkedArray, of_tokens: pa.ChunkedArray, counts: Counter[str]) -> pa.Array:
    """Join each sample's warnings from the two stages that give them, and count the codes."""
    if not list_offsets(of_plans)[-1] and not list_offsets(of_tokens)[-1]:
        return one_array(of_plans)
    joined = [first + second for first, second in zip(of_plans.to_pylist(), of_tokens.to_pylist(), strict=True)]
    for warnings in joined:
        counts.update(sorted(set(map(code_of, warnings))))
    return pa.array(joined, WARNINGS)
