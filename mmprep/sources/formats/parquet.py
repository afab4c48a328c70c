"""A Parquet file is read page by page, since one row group may hold a million rows."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import IO, Any

import pyarrow as pa

from mmprep.io.containers.parquet.batches import batches_of, open_parquet
from mmprep.io.containers.parquet.huge_pages import without_huge_pages
from mmprep.io.containers.parquet.page_header import read_page
from mmprep.io.containers.parquet.page_stream import UnusualPage
from mmprep.io.types import Cell, ValuePath
from mmprep.sources.formats.base import OpenManifest
from mmprep.sources.formats.table import Group, TableInput
from mmprep.sources.formats.table_rows import Run

_SIGNATURE = b"PAR1"
_PAGES_WALKED = 64


class Parquet(TableInput):
    suffixes = (".parquet",)

    def recognises(self, manifest: OpenManifest) -> bool:
        return manifest.head.startswith(_SIGNATURE)

    def open(self, stream: IO[bytes]) -> "_ParquetFile":
        return _ParquetFile(stream)

    def read_through(self, manifest: OpenManifest) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
        file = open_parquet(manifest.stream)
        return file.schema_arrow, (rows for group in range(file.num_row_groups) for rows in batches_of(file, group))


PARQUET = Parquet()


class _ParquetFile:
    """This reads forwards. It starts again at a row group only to go back, or to leave its own."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, file = stream, open_parquet(stream)
        self.schema, self._metadata = file.schema_arrow, file.metadata
        self._groups = [self._metadata.row_group(number) for number in range(file.num_row_groups)]
        self._group_starts = list(accumulate((group.num_rows for group in self._groups), initial=0))
        self._group, self._first_row, self._has_stand_ins = -1, 0, False
        self._batches: Iterator[pa.RecordBatch] = iter(())
        self._batch: Any = ()

    def groups(self) -> list[Group]:
        least = _row_bytes_with_repeats(self._stream, self._groups[0]) if self._groups else 0
        return [Group(group.num_rows, max(group.total_byte_size, least * group.num_rows)) for group in self._groups]

    def runs(self, group: int, start: int, stop: int) -> Iterator[Run]:
        while start < stop:
            self._go_to(group, start)
            rows = self._batch.slice(start - self._first_row, stop - start)
            yield Run(rows, partial(_cell, self._group_starts[group] + start), self._has_stand_ins)
            start += len(rows)

    def _go_to(self, group: int, row: int) -> None:
        """Hold the batch that has this row."""
        if group != self._group or row < self._first_row:
            self._group, self._first_row, self._batch, self._batches = group, 0, (), iter(())
            view = without_huge_pages(self._stream, self._metadata, group)
            self._has_stand_ins = view is not None
            self._batches = batches_of(open_parquet(view or self._stream, self._metadata), group)
        while row >= self._first_row + len(self._batch):
            self._first_row += len(self._batch)
            self._batch = next(self._batches, None)
            if self._batch is None:
                raise pa.ArrowInvalid("a row group has fewer rows than the footer says")


def _cell(first_row: int, row: int, path: ValuePath, size: int) -> Cell:
    return Cell(first_row + row, path)


def _row_bytes_with_repeats(stream: IO[bytes], first_group: Any) -> int:
    """Estimate a row's size as that of one value of each dictionary. The footer counts a repeated value only once.

    The pages are walked from the file's start, since pyarrow ends the process when asked about a damaged column.
    """
    offset, walked_bytes, row_bytes = len(_SIGNATURE), 0, 0
    with suppress(UnusualPage):  # The workers report a damaged page.
        for _ in range(_PAGES_WALKED):
            if walked_bytes >= first_group.total_byte_size:
                break
            page = read_page(stream, offset)
            row_bytes += page.full_size // page.dictionary_values if page.dictionary_values > 0 else 0
            offset, walked_bytes = page.end, walked_bytes + page.start - page.offset + page.full_size
    return row_bytes
