"""Media that lies within a table is read from there by its address."""

import os
from collections.abc import Callable
from typing import Any

from mmprep.errors import BuildError
from mmprep.io import locations
from mmprep.io.containers.table_values import python_rows
from mmprep.io.containers.tables import open_table
from mmprep.io.types import Cell


class _OpenColumn:
    """One column of a table. Cells that are asked for in the file's order cost one pass in all."""

    def __init__(self, container: bytes, name: str) -> None:
        self.stream = locations.open_location(os.fsdecode(container))
        self._table = open_table(self.stream, self.stream.peek(8), name)
        self._last: tuple[Any, Any] = (None, None)  # A row may hold hundreds of frames, and is converted once.

    def value_at(self, cell: Cell) -> Any:
        if self._last[0] != (cell.group, cell.row):
            (row,) = python_rows(next(self._table.rows(cell.group, cell.row, cell.row + 1)))
            self._last = (cell.group, cell.row), row
        value = self._last[1]
        for step in cell.path:
            value = value[step]
        return value


# The columns of the table that was read last. They outlive a worker's job, since the next one goes on from there.
_open_columns: dict[tuple[bytes, str], _OpenColumn] = {}


def read_cell(container: bytes, cell: Cell, is_expected: Callable[[bytes], bool]) -> bytes:
    """Return the bytes at an address. If they are not those that the manifest's rows held, the build stops."""
    for _ in range(2):  # What is open may be an older file of that name.
        try:
            value = _value_at(container, cell)
        except BaseException:
            close_container()
            raise
        if isinstance(value, bytes) and is_expected(value):
            return value
        close_container()
    raise BuildError(
        f"{locations.storable(os.fsdecode(container))} changed or was removed while the media in it was read. "
        "Nothing was published. Run the command again, and leave the file as it is until the build ends."
    )


def close_container() -> None:
    while _open_columns:
        _open_columns.popitem()[1].stream.close()


def _value_at(container: bytes, cell: Cell) -> Any:
    """Return None if the file is gone, or has no such place."""
    if any(other != container for other, _ in _open_columns):
        close_container()
    key = (container, str(cell.path[0]))
    try:
        if key not in _open_columns:
            _open_columns[key] = _OpenColumn(*key)
        return _open_columns[key].value_at(cell)
    except (FileNotFoundError, LookupError, TypeError, ValueError, StopIteration, EOFError):
        return None
    except OSError as error:
        if error.errno is not None:
            raise
        return None  # This is how pyarrow reports bytes that it cannot decompress.
