"""A version is written again from its own files: with its media at other places, in another folder, or with fewer rows.

`gc`, `export` and `erase` all do that. A version of an earlier format comes out in the current one.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np
import pyarrow as pa
from msgspec import UNSET
from msgspec.structs import replace

from mmprep.common.arrays import distinct, list_offsets, offsets_of, one_array, ranges, to_numpy, totals
from mmprep.common.hashing import checksum
from mmprep.dataset.catalog import Catalog, Lists
from mmprep.dataset.codecs.registry import CODECS
from mmprep.dataset.folder import Folder
from mmprep.dataset.index import MEDIA, MEDIA_TOKEN_COUNTS, REJECTS, SPLITS, FileInfo, tensors_in, with_column
from mmprep.dataset.parts import Part, PartEntry, PartWriter, RejectsEntry
from mmprep.dataset.paths import PublishedPaths, changed_texts
from mmprep.dataset.shards import pack_checksums, parse_header, write_pack_shard
from mmprep.dataset.tables import with_values
from mmprep.dataset.version import FORMAT, Version, requirements_of
from mmprep.packing.order import members

Edit = Callable[[pa.Table], pa.Table]  # It returns the very table that it was given, if it changes nothing.


def _unchanged(table: pa.Table) -> pa.Table:
    return table


@dataclass(frozen=True)
class Changes:
    media: Edit = _unchanged
    new_shards: Mapping[str, FileInfo] = field(default_factory=dict)  # those that `media` points items at
    rejects: Edit = _unchanged
    dropped: Mapping[int, np.ndarray] = field(default_factory=dict)  # by part: whether each of its samples goes


def rewritten(catalog: Catalog, target: Folder, changes: Changes) -> tuple[Version, Lists]:
    """Write the version's files to `target`, and return it, still with its fingerprint. It is not published."""
    return _Rewriter(catalog, target, changes).write()


