"""Rows of Arrow data become Python values.

Audio that a table holds as {array, sampling_rate} becomes a WAV file of the very same numbers.
"""

import os
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from mmprep.errors import BuildError
from mmprep.io import locations
from mmprep.io.containers.tables import open_table
from mmprep.io.types import Cell

_PCM, _FLOAT = 1, 3  # WAV's numbers for its formats
_MAX_CHANNELS = 64
_MAX_RATE = 768_000


def python_rows(batch: pa.RecordBatch) -> list[dict[str, Any]]:
    """Return the rows, with each waveform as the bytes of a file."""
    waveforms = [field.name for field in batch.schema if holds_waveforms(field.type)]
    if not waveforms:
        return _plain_rows(batch)
    rows = [dict.fromkeys(batch.schema.names) | row for row in _plain_rows(batch.drop_columns(waveforms))]
    for name in waveforms:
        for row, scalar in zip(rows, batch.column(name), strict=True):
            row[name] = _waveform_entry(scalar)
    return rows


def _plain_rows(batch: pa.RecordBatch) -> list[dict[str, Any]]:
    if not batch.num_columns:
        return [{} for _ in range(len(batch))]
    try:
        return batch.to_pylist()
    except (ValueError, OverflowError):
        return list(map(_python_value, batch.to_struct_array()))


def _python_value(scalar: pa.Scalar) -> Any:
    """Convert a value that Python's types may not hold. A time in nanoseconds, for one, becomes its text."""
    try:
        return scalar.as_py()
    except (ValueError, OverflowError):
        if isinstance(scalar, pa.StructScalar):
            return {key: _python_value(value) for key, value in scalar.items()}
        if isinstance(scalar, pa.ListScalar):
            return list(map(_python_value, scalar.values))
        return scalar.cast(pa.string()).as_buffer().to_pybytes().decode(errors="surrogateescape")


def holds_waveforms(kind: pa.DataType) -> bool:
    """Say whether a column of this type holds a waveform in each row, or a list of them."""
    if _is_list(kind):
        return holds_waveforms(kind.value_type)
    return pa.types.is_struct(kind) and {"array", "sampling_rate"} <= {field.name for field in kind}


def _waveform_entry(scalar: pa.Scalar) -> Any:
    """Return a waveform as {"bytes": …} with its other keys, or a list of them as a list."""
    if not scalar.is_valid:
        return None
    if _is_list(scalar.type):
        return list(map(_waveform_entry, scalar.values))
    entry = {key: value.as_py() for key, value in scalar.items() if key not in ("array", "sampling_rate")}
    if not scalar["array"].is_valid:
        return entry
    data = _wav(scalar["array"], scalar["sampling_rate"].as_py())
    # An entry with neither "bytes" nor "path" is rejected. Its path may name another file than the numbers came from.
    return {"array": None, "sampling_rate": None} if data is None else entry | {"bytes": data}


def _is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _wav(array: pa.Scalar, rate: Any) -> bytes | None:
    samples = _samples(array)
    if samples is None or not isinstance(rate, int | float) or not 0 < rate <= _MAX_RATE or rate % 1:
        return None
    channels, width = samples.shape[1], samples.itemsize
    if channels > _MAX_CHANNELS or samples.nbytes >= 1 << 31:
        return None
    encoding, frame_bytes = _FLOAT if samples.dtype.kind == "f" else _PCM, channels * width
    layout = struct.pack("<HHIIHH", encoding, channels, int(rate), int(rate) * frame_bytes, frame_bytes, 8 * width)
    return _chunk(b"RIFF", b"WAVE" + _chunk(b"fmt ", layout) + _chunk(b"data", samples.tobytes()))


def _chunk(name: bytes, body: bytes) -> bytes:
    return name + len(body).to_bytes(4, "little") + body


def _samples(array: pa.Scalar) -> np.ndarray | None:
    """Return the numbers as [samples, channels]. Whole numbers of another width than 16 bits have no known scale."""
    array = array.value if isinstance(array, pa.ExtensionScalar) else array
    if not _is_list(array.type):
        return None
    values, lines = array.values, 1
    if _is_list(values.type):
        if values.null_count or len(values.value_lengths().unique()) != 1:
            return None
        values, lines = values.flatten(), len(values)
    if not len(values) or values.null_count or not (pa.types.is_floating(values.type) or values.type == pa.int16()):
        return None
    numbers: np.ndarray = values.to_numpy().reshape(lines, -1)
    numbers = numbers.astype(np.float32) if numbers.dtype == np.float16 else numbers
    return numbers.T if lines <= numbers.shape[1] else numbers  # The shorter axis is that of the channels.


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
