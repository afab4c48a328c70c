"""Writing a version's token shards and index tables, and the fingerprint of their content."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import pyarrow as pa
import xxhash

from mmprep.codes import code_of
from mmprep.hashing import key_of
from mmprep.stages.bucket import Buckets
from mmprep.stages.context import Build
from mmprep.stages.decode import Media
from mmprep.stages.ledger import Ledger
from mmprep.stages.pack import Packs
from mmprep.stages.tokenize import Tokenized
from mmprep.store import schemas
from mmprep.store.media_writer import shards_of
from mmprep.store.pack_shards import SHARD_TOKENS, narrowed, write_pack_shard
from mmprep.store.tables import FileInfo, distinct, list_offsets, offsets_of, one_array, ranges, to_numpy, write_index
from mmprep.store.version import SPLITS

_WINDOW = 1 << 15
_WINDOW_TOKENS = 1 << 22
_COUNTS = ("trained_tokens", "image_tokens", "video_tokens", "audio_tokens")


class Fingerprint:
    """A hash of columns' values, whatever pieces they come in."""

    def __init__(self) -> None:
        self._states: dict[str, xxhash.xxh3_128] = {}

    def add(self, title: str, table: pa.Table, columns: list[str]) -> None:
        for name in columns:
            self._add(f"{title}/{name}", one_array(table[name]))

    def _add(self, name: str, array: pa.Array) -> None:
        state = self._states.setdefault(name, xxhash.xxh3_128())
        if pa.types.is_list(array.type) or pa.types.is_large_list(array.type):
            state.update(np.diff(list_offsets(array)).tobytes())
            self._add(f"{name}/items", array.flatten())
        elif pa.types.is_string(array.type) or pa.types.is_large_string(array.type):
            _, offsets, data = (wide := array.cast(schemas.TEXT)).buffers()
            ends = np.frombuffer(offsets or bytes(8), np.int64, len(wide) + 1, wide.offset * 8)
            state.update(np.diff(ends).tobytes())
            self._states.setdefault(f"{name}/text", xxhash.xxh3_128()).update((data or b"")[ends[0] : ends[-1]])
        else:
            state.update(to_numpy(array).tobytes())

    def finish(self, *more: object) -> str:
        return key_of(sorted((name, state.digest()) for name, state in self._states.items()), more).hex()


@dataclass
class Written:
    tables: dict[str, str] = field(default_factory=dict)
    files: dict[str, FileInfo] = field(default_factory=dict)
    warnings: Counter[str] = field(default_factory=Counter)
    fingerprint: Fingerprint = field(default_factory=Fingerprint)


