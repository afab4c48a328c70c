"""The work tables are joined into a version's token shards and index tables."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, starmap

import numpy as np
import pyarrow as pa

from mmprep.common.arrays import distinct, offsets_of, ranges, side_by_side, windows
from mmprep.dataset import schemas
from mmprep.dataset.fingerprint import Fingerprint
from mmprep.dataset.tables import FileInfo, write_index
from mmprep.dataset.version import SPLITS
from mmprep.executors.base import Job
from mmprep.executors.supervision import run_or_stop
from mmprep.pipeline.stages.publish_shards import TokenShards
from mmprep.pipeline.work.cache import Namespace
from mmprep.pipeline.work.context import Context
from mmprep.pipeline.work.items import Items
from mmprep.pipeline.work.ledger import Ledger
from mmprep.pipeline.work.media_writer import shards_of
from mmprep.pipeline.work.packs import Packs
from mmprep.pipeline.work.sample_index import PLACES, SampleIndex, WorkTables, write_sample_index
from mmprep.pipeline.work.samples import Samples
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
        self._write_table("media", schemas.MEDIA, self._media_pieces())
        self._write_table("rejects", schemas.REJECTS, self._reject_pieces())
        for number, split in enumerate(SPLITS):
            self._write_table(f"packs/{split}", schemas.PACKS, self._pack_pieces(number))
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
        group_names, shards = pa.array(samples.group_names, schemas.TEXT), pa.array(self._shards.names, schemas.TEXT)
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
