"""A value is read from a Parquet file by its address.

Parquet can be entered only at a row group. So each column's reader stays where it is, and addresses that come in the
file's order cost one pass in all.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import IO, Any

import pyarrow as pa

from mmprep.io.containers.parquet.batches import batches_of, open_parquet, python_rows
from mmprep.io.containers.parquet.huge_pages import without_huge_pages
from mmprep.io.containers.parquet.page_stream import PageStream, UnusualPage
from mmprep.io.types import Cell, PageSpan

_OPEN_PAGES = 8


def bytes_found(look_up: Callable[[], Any]) -> bytes | None:
    """Return what a look-up in a table finds, or None if that is not bytes, or the table has no such place."""
    try:
        value = look_up()
    except (LookupError, TypeError, StopIteration, UnusualPage, pa.ArrowInvalid):
        return None
    except OSError as error:
        if error.errno is not None:
            raise
        return None  # This is how pyarrow reports bytes that it cannot decompress.
    return value if isinstance(value, bytes) else None


class ParquetValues:
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._columns: dict[str, _Column] = {}
        self._pages: dict[int, PageStream] = {}  # by where the page ends

    def read(self, address: Cell | PageSpan) -> bytes | None:
        """Return the bytes at `address`, or None if the file holds none there."""
        return bytes_found(lambda: self._cell(address) if isinstance(address, Cell) else self._span(address))

    def _cell(self, cell: Cell) -> Any:
        name = str(cell.path[0])
        if name not in self._columns:
            self._columns[name] = _Column(self._stream, name)
        value = self._columns[name].row(cell.row)
        for step in cell.path:
            value = value[step]
        return value

    def _span(self, span: PageSpan) -> bytes:
        page = self._pages.pop(span.end, None)
        if page is None or page.place()[0] != span.start or page.place()[1] > span.skip:
            page = PageStream(self._stream, span.codec, span.start, span.end)
        for _ in page.pieces(span.skip - page.place()[1]):
            pass
        value = page.read(span.size)
        self._pages = dict([*self._pages.items(), (span.end, page)][-_OPEN_PAGES:])
        return value


class _Column:
    """This reads one column forwards. It starts again at a row group only to go back, or to leave its own."""

    def __init__(self, stream: IO[bytes], name: str) -> None:
        self._stream, self._name = stream, name
        self._metadata = metadata = open_parquet(stream).metadata
        sizes = (metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))
        self._group_starts = list(accumulate(sizes, initial=0))
        self._group, self._first_row = -1, 0
        self._batches: Iterator[pa.RecordBatch] = iter(())
        self._batch: Any = ()
        self._rows: list[Any] = []  # of the batch, once one of them is asked for

    def row(self, number: int) -> Any:
        if number >= self._group_starts[-1]:
            raise IndexError(number)
        group = bisect_right(self._group_starts, number) - 1
        if group != self._group or number < self._first_row:
            self._group, self._first_row, self._batch = group, self._group_starts[group], ()
            # A small value may lie in a huge page.
            view = without_huge_pages(self._stream, self._metadata, group, self._name)
            self._batches = batches_of(open_parquet(view or self._stream, self._metadata), group, [self._name])
        while number >= self._first_row + len(self._batch):
            self._first_row += len(self._batch)
            self._batch, self._rows = next(self._batches), []
        self._rows = self._rows or python_rows(self._batch)
        return self._rows[number - self._first_row]
