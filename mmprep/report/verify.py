"""Checking every stored byte, and the index against the shards."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from mmprep.errors import DatasetError, UnknownName
from mmprep.hashing import file_checksum
from mmprep.media.types import decode_plan
from mmprep.store.codecs.registry import CODECS
from mmprep.store.folder import CURRENT, Folder, stated_checksum
from mmprep.store.shards import note_damage, read_header, rows_by_shard
from mmprep.store.tables import list_offsets, one_array, read_table, to_numpy
from mmprep.store.version import SPLITS, Version, load_version, read_version_file, version_files

_WORK = ("rows", "inline", "files", "probes", "plans", "media", "tokenizer", "tokens", "buckets", "identities", "last")


@dataclass
class Verified:
    files: int = 0
    bytes: int = 0
    damaged: dict[str, str] = field(default_factory=dict)  # file → what is wrong
    # Where only earlier versions need the damaged files: those versions. No build fixes them.
    damaged_earlier: list[str] = field(default_factory=list)


def verify(folder: Folder, advance: Callable[[int], None]) -> Verified:
    """Check the files of every kept version, and the work files. Note the damage, for the next build to fix."""
    result, versions = Verified(), {}
    if not folder.exists(CURRENT):
        load_version(folder)
    for name in (names := [*version_files(folder), CURRENT]):
        try:
            versions[name] = read_version_file(folder, name)
        except UnknownName:
            raise
        except DatasetError:
            result.damaged[name] = "is damaged: its checksum is wrong"
    current = versions.get(CURRENT)
    if current is not None and not folder.exists(current.name):
        result.damaged[current.name] = "is missing"
    work = {name: stated_checksum(name) for stage in _WORK for name in folder.entries(f"work/{stage}")}
    listed = {name: info.checksum for version in versions.values() for name, info in version.files.items()}
    for name, expected in ({name: value for name, value in work.items() if value} | listed).items():
        try:
            with folder.open(name, cached=False) as file:
                found, size = file_checksum(file), file.tell()
        except FileNotFoundError:
            if name in listed:  # A build may be running, and tidying its work files.
                result.damaged[name] = "is missing"
            continue
        result.files, result.bytes = result.files + 1, result.bytes + size
        advance(1)
        if found != expected:
            result.damaged[name] = "is damaged: its checksum is wrong"
    if current is not None and not result.damaged.keys() & current.files.keys():
        result.damaged |= dict(_media_faults(folder, current))
        for split in SPLITS:
            result.damaged |= dict(_pack_faults(folder, current, split))
    needed = {name: {name, *version.files} for name, version in versions.items()}
    if current is not None and not result.damaged.keys() & {current.name, *current.files, *work}:
        result.damaged_earlier = [name for name in names if result.damaged.keys() & needed.get(name, {name})]
    with suppress(OSError):  # A dataset may be read-only.
        note_damage(folder, list(result.damaged))
    return result


def _media_faults(folder: Folder, version: Version) -> Iterator[tuple[str, str]]:
    table = read_table(folder, index := version.tables["media"]).select(
        ["shard", "tensor", "offset", "nbytes", "plan", "encoding"]
    )
    for shard, rows in rows_by_shard(table):
        header = read_header(folder, shard) if shard in version.files else {}
        for number in rows.tolist():
            row = table.slice(number, 1).to_pylist()[0]
            tensor = header.get(row["tensor"])
            shape = CODECS[row["encoding"]].tensor_shape(decode_plan(row["plan"]).shape, row["nbytes"])
            if tensor is None or (tensor.shape, tensor.offset, tensor.nbytes) != (shape, row["offset"], row["nbytes"]):
                yield index, f"disagrees with {shard} about media item {number:,}"
                return


def _pack_faults(folder: Folder, version: Version, split: str) -> Iterator[tuple[str, str]]:
    names = version.tables[f"samples/{split}"], version.tables[f"packs/{split}"]
    samples, packs = (read_table(folder, name) for name in names)
    listed, counts = to_numpy(one_array(packs["samples"]).flatten()), np.diff(list_offsets(packs["samples"]))
    owners = to_numpy(samples["pack"])
    if (
        not np.array_equal(np.sort(listed), np.arange(len(samples)))
        or (owners[listed] != np.arange(len(packs)).repeat(counts)).any()
    ):
        yield names[1], "does not hold each sample exactly once"
        return
    media = to_numpy(one_array(samples["media"]).flatten())
    if len(media) and not 0 <= media.min() <= media.max() < len(read_table(folder, version.tables["media"])):
        yield names[0], "names media that the media table lacks"
    starts, lengths = to_numpy(samples["token_start"]), to_numpy(samples["length"])
    for shard, rows in rows_by_shard(packs):
        tensor = read_header(folder, shard)["sample_offsets"]
        offsets = np.frombuffer(folder.read_range(shard, tensor.offset, tensor.nbytes), np.int64)
        own = np.flatnonzero(np.isin(owners, rows))
        at = np.searchsorted(offsets, starts[own]).clip(0, len(offsets) - 2)
        if (offsets[at] != starts[own]).any() or (np.diff(offsets)[at] != lengths[own]).any():
            yield names[0], f"disagrees with {shard} about where its samples lie"
