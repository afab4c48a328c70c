"""Formats 1 and 2 are read as format 3. This is the only code that knows them.

Their index is one whole: a table of samples and one of packs for each split, and one of media. That is a part for each
split, whose lists and whose missing columns are made here, in memory. Their shards are those of format 3.
"""

from functools import cached_property

import msgspec
import numpy as np
import pyarrow as pa

from mmprep.common.arrays import table_of
from mmprep.dataset.catalog import Catalog, file_list_of
from mmprep.dataset.folder import Folder
from mmprep.dataset.index import (
    MEDIA,
    PACK_LIST,
    PART_LIST,
    SAMPLE_ORDER,
    SPLITS,
    TENSOR,
    Derived,
    IndexTable,
)
from mmprep.dataset.parts import PartEntry, RejectsEntry
from mmprep.dataset.shards import type_of_item
from mmprep.dataset.version import FORMAT, Version
from mmprep.media.types import decode_plan


def open_catalog(folder: Folder, version: Version) -> Catalog:
    return Catalog(folder, version) if version.format_version == FORMAT else _WholeIndex(folder, version)


def _tensors(media: pa.Table) -> pa.Array:
    """An item had one tensor, whose type followed from its plan."""
    rows = media.select(["plan", "encoding", "frame_ends", "shard", "tensor", "offset", "nbytes"]).to_pylist()
    plans = {text: decode_plan(text) for text in {row["plan"] for row in rows}}
    for row in rows:
        row["name"], row["dtype"], row["shape"] = type_of_item(plans[row.pop("plan")], row["nbytes"])
    return pa.array([[row] for row in rows], pa.list_(pa.struct(TENSOR)))


_MISSING_COLUMNS: dict[str, Derived] = {
    "samples": {  # Format 1 had neither sources nor transforms.
        "source_name": lambda samples: samples["source"],
        "output": lambda samples: pa.array(np.zeros(len(samples), np.int32)),
    },
    "packs": {"checksum": lambda packs: pa.nulls(len(packs), pa.string())},
    "media": {
        "tensors": _tensors,
        "contents": lambda media: pa.array([[]] * len(media), MEDIA.field("contents").type),
    },
    "rejects": {},
}


class _WholeIndex(Catalog):
    is_as_written = False

    def _as_table(self, name: str, data: pa.Buffer) -> IndexTable:
        title = next(title for title, own in self.version.tables.items() if own == name)
        return IndexTable(data, _MISSING_COLUMNS[title.partition("/")[0]])

    @cached_property
    def file_list(self) -> pa.Table:
        return file_list_of(self.version.inline_files or {})

    @cached_property
    def part_list(self) -> pa.Table:
        tables, parts = self.version.tables, []
        for split in SPLITS:
            samples, packs, media = tables[f"samples/{split}"], tables[f"packs/{split}"], tables["media"]
            counts = (self.table(name).rows for name in (samples, packs, media))
            parts.append(PartEntry(split, samples, packs, media, next(counts), next(counts), next(counts), digest=""))
        return table_of(msgspec.to_builtins([part for part in parts if part.sample_count]), PART_LIST)

    @cached_property
    def rejects(self) -> list[RejectsEntry]:
        return [RejectsEntry(self.version.tables["rejects"], digest="")]

    def _pack_list(self, split: str) -> pa.Table:
        packs = self.whole(self.version.tables[f"packs/{split}"], PACK_LIST.names[2:])
        places = [np.full(len(packs), sum(self._parts_of(split))), np.arange(len(packs))]
        return pa.table([*places, *packs.columns], names=PACK_LIST.names).cast(PACK_LIST)

    def _sample_order(self, split: str) -> pa.Table:
        runs = [{"part": part, "count": self.parts[part].sample_count} for part in self._parts_of(split)]
        return table_of(runs, SAMPLE_ORDER)

    def _parts_of(self, split: str) -> list[int]:
        """Return the number of a split's part, if it has samples."""
        return [number for number, part in enumerate(self.parts) if part.split == split]
