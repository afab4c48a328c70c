"""Rows are marked as left out: those that `rows.exclude` lists, and those beyond their source's `fraction`."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mmprep.codes import LeftOut
from mmprep.common.arrays import to_numpy
from mmprep.common.hashing import key_of
from mmprep.dataset.folder import Folder
from mmprep.dataset.index import TEXT, read_table, write_table
from mmprep.errors import UsageError
from mmprep.io.locations import absolute
from mmprep.pipeline.stages.read_near_misses import refuse_near_misses
from mmprep.pipeline.stages.split_points import sides_of
from mmprep.pipeline.work.cache import Namespace, WorkCache
from mmprep.pipeline.work.context import CachedJob, Context, run_cached
from mmprep.pipeline.work.fragments import FragmentedTable
from mmprep.pipeline.work.plans import Files
from mmprep.pipeline.work.rows import KEPT_COLUMNS, ROWS, Rows
from mmprep.sources.exclusions import Exclusions


@dataclass(frozen=True)
class Matches:
    """These are the entries that may not do what the user meant, each with its place in the list."""

    unmatched: list[str]
    several: list[str]  # ids that more than one row has


def exclude(context: Context, rows: Rows, exclusions: Exclusions) -> tuple[Rows, Matches]:
    """Leave out the listed rows, before any of their media is looked for."""
    exclusions = exclusions.read_loosely(_literal_lines(rows, exclusions))
    matcher = _Matcher(exclusions, rows.manifests)
    marked = _marked(context, rows, map(matcher.listed, rows.table), LeftOut.EXCLUDED)
    refuse_moved_lines(context.cache, exclusions, matcher.hashes_by_line(), marked)
    if unmatched := matcher.unmatched():
        refuse_near_misses(exclusions, unmatched, marked)
    return marked, Matches(list(map(exclusions.describe, unmatched)), matcher.several())


def _literal_lines(rows: Rows, exclusions: Exclusions) -> set[str]:
    """Return the lines that name a row just as they stand, though they seem to have quotes, commas or a comment."""
    if not (loose := exclusions.loose_lines()):
        return set()
    lines = pa.array(loose, TEXT)
    ids = {each for table in rows.table for each in table["id"].filter(pc.is_in(table["id"], lines)).to_pylist()}
    return ids | exclusions.places(rows.manifests).keys()


def keep_shares(context: Context, rows: Rows, files: Files) -> Rows:
    """Leave out the rows beyond a source's `fraction` that were read only to see whether they are held out."""
    is_outside = rows.table.column("is_outside_share").astype(bool)
    if not is_outside.any():
        return rows
    is_outside &= ~sides_of(context, rows, files).is_held_out
    by_fragment = (is_outside[rows.table.span(number)] for number in range(len(rows.table.names)))
    return _marked(context, rows, by_fragment, LeftOut.NOT_IN_SHARE)


def _marked(context: Context, rows: Rows, chosen_by_fragment: Iterable[np.ndarray], why: LeftOut) -> Rows:
    """Return the rows with a marked copy in place of each fragment that has some of the chosen ones."""
    chosen = {number: is_chosen for number, is_chosen in enumerate(chosen_by_fragment) if is_chosen.any()}

    def job(number: int) -> CachedJob:
        name, is_chosen = rows.table.names[number], chosen[number]
        return CachedJob(key_of(name, is_chosen.tobytes(), why), _mark_rows, lambda: (name, is_chosen, why))

    marked = dict(zip(chosen, run_cached(context, Namespace.ROWS, map(job, chosen)), strict=True))
    names = [marked.get(number, name) for number, name in enumerate(rows.table.names)]
    return replace(rows, table=FragmentedTable(context.folder, names, ROWS, kept=KEPT_COLUMNS))


