"""The rows that `rows.exclude` lists are marked as left out, before any of their media is looked for."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mmprep.codes import LeftOut
from mmprep.errors import UsageError
from mmprep.executors.base import Job
from mmprep.executors.supervision import run_or_stop
from mmprep.hashing import key_of
from mmprep.inputs.exclusions import Exclusions
from mmprep.locations import absolute
from mmprep.store.cache import Memo
from mmprep.store.folder import Folder
from mmprep.store.schemas import TEXT
from mmprep.store.tables import FragmentedTable, read_table, to_numpy, write_table
from mmprep.work.context import Context
from mmprep.work.rows import KEPT_COLUMNS, ROWS, Rows


@dataclass(frozen=True)
class Matches:
    """These are the entries that may not do what the user meant, each with its place in the list."""

    unmatched: list[str] = field(default_factory=list)
    several: list[str] = field(default_factory=list)  # ids that more than one row has


def exclude(context: Context, rows: Rows, exclusions: Exclusions) -> tuple[Rows, Matches]:
    """Return the rows with a marked copy in place of each fragment that has some of the listed ones."""
    matcher, memo, names = _Matcher(exclusions, rows.manifests), Memo(context.folder, "rows"), list(rows.table.names)

    def jobs() -> Iterator[Job]:
        for number, fragment in enumerate(rows.table):
            if (is_listed := matcher.listed(fragment)).any():
                key = key_of(names[number], is_listed.tobytes())
                if name := memo.get(key):
                    names[number] = name
                else:
                    yield Job(_mark_rows, (context.folder, memo.prefix(key), names[number], is_listed), label=number)

    for job, name in run_or_stop(context.executor, jobs()):
        names[job.label] = name
    context.used_files.update(names)
    return replace(rows, table=FragmentedTable(context.folder, names, ROWS, kept=KEPT_COLUMNS)), matcher.matches()


class _Matcher:
    def __init__(self, exclusions: Exclusions, manifests: list[str]) -> None:
        self._exclusions, self._places = exclusions, exclusions.places(manifests)
        self._ids = pa.array(list(exclusions.line_of_entry), TEXT)
        self._lines: dict[str, list[int]] = defaultdict(list)  # by manifest
        for manifest, line in self._places.values():
            self._lines[manifest].append(line)
        self._found_places: set[tuple[str, int]] = set()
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
            self._found_places.update((manifest, line) for line in lines[is_at_place].tolist())
            is_listed |= is_at_place
        return is_listed

    def matches(self) -> Matches:
        matches = Matches()
        for entry in self._exclusions.line_of_entry:
            if (count := self._rows_of_id[entry]) > 1:
                matches.several.append(f"{self._exclusions.describe(entry)} is the id of {count:,} rows")
            elif not count and self._places.get(entry) not in self._found_places:
                matches.unmatched.append(self._exclusions.describe(entry))
        return matches


# What follows runs in a worker.


def _mark_rows(folder: Folder, prefix: str, name: str, is_listed: np.ndarray) -> str:
    """A row that was rejected is no longer a reject. One that is left out already keeps its reason."""
    table = read_table(folder, name)
    is_marked = is_listed & ~to_numpy(pc.is_in(table["reason"], pa.array(list(map(str, LeftOut)))))
    marks: dict[str, object] = {
        "reason": str(LeftOut.EXCLUDED),
        "message": None,
        "mentions": [],
        "unused_fields": [],
        "assumed": [],
    }
    for column, mark in marks.items():
        values = [mark if marked else own for marked, own in zip(is_marked, table[column].to_pylist(), strict=True)]
        table = table.set_column(ROWS.get_field_index(column), column, pa.array(values, ROWS.field(column).type))
    return write_table(folder, prefix, table)
