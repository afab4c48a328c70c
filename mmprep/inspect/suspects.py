"""The samples that are worth a look are chosen here, each group for its own reason."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mmprep.codes import WarningCode
from mmprep.common.arrays import list_offsets, one_array, to_numpy
from mmprep.common.units import counted
from mmprep.inspect.dead_media import DeadMedia, Fault
from mmprep.inspect.sample_changes import has_own_id
from mmprep.inspect.sample_view import SampleViewer
from mmprep.packing.order import permutation
from mmprep.sources.exclusions import is_entry

_SEEDED = 8
_SHOWN = 4
_EXTREMES = 2
_LISTED = 200
_FAULTS: dict[Fault, tuple[str, str]] = {
    "blank": ("Blank media", "Each frame is of one colour."),
    "frozen": ("Frozen videos", "All the frames that were taken show the same picture."),
    "silent": ("Silent audio", "No part of it is louder than -60 dB."),
}

Pick = tuple[SampleViewer, int]


@dataclass(frozen=True)
class Group:
    anchor: str
    title: str
    note: str
    shown: list[Pick]
    count: int | None = None  # of all the samples that have this fault, if it is one
    entries: tuple[str, ...] = ()  # the first of those, as `rows.exclude` takes them


def dead_media_groups(viewers: list[SampleViewer], dead: DeadMedia) -> list[Group]:
    groups = []
    for fault, (title, note) in _FAULTS.items():
        if items := dead.items.get(fault):
            found = [(viewer, samples_using(viewer, items)) for viewer in viewers]
            picks = [(viewer, sample) for viewer, samples in found for sample in samples[:_LISTED].tolist()][:_LISTED]
            count = sum(len(samples) for _, samples in found)
            groups.append(Group(fault, title, note, picks[:_SHOWN], count, _exclude_entries(viewers, picks)))
    return groups


def warning_groups(viewers: list[SampleViewer], counts: dict[str, int]) -> list[Group]:
    """Our warnings describe right samples, and are no findings. One that only an earlier release gave is."""
    groups = []
    for code, count in counts.items():
        picks = [(viewer, sample) for viewer in viewers for sample in _first_with_warning(viewer, code)]
        anchor, title, shown = f"warning-{code}", f"Samples with the warning {code}", picks[:_EXTREMES]
        if code in set(WarningCode):
            meaning = WarningCode(code).meaning.replace("`", "")
            groups.append(Group(anchor, title, f"{meaning}, in {counted(count, 'sample')}.", shown))
        else:
            groups.append(
                Group(anchor, title, "They may be wrong. Build the dataset again to mend them.", shown, count)
            )
    return groups


def extreme_groups(viewer: SampleViewer) -> list[Group]:
    """Return the longest samples, those with the fewest trained tokens, and a seeded choice."""
    lengths, trained = (to_numpy(viewer.samples.column(column)) for column in ("length", "trained_tokens"))

    def first(order: np.ndarray, count: int = _EXTREMES) -> list[Pick]:
        return [(viewer, sample) for sample in order[:count].tolist()]

    note = f"The longest has {counted(int(lengths.max()), viewer.task.unit)}."
    groups = [Group("longest", "The longest samples", note, first(np.argsort(-lengths, kind="stable")))]
    if trained.any():
        note = f"The fewest is {trained.min():,}, and the median {np.median(trained):,.0f}."
        picks = first(np.argsort(trained, kind="stable"))
        groups.append(Group("fewest-trained", "The samples with the fewest trained tokens", note, picks))
    seeded = np.sort(permutation(len(lengths), "report")[:_SEEDED])  # A stride could fall in step with a pattern.
    return [*groups, Group("seeded", "Samples drawn at random", "", first(seeded, _SEEDED))]


def _exclude_entries(viewers: list[SampleViewer], picks: list[Pick]) -> tuple[str, ...]:
    """Name each row by its own id if no other has it, since a line moves when rows or files are added above it."""
    columns = ["id", "source", "line"]
    tables = {viewer: viewer.samples.select(columns) for viewer in viewers}
    rows = pa.concat_tables(tables[viewer].slice(sample, 1) for viewer, sample in picks)
    ids = one_array(rows["id"])
    rows_of_same_id = pa.concat_tables(table.filter(pc.is_in(table["id"], ids)) for table in tables.values())
    rows_of_id = Counter(rows_of_same_id.group_by(columns).aggregate([])["id"].to_pylist())
    entries = []
    for row, is_own in zip(rows.to_pylist(), has_own_id(rows), strict=True):
        is_named = is_own and rows_of_id[row["id"]] == 1 and is_entry(row["id"])
        entries.append(row["id"] if is_named else f"{row['source']}:{row['line']}")
    return tuple(dict.fromkeys(entries))


def samples_using(viewer: SampleViewer, items: list[int]) -> np.ndarray:
    media, item_of_row = one_array(viewer.samples.column("media")), viewer.reader.items.distinct[1]
    uses = np.flatnonzero(np.isin(item_of_row[to_numpy(media.flatten())], item_of_row[items]))
    return np.unique(np.searchsorted(list_offsets(media), uses, "right") - 1)


def _first_with_warning(viewer: SampleViewer, code: str) -> list[int]:
    found: list[int] = []
    first_sample = 0
    for warnings in viewer.samples.column("warnings").chunks:
        owners = pc.list_parent_indices(warnings).filter(pc.starts_with(warnings.flatten(), f"{code}:"))
        found += (first_sample + np.unique(to_numpy(owners))[:_EXTREMES]).tolist()
        if len(found) >= _EXTREMES:
            break
        first_sample += len(warnings)
    return found