class _Rewriter:
    def __init__(self, catalog: Catalog, target: Folder, changes: Changes) -> None:
        self._catalog, self._target, self._changes, version = catalog, target, changes, catalog.version
        self._paths = PublishedPaths.of(
            version.base(catalog.folder), manifests=version.manifests, sources=version.sources
        )
        is_stable = CODECS[version.recipe["decode"]["store"]].has_stable_bytes
        self._writer = PartWriter(target, self._paths, has_stable_bytes=is_stable)
        self._may_share = catalog.is_as_written and target.location == catalog.folder.location
        self._known_files = {**catalog.files, **changes.new_shards}
        self._needed: set[str] = set()
        self._encodings: set[str] = set()
        self._token_shard = lru_cache(1)(self._read_token_shard)

    def write(self) -> tuple[Version, Lists]:
        catalog, version = self._catalog, self._catalog.version
        entries = [self._part(number, entry) for number, entry in enumerate(catalog.parts)]
        new_numbers = np.cumsum([entry is not None for entry in entries], dtype=np.int64) - 1
        rejects = list(filter(None, map(self._rejects, catalog.rejects)))
        self._needed.update(filter(None, [version.model.tokenizer]))
        lists = Lists(
            list(filter(None, entries)),
            rejects,
            {split: self._pack_list(split, new_numbers) for split in SPLITS},
            {split: self._sample_order(split, new_numbers) for split in SPLITS},
            self._take_files(),
        )
        tables, size = lists.write(self._target)
        requires = requirements_of(version.layout, self._encodings)
        version = replace(version, format_version=FORMAT, requires=requires, location=self._paths.base)
        version = replace(version, tables=tables, total_bytes=size, inline_files=UNSET)
        return version.with_short_names(self._paths), lists

    def _take_files(self) -> dict[str, FileInfo]:
        if self._target.location != self._catalog.folder.location:
            for name in sorted(self._needed & self._catalog.files.keys() - self._changes.new_shards.keys()):
                self._target.copy_from(self._catalog.folder, name)
        if unlisted := self._needed - self._known_files.keys():
            raise self._catalog.damaged(min(unlisted), "is named in the index, and not in the list of files")
        return {name: self._known_files[name] for name in self._needed} | self._writer.files

    def _rejects(self, entry: RejectsEntry) -> RejectsEntry | None:
        edited = self._changes.rejects(table := self._catalog.whole(entry.rejects, REJECTS.names))
        if edited is table and self._may_share:
            self._needed.add(entry.rejects)
            return entry
        return self._writer.write_rejects(edited) if len(edited) else None

    def _part(self, number: int, entry: PartEntry) -> PartEntry | None:
        part = original = self._catalog.part(entry)
        if (is_dropped := self._changes.dropped.get(number)) is not None and is_dropped.all():
            return None
        # The two parts of an earlier format share a table of media, so each must lose what it does not use.
        if is_dropped is not None or (self._changes.dropped and not self._catalog.is_as_written):
            part = _without(part, np.zeros(len(part.samples), bool) if is_dropped is None else is_dropped)
        if part.packs["checksum"].null_count or self._cut_shards.keys() & part.packs["shard"].unique().to_pylist():
            part = self._with_token_places(part)
        media = self._changes.media(part.media)
        tensors = tensors_in(media)
        self._needed.update(part.packs["shard"].unique().to_pylist(), tensors["shard"].unique().to_pylist())
        self._encodings.update(tensors["encoding"].unique().to_pylist())
        if self._may_share and part is original and media is part.media:
            self._needed.update((entry.samples, entry.packs, entry.media))
            return entry
        return self._writer.write(Part(part.split, part.samples, part.packs, media))

    @cached_property
    def _cut_shards(self) -> dict[str, np.ndarray]:
        """The token shards that lose samples, each with the first token of those, sorted."""
        starts = defaultdict(list)
        for number, is_dropped in self._changes.dropped.items():
            entry = self._catalog.parts[number]
            gone = self._catalog.whole(entry.samples, ["pack", "token_start"]).filter(is_dropped)
            shards = self._catalog.whole(entry.packs, ["shard"])["shard"].take(gone["pack"])
            for shard, start in zip(shards.to_pylist(), gone["token_start"].to_pylist(), strict=True):
                starts[shard].append(start)
        return {shard: np.sort(own) for shard, own in starts.items()}

    def _read_token_shard(self, name: str) -> tuple[str, dict[str, np.ndarray], np.ndarray]:
        """Return a shard's new name and its tensors, and where each sample that stays in it began before."""
        data = self._catalog.folder.read(name)
        if checksum(data) != self._catalog.info(name).checksum:
            raise self._catalog.damaged(name, "is damaged: its checksum is wrong")
        tensors = {
            title: np.frombuffer(data, about.numpy_dtype, int(np.prod(about.shape)), about.offset).reshape(about.shape)
            for title, about in sorted(parse_header(lambda start, size: data[start : start + size]).items())
        }
        offsets = tensors["sample_offsets"]
        if name not in self._cut_shards:
            return name, tensors, offsets[:-1]
        is_kept = ~np.isin(offsets[:-1], self._cut_shards[name])
        starts, lengths = offsets[:-1][is_kept], np.diff(offsets)[is_kept]
        kept_tokens = ranges(starts, lengths)
        tensors = {title: values[kept_tokens] for title, values in tensors.items() if title != "sample_offsets"}
        tensors["sample_offsets"] = offsets_of(lengths)
        name, info, _ = write_pack_shard(self._target, tensors)
        self._known_files[name] = info
        return name, tensors, starts

    def _with_token_places(self, part: Part) -> Part:
        """Return the part with its packs' shards and checksums, and its samples' first tokens, as they are now."""
        shards, checksums = part.packs["shard"].to_pylist(), part.packs["checksum"].to_pylist()
        starts, tokens = to_numpy(part.samples["token_start"]), to_numpy(part.packs["tokens"])
        listed, offsets = to_numpy(one_array(part.packs["samples"]).flatten()), list_offsets(part.packs["samples"])
        for packs in members(to_numpy(one_array(part.packs["shard"]).dictionary_encode().indices)):
            name, tensors, old_starts = self._token_shard(shards[packs[0]])
            own = listed[ranges(offsets[packs], offsets[packs + 1] - offsets[packs])]
            starts[own] = tensors["sample_offsets"][np.searchsorted(old_starts, starts[own])]
            firsts = starts[listed[offsets[packs]]]
            bounds = zip(firsts, firsts + tokens[packs], strict=True)
            for pack, value in zip(packs, pack_checksums(tensors, bounds), strict=True):
                shards[pack], checksums[pack] = name, value
        packs = with_column(with_column(part.packs, "shard", shards), "checksum", checksums)
        return Part(part.split, with_column(part.samples, "token_start", starts), packs, part.media)

    def _pack_list(self, split: str, new_numbers: np.ndarray) -> pa.Table:
        table = self._catalog.pack_list(split)
        columns = {name: to_numpy(table[name]) for name in ("part", "row", *MEDIA_TOKEN_COUNTS)}
        is_left = np.ones(len(table), bool)
        for number, is_dropped in self._changes.dropped.items():
            entry, own = self._catalog.parts[number], columns["part"] == number
            left = self._catalog.whole(entry.samples, ["pack", *MEDIA_TOKEN_COUNTS]).filter(~is_dropped)
            packs, rows = to_numpy(left["pack"]), columns["row"][own]
            for name in MEDIA_TOKEN_COUNTS:
                columns[name][own] = totals(packs, to_numpy(left[name]), count=entry.pack_count)[rows]
            has_samples = totals(packs, count=entry.pack_count) > 0
            is_left[own], columns["row"][own] = has_samples[rows], (np.cumsum(has_samples) - 1)[rows]
        columns["part"] = new_numbers[columns["part"]]
        table = with_column(table, "group", changed_texts(table["group"], self._paths.group, holding="/"))
        for name, values in columns.items():
            table = with_column(table, name, values)
        return table.filter(is_left)

    def _sample_order(self, split: str, new_numbers: np.ndarray) -> pa.Table:
        parts, counts = map(to_numpy, self._catalog.sample_order(split).columns)
        for number, is_dropped in self._changes.dropped.items():
            if len(runs := np.flatnonzero(parts == number)):
                counts[runs] = np.add.reduceat(~is_dropped, offsets_of(counts[runs])[:-1], dtype=counts.dtype)
        return pa.table({"part": new_numbers[parts], "count": counts}).filter(counts > 0)


def _without(part: Part, is_dropped: np.ndarray) -> Part:
    """Return a part without some samples, and without the packs and the items that are then unused."""
    samples, new_rows = part.samples.filter(~is_dropped), np.cumsum(~is_dropped) - 1
    kept_packs, pack_of_sample, sizes = np.unique(to_numpy(samples["pack"]), return_inverse=True, return_counts=True)
    listed = to_numpy(one_array(part.packs["samples"]).flatten())
    lists = pa.LargeListArray.from_arrays(offsets_of(sizes), new_rows[listed[~is_dropped[listed]]])
    tokens = totals(pack_of_sample, to_numpy(samples["length"]), count=len(sizes)).astype(np.int64)
    packs = with_column(with_column(part.packs.take(kept_packs), "samples", lists), "tokens", tokens)

    uses = to_numpy(one_array(samples["media"]).flatten())
    first_uses, row_of_use = distinct(uses)
    samples = with_values(with_column(samples, "pack", pack_of_sample), "media", row_of_use)
    return Part(part.split, samples, packs, part.media.take(uses[first_uses]) if len(uses) else MEDIA.empty_table())
