"""The driver says what each token shard holds, has workers write the missing ones, and lists the version's parts."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import msgspec
import numpy as np
import pyarrow as pa

from mmprep.common.arrays import distinct, offsets_of, places_of, side_by_side, taken
from mmprep.common.hashing import key_of
from mmprep.dataset.catalog import Lists
from mmprep.dataset.codecs.registry import CODECS
from mmprep.dataset.folder import stated_checksum
from mmprep.dataset.index import MEDIA, MEDIA_TOKEN_COUNTS, SPLITS, TENSOR, FileInfo
from mmprep.dataset.parts import PartWriter
from mmprep.dataset.paths import PublishedPaths
from mmprep.dataset.shards import SHARD_TOKENS, usable_files
from mmprep.executors.base import Job
from mmprep.executors.supervision import run_or_stop
from mmprep.packing.order import inverse
from mmprep.pipeline.stages.publish_parts import Receipt, ShardContent, write_shard
from mmprep.pipeline.work.cache import Namespace
from mmprep.pipeline.work.context import ALGORITHMS, Context
from mmprep.pipeline.work.items import Items
from mmprep.pipeline.work.ledger import Ledger
from mmprep.pipeline.work.media_writer import shards_of
from mmprep.pipeline.work.samples import Packs, Samples
from mmprep.pipeline.work.tokens import Tokens

_FRAGMENTS_OF_REJECTS = 16  # The rejects of so many fragments of rows share a file.


@dataclass(frozen=True)
class StageOutputs:
    """This is what the stages before packing have made."""

    ledger: Ledger
    items: Items
    tokens: Tokens
    samples: Samples


@dataclass(frozen=True)
class Written:
    """No reader sees these files until dataset.json names their lists."""

    lists: Lists
    warnings: Counter[str]  # the number of samples with each code
    encodings: set[str]


def intact_files(context: Context, files: dict[str, FileInfo]) -> set[str]:
    """Return the tables that match their checksums, and the shards that pass the quick checks."""
    usable = usable_files(context.folder, files)
    tables = {name: files[name].bytes for name in usable if stated_checksum(name)}
    return (usable - tables.keys()) | context.cache.intact_among(tables)


class VersionWriter:
    def __init__(self, context: Context, outputs: StageOutputs, packs: Packs, paths: PublishedPaths) -> None:
        self._context, self._packs, self._paths = context, packs, paths
        self._ledger, self._plans = outputs.ledger, outputs.ledger.plans
        self._items, self._tokens, self._samples = outputs.items, outputs.tokens, outputs.samples
        self._has_stable_bytes = CODECS[context.recipe.decode.store].has_stable_bytes
        self._split_of_pack = self._samples.splits[packs.first_samples]
        pack_tokens = packs.sums(self._samples.lengths)
        self._shards = [block[run] for block in packs.blocks for run in _runs(pack_tokens[block])]  # each one's packs
        self._files: dict[str, FileInfo] = {}

    def write(self) -> Written:
        receipts = self._write_shards()
        writer = PartWriter(self._context.folder, self._paths, has_stable_bytes=self._has_stable_bytes)
        groups = groupby(self._ledger.rejects_by_fragment(), lambda each: each[0] // _FRAGMENTS_OF_REJECTS)
        rejects = [writer.write_rejects(pa.concat_tables(table for _, table in group)) for _, group in groups]

        warnings, files = Counter[str](), self._files | writer.files
        for receipt in receipts:
            warnings.update(receipt.warnings)
            files |= receipt.files
        parts = [part for receipt in receipts for part in receipt.parts]
        lists = Lists(parts, rejects, *self._numbering(), files)
        return Written(lists, warnings, {encoding for receipt in receipts for encoding in receipt.encodings})

    def _write_shards(self) -> list[Receipt]:
        context, folder = self._context, self._context.folder
        cached = context.cache.files_by_key(Namespace.SHARDS)
        receipts = {name: msgspec.json.decode(folder.read(name), type=Receipt) for name in cached.values()}
        intact = intact_files(context, {name: info for each in receipts.values() for name, info in each.files.items()})
        names: dict[int, str] = {}

        with context.reporter.progress("Writing packs", len(self._packs), "packs") as advance:

            def take_up(number: int, name: str, was_there: bool) -> None:
                names[number] = name
                context.done.packs_reused += was_there * len(self._shards[number])
                advance(len(self._shards[number]))

            def jobs() -> Iterator[Job]:
                for number, content in enumerate(self._contents()):
                    key = key_of(ALGORITHMS["pack"], content.key())
                    if key in cached and receipts[cached[key]].files.keys() <= intact:
                        take_up(number, cached[key], True)
                    else:
                        yield Job(write_shard, (folder, Namespace.SHARDS.prefix(key), content), label=number)

            for job, (name, was_there) in run_or_stop(context.executor, jobs()):
                receipts[name] = msgspec.json.decode(folder.read(name), type=Receipt)
                take_up(job.label, name, was_there)
        context.cache.keep(names.values())
        return [receipts[names[number]] for number in range(len(self._shards))]

    def _contents(self) -> Iterator[ShardContent]:
        plans, samples, packs = self._plans, self._samples, self._packs
        weights = samples.source_weights
        first_media, media_counts = (
            self._tokens.column(name, samples.candidates) for name in ("first_media", "media_count")
        )
        for own in self._shards:
            members = packs.samples_of(own)
            candidates = samples.candidates[members]
            requests = plans.requests_of(candidates, first_media[members], media_counts[members])
            first_uses, uses = distinct(self._items.item_of_request[requests])
            yield ShardContent(
                rows=plans.rows.table.selection(plans.row_of_candidate[candidates]),
                candidates=plans.candidates.selection(candidates),
                tokens=self._tokens.results.selection(self._tokens.result_of_candidate[candidates]),
                lengths=samples.lengths[members].astype(np.int64),
                ranks=inverse(np.argsort(members)),
                pack_sizes=packs.offsets[own + 1] - packs.offsets[own],
                pack_splits=self._split_of_pack[own],
                media=self._media(requests[first_uses]),
                media_counts=media_counts[members],
                uses=uses,
                source_weights=None if weights is None else weights[samples.sources[members]],
                position_rows=self._context.family.position_rows,
                paths=self._paths,
                has_stable_bytes=self._has_stable_bytes,
            )

    def _media(self, requests: np.ndarray) -> pa.Table:
        """Return a row of `MEDIA` for each request. Decoding gives an item one tensor."""
        if not len(requests):
            return MEDIA.empty_table()
        results = self._items.results_of(requests)
        self._files |= shards_of(results)
        tensors = results.select(TENSOR.names).combine_chunks().to_struct_array().chunk(0)
        lists = pa.table({"tensors": pa.ListArray.from_arrays(np.arange(len(results) + 1), tensors)})
        of_requests = self._plans.requests.take(requests, ["kind", "path", "contents", "plan"])
        return side_by_side(results, of_requests, lists).select(MEDIA.names)

    def _numbering(self) -> tuple[dict[str, pa.Table], dict[str, pa.Table]]:
        """Return each split's list of packs, and the order of its samples."""
        packs, samples = self._packs, self._samples
        part_of_pack, row_of_pack = np.empty(len(packs), np.int32), np.empty(len(packs), np.int32)
        part_of_sample = np.empty(len(samples), np.int32)
        for part, own in enumerate(self._packs_by_part()):
            part_of_pack[own], row_of_pack[own], part_of_sample[packs.samples_of(own)] = part, range(len(own)), part
        first_samples = packs.first_samples
        columns = {
            "part": part_of_pack,
            "row": row_of_pack,
            "group": pa.array(map(self._paths.group, samples.group_names)).take(samples.groups[first_samples]),
            "bucket": samples.buckets[first_samples],
            **{name: packs.sums(self._tokens.column(name, samples.candidates)) for name in MEDIA_TOKEN_COUNTS},
        }
        listed, listed_splits = pa.table(columns).take(packs.order), self._split_of_pack[packs.order]
        return (
            {split: listed.filter(listed_splits == number) for number, split in enumerate(SPLITS)},
            {split: _runs_of(taken(part_of_sample, samples.splits == number)) for number, split in enumerate(SPLITS)},
        )

    def _packs_by_part(self) -> Iterator[np.ndarray]:
        for own in self._shards:
            yield from (own[self._split_of_pack[own] == split] for split in np.unique(self._split_of_pack[own]))


def _runs(pack_tokens: np.ndarray) -> Iterator[slice]:
    """Yield runs of packs. Each ends with the pack that brings it to `SHARD_TOKENS`."""
    tokens_before, first = offsets_of(pack_tokens), 0
    while first < len(pack_tokens):
        stop = min(int(np.searchsorted(tokens_before, tokens_before[first] + SHARD_TOKENS)), len(pack_tokens))
        yield slice(first, stop)
        first = stop


def _runs_of(parts: np.ndarray) -> pa.Table:
    """Return the run-length encoding of each sample's part."""
    is_first = np.ones(len(parts), bool)
    is_first[1:] = parts[1:] != parts[:-1]
    firsts = places_of(is_first)
    return pa.table({"part": parts[firsts], "count": np.diff(firsts, append=np.array(len(parts), firsts.dtype))})