class VersionWriter:
    def __init__(
        self, build: Build, ledger: Ledger, media: Media, tokenized: Tokenized, buckets: Buckets, packs: Packs
    ) -> None:
        self._build, self._ledger, self._media, self._tokenized = build, ledger, media, tokenized
        self._buckets, self._packs = buckets, packs
        self._written = Written()
        entries = buckets.entries
        self._records = tokenized.stored_at[entries]
        self._token_starts = np.empty(len(entries), np.int64)
        self._shards: list[str] = []
        self._pack_shards = np.empty(len(packs), np.int32)
        # The media table holds what the samples use, in order of first use.
        counts = tokenized.column("media_count", entries)
        requests = ranges(ledger.plans.request_offsets[entries] + tokenized.column("first_media", entries), counts)
        firsts, self._media_rows = distinct(media.numbers[requests])
        self._requests, self._media_offsets = requests[firsts], offsets_of(counts)

    def write(self) -> Written:
        with self._build.reporter.progress("Writing packs", len(self._packs), "packs") as advance:
            ends = np.cumsum(self._packs.sums(self._buckets.lengths))
            first = 0
            while first < len(ends):
                stop = int(np.searchsorted(ends, (ends[first - 1] if first else 0) + SHARD_TOKENS)) + 1
                self._write_shard(first, stop := min(stop, len(ends)))
                advance(stop - first)
                first = stop
            self._index("media", schemas.MEDIA, self._media_pieces())
            self._index("rejects", schemas.REJECTS, self._reject_pieces())
            for number, split in enumerate(SPLITS):
                self._index(f"samples/{split}", schemas.SAMPLES, self._sample_pieces(number))
                self._index(f"packs/{split}", schemas.PACKS, self._pack_pieces(number))
        return self._written

    def _index(self, title: str, schema: pa.Schema, pieces: Iterator[pa.Table]) -> None:
        name, info = write_index(self._build.folder, f"index/{title.replace('/', '-')}-", schema, pieces)
        self._written.tables[title], self._written.files[name] = name, info

    def _write_shard(self, first: int, stop: int) -> None:
        samples = self._packs.order[self._packs.offsets[first] : self._packs.offsets[stop]]
        offsets, rows = offsets_of(self._buckets.lengths[samples]), self._build.family.position_rows
        tensors = {"input_ids": np.empty(offsets[-1], np.int32), "token_flags": np.empty(offsets[-1], np.uint8)}
        positions = np.empty((offsets[-1], rows), np.int32)
        bounds = np.unique([*np.searchsorted(offsets, np.arange(0, offsets[-1], _WINDOW_TOKENS)), len(samples)])
        for start, end in pairwise(bounds):
            table = self._tokenized.records.take(self._records[samples[start:end]], [*tensors, "positions"])
            span, lengths = slice(offsets[start], offsets[end]), np.diff(offsets[start : end + 1])
            for name, values in tensors.items():
                values[span] = one_array(table[name]).flatten().to_numpy()
            if rows:
                positions[span] = ranges(np.zeros_like(lengths), lengths)[:, None]
                stored = np.repeat(np.diff(list_offsets(table["positions"])) > 0, lengths)
                positions[span][stored] = one_array(table["positions"]).flatten().to_numpy().reshape(-1, rows)
        tensors |= {"input_ids": narrowed(tensors["input_ids"]), "sample_offsets": offsets}
        name, info = write_pack_shard(
            self._build.folder, tensors | ({"positions": narrowed(positions)} if rows else {})
        )
        self._token_starts[samples], self._pack_shards[first:stop] = offsets[:-1], len(self._shards)
        self._shards.append(name)
        self._written.files[name] = info

    def _media_pieces(self) -> Iterator[pa.Table]:
        for start in range(0, len(self._requests), _WINDOW):
            requests = self._requests[start : start + _WINDOW]
            table = self._media.records.take(self._media.stored_at[self._media.numbers[requests]])
            self._written.files |= shards_of(table)
            table = _joined(table, self._ledger.plans.requests.take(requests, ["kind", "path", "plan"]))
            self._written.fingerprint.add("media", table, ["plan", "tensor", "encoding"])
            yield table

    def _reject_pieces(self) -> Iterator[pa.Table]:
        for table in self._ledger.rejects():
            self._written.fingerprint.add("rejects", table, ["id", "line", "part", "reason"])
            yield table

    def _first_pack(self, split: int) -> int:
        return int(np.searchsorted(self._buckets.splits[self._packs.leaders], split))

    def _sample_pieces(self, split: int) -> Iterator[pa.Table]:
        entries, buckets, first_pack = self._ledger.plans.entries, self._buckets, self._first_pack(split)
        bounds = np.searchsorted(buckets.entries, entries.offsets)
        for number in range(len(entries.names)):
            samples = bounds[number] + np.flatnonzero(buckets.splits[bounds[number] : bounds[number + 1]] == split)
            if not len(samples):
                continue
            chosen = buckets.entries[samples] - entries.offsets[number]
            tokens = self._tokenized.records.take(
                self._records[samples], ["digest", "length", "details", "warnings", *_COUNTS]
            )
            counts = self._media_offsets[samples + 1] - self._media_offsets[samples]
            media = self._media_rows[ranges(self._media_offsets[samples], counts)]
            own = {
                "warnings": self._warnings(entries.fragment(number)["warnings"].take(chosen), tokens["warnings"]),
                "pack": self._packs.numbers[samples] - first_pack,
                "token_start": self._token_starts[samples],
                "media": pa.LargeListArray.from_arrays(offsets_of(counts), media),
            }
            rows = self._ledger.chunk(number, chosen, ["id", "line", "group", "extras", "row_hash"])
            table = _joined(rows, tokens.drop_columns("warnings"), pa.table(own))
            columns = ["id", "line", "part", "group", "extras", "digest", "warnings", "pack", "media"]
            self._written.fingerprint.add(SPLITS[split], table, columns)
            yield table

    def _warnings(self, planned: pa.ChunkedArray, tokenized: pa.ChunkedArray) -> pa.Array:
        if not list_offsets(planned)[-1] and not list_offsets(tokenized)[-1]:
            return one_array(planned)
        joined = [first + second for first, second in zip(planned.to_pylist(), tokenized.to_pylist(), strict=True)]
        self._written.warnings.update(code for notes in joined for code in {code_of(note) for note in notes})
        return pa.array(joined, schemas.WARNINGS)

    def _pack_pieces(self, split: int) -> Iterator[pa.Table]:
        packs, buckets = self._packs, self._buckets
        first, stop = self._first_pack(split), self._first_pack(split + 1)
        rows = np.cumsum(buckets.splits == split) - 1  # each sample's row in its split's table
        sums = {name: packs.sums(self._tokenized.column(name, buckets.entries)) for name in _COUNTS[1:]}
        sums["tokens"] = packs.sums(buckets.lengths)
        names, shards = pa.array(buckets.group_names, schemas.TEXT), pa.array(self._shards, schemas.TEXT)
        leaders = packs.leaders
        for start in range(first, stop, _WINDOW):
            span = slice(start, min(start + _WINDOW, stop))
            offsets = packs.offsets[span.start : span.stop + 1]
            columns = {
                "samples": pa.LargeListArray.from_arrays(
                    offsets - offsets[0], rows[packs.order[offsets[0] : offsets[-1]]]
                ),
                "shard": shards.take(self._pack_shards[span]),
                "group": names.take(buckets.groups[leaders[span]]),
                "bucket": buckets.buckets[leaders[span]],
            }
            yield pa.table(columns | {name: values[span] for name, values in sums.items()})


def _joined(*tables: pa.Table) -> pa.Table:
    return pa.table({name: table[name] for table in tables for name in table.column_names})
