"""The parts of a version are seen here as whole tables, whose rows are numbered through.

Asking for a row opens only its part. Asking for a column reads that of every part.
"""

from collections.abc import Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mmprep.common.arrays import distinct, list_offsets, offsets_of, one_array, ranges, to_numpy
from mmprep.dataset.catalog import Catalog
from mmprep.dataset.index import MEDIA, PACKS, SAMPLES, with_column
from mmprep.dataset.paths import changed_texts, resolved_path
from mmprep.packing.order import grouped


class JoinedTable:
    """A subclass says where each row lies, and turns a part's own numbers into those of the whole."""

    title: str
    schema: pa.Schema

    def __init__(self, catalog: Catalog, parts: np.ndarray) -> None:
        self._catalog, self._parts = catalog, parts

    @property
    def rows(self) -> int:
        raise NotImplementedError

    def locate(self, number: int) -> tuple[int, int]:
        """Return the part that holds a row, and the row's number there."""
        raise NotImplementedError

    def _order(self) -> np.ndarray | None:
        """Return each row's place among the parts' rows, laid end to end, unless that is its number."""
        return None

    def _numbered_through(self, part: int, table: pa.Table) -> pa.Table:
        raise NotImplementedError

    def row(self, number: int, columns: Sequence[str]) -> list[Any]:
        part, row = self.locate(number)
        table = self._numbered_through(part, self._catalog.table_of_part(part, self.title).row(row, columns))
        return [column[0].as_py() for column in table.columns]

    def select(self, columns: Sequence[str]) -> pa.Table:
        names = self._catalog.part_list[self.title]
        pieces = [
            self._numbered_through(part, self._catalog.whole(names[part].as_py(), columns))
            for part in self._parts.tolist()
        ]
        table, order = pa.concat_tables(pieces or [self.schema.empty_table().select(columns)]), self._order()
        return table if order is None or (order[1:] > order[:-1]).all() else table.take(order)

    def column(self, name: str) -> pa.ChunkedArray:
        return self.select([name])[name]

    @cached_property
    def table(self) -> pa.Table:
        return self.select(self.schema.names)


class ItemTable(JoinedTable):
    """The parts' tables of media follow one another. So an item has a row for each of them that holds it."""

    title, schema = "media", MEDIA

    def __init__(self, catalog: Catalog) -> None:
        files = one_array(catalog.part_list["media"]).dictionary_encode()
        parts, file_of_part = distinct(to_numpy(files.indices))
        super().__init__(catalog, parts)
        self._starts = offsets_of(to_numpy(catalog.part_list["media_count"])[parts])
        self.first_of_part = self._starts[file_of_part]

    @property
    def rows(self) -> int:
        return int(self._starts[-1])

    def locate(self, number: int) -> tuple[int, int]:
        at = int(np.searchsorted(self._starts, number, "right")) - 1
        return int(self._parts[at]), number - int(self._starts[at])

    @cached_property
    def distinct(self) -> tuple[np.ndarray, np.ndarray]:
        """The first row of each item, and for each row the place of its item among those."""
        return distinct(to_numpy(self.column("key")))

    def _numbered_through(self, part: int, table: pa.Table) -> pa.Table:
        if "path" not in table.column_names:
            return table
        resolve = partial(resolved_path, base=self._catalog.version.base(self._catalog.folder))
        return with_column(table, "path", changed_texts(table["path"], resolve, holding="./"))


class SplitTables:
    """This numbers one split's samples in manifest order, and its packs as its list of packs does."""

    def __init__(self, catalog: Catalog, items: ItemTable, split: str) -> None:
        self.catalog, self.items, self.split = catalog, items, split
        self._is_own = to_numpy(pc.equal(catalog.part_list["split"], split))
        self.parts = np.flatnonzero(self._is_own)
        self.sample_starts, self.pack_starts = self._starts("sample_count"), self._starts("pack_count")
        self.samples, self.packs = _SampleTable(self), _PackTable(self)
        self.samples_of_part = lru_cache(64)(self._samples_of_part)

    def _starts(self, column: str) -> np.ndarray:
        """Return where each part's rows begin, when those of this split's parts are laid end to end."""
        return offsets_of(to_numpy(self.catalog.part_list[column]) * self._is_own)

    @property
    def pack_list(self) -> pa.Table:
        return self.catalog.pack_list(self.split)

    @cached_property
    def pack_places(self) -> np.ndarray:
        return self.pack_starts[to_numpy(self.pack_list["part"])] + to_numpy(self.pack_list["row"])

    @cached_property
    def pack_numbers(self) -> np.ndarray:
        """The number of the pack at each place. Of a repeated pack, it is the first."""
        return np.unique(self.pack_places, return_index=True)[1]

    @cached_property
    def runs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Neighbouring samples of one part make a run. These are the runs' parts, first samples and first places."""
        parts, counts = map(to_numpy, self.catalog.sample_order(self.split).columns)
        by_part, places = grouped(parts), np.empty(len(parts), np.int64)
        places[by_part] = offsets_of(counts[by_part])[:-1]
        return parts, offsets_of(counts), places

    def _samples_of_part(self, part: int) -> np.ndarray:
        parts, firsts, _ = self.runs
        own = np.flatnonzero(parts == part)
        return ranges(firsts[own], firsts[own + 1] - firsts[own])


class _SampleTable(JoinedTable):
    title, schema = "samples", SAMPLES

    def __init__(self, split: SplitTables) -> None:
        super().__init__(split.catalog, split.parts)
        self._split = split

    @property
    def rows(self) -> int:
        return int(self._split.sample_starts[-1])

    def locate(self, number: int) -> tuple[int, int]:
        parts, firsts, places = self._split.runs
        run = int(np.searchsorted(firsts, number, "right")) - 1
        return int(parts[run]), int(places[run] - self._split.sample_starts[parts[run]] + number - firsts[run])

    def _order(self) -> np.ndarray:
        _, firsts, places = self._split.runs
        return ranges(places, np.diff(firsts))

    def _numbered_through(self, part: int, table: pa.Table) -> pa.Table:
        split = self._split
        if "pack" in table.column_names:
            table = with_column(table, "pack", split.pack_numbers[split.pack_starts[part] + to_numpy(table["pack"])])
        if "media" in table.column_names and (first := split.items.first_of_part[part]):
            table = with_values(table, "media", to_numpy(one_array(table["media"]).flatten()) + first)
        return table


class _PackTable(JoinedTable):
    title, schema = "packs", PACKS

    def __init__(self, split: SplitTables) -> None:
        super().__init__(split.catalog, split.parts)
        self._split = split

    @property
    def rows(self) -> int:
        return len(self._split.pack_list)

    def locate(self, number: int) -> tuple[int, int]:
        packs = self._split.pack_list
        return packs["part"][number].as_py(), packs["row"][number].as_py()

    def _order(self) -> np.ndarray:
        return self._split.pack_places

    def _numbered_through(self, part: int, table: pa.Table) -> pa.Table:
        if "samples" not in table.column_names:
            return table
        rows = to_numpy(one_array(table["samples"]).flatten())
        return with_values(table, "samples", self._split.samples_of_part(part)[rows])


def with_values(table: pa.Table, name: str, values: np.ndarray | pa.Array) -> pa.Table:
    """Return the table with other values in the lists of a column, which keep their lengths."""
    return with_column(table, name, pa.LargeListArray.from_arrays(list_offsets(table[name]), values))