class _Matcher:
    def __init__(self, exclusions: Exclusions, manifests: list[str]) -> None:
        self._exclusions, self._places = exclusions, exclusions.places(manifests)
        self._ids = pa.array(list(exclusions.line_of_entry), TEXT)
        self._lines: dict[str, list[int]] = defaultdict(list)  # by manifest
        for manifest, line in self._places.values():
            self._lines[manifest].append(line)
        self._hash_at_place: dict[tuple[str, int], int] = {}  # of the rows that were found
        self._rows_of_id: Counter[str] = Counter()

    def listed(self, fragment: pa.Table) -> np.ndarray:
        """Return whether the list names each row."""
        is_listed = to_numpy(pc.is_in(fragment["id"], self._ids))
        found = fragment.select(["id", "source", "line"]).filter(is_listed).to_pydict().values()
        for entry, *place in dict.fromkeys(zip(*found, strict=True)):  # A transform's rows count once.
            self._rows_of_id[entry] += 1
            if entry in self._places and self._places[entry] != tuple(place):
                one, other = (f"{absolute(manifest)}:{line}" for manifest, line in (self._places[entry], place))
                raise UsageError(
                    f"{self._exclusions.describe(entry)} names one row by its line, and is the id of another. "
                    f"Write {one} for the first, or {other} for the second."
                )
        lines = to_numpy(fragment["line"])
        for manifest in self._lines.keys() & fragment["source"].unique().to_pylist():
            is_at_place = to_numpy(pc.equal(fragment["source"], manifest)) & np.isin(lines, self._lines[manifest])
            for row in fragment.select(["line", "row_hash"]).filter(is_at_place).to_pylist():
                self._hash_at_place[manifest, row["line"]] = row["row_hash"]
            is_listed |= is_at_place
        return is_listed

    def unmatched(self) -> list[str]:
        return [
            entry
            for entry in self._exclusions.line_of_entry
            if not self._rows_of_id[entry] and self._places.get(entry) not in self._hash_at_place
        ]

    def hashes_by_line(self) -> dict[str, int]:
        """Return the hash of the row that each FILE:LINE names, or 0."""
        return {entry: self._hash_at_place.get(place, 0) for entry, place in self._places.items()}

    def several(self) -> list[str]:
        counts = ((entry, self._rows_of_id[entry]) for entry in self._exclusions.line_of_entry)
        return [
            f"{self._exclusions.describe(entry)} is the id of {count:,} rows" for entry, count in counts if count > 1
        ]


# What follows runs in a worker.


def _mark_rows(folder: Folder, prefix: str, name: str, is_chosen: np.ndarray, why: LeftOut) -> str:
    """A row that was rejected is no longer a reject. One that is left out already keeps its reason."""
    table = read_table(folder, name)
    kept_reasons = [str(code) for code in LeftOut if (code, why) != (LeftOut.FILTERED, LeftOut.NOT_IN_SHARE)]
    is_marked = is_chosen & ~to_numpy(pc.is_in(table["reason"], pa.array(kept_reasons)))
    marks: dict[str, object] = {"reason": str(why), "message": None, "unused_fields": [], "assumed": []}
    if why == LeftOut.EXCLUDED:  # The others' files have been found by then, and are numbered by their file references.
        marks["file_refs"] = []
    for column, mark in marks.items():
        values = [mark if marked else own for marked, own in zip(is_marked, table[column].to_pylist(), strict=True)]
        table = table.set_column(ROWS.get_field_index(column), column, pa.array(values, ROWS.field(column).type))
    return write_table(folder, prefix, table)


def refuse_moved_lines(cache: WorkCache, exclusions: Exclusions, hash_of_entry: dict[str, int], rows: Rows) -> None:
    """Raise `UsageError` if the row that an entry named in the last build stands at another line, and is kept.

    `hash_of_entry` has the hash of the row that each such entry names now, or 0. It is kept for the next build.
    """
    before = cache.load(Namespace.EXCLUDED, dict[str, int]) or {}
    if before == hash_of_entry:
        return
    displaced = {old: entry for entry, old in before.items() if old and hash_of_entry.get(entry, old) != old}
    if displaced:
        found = np.flatnonzero(np.isin(rows.table.column("row_hash"), np.array(list(displaced), np.uint64)))
        for row in rows.table.take(found, ["row_hash", "reason", "source", "line"]).to_pylist():
            if row["reason"] != LeftOut.EXCLUDED:
                raise UsageError(
                    f"{exclusions.describe(displaced[row['row_hash']])} named a row that has moved to line "
                    f"{row['line']}. Write {row['source']}:{row['line']}, or give the rows ids and list those."
                )
    cache.save(Namespace.EXCLUDED, hash_of_entry)
