"""One batch of an Arrow file is read by itself. A local one is mapped, so only the rows that are used take memory."""

import io
import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import IO, Any

import pyarrow as pa

from mmprep.io.containers.arrow import layout
from mmprep.io.containers.parquet.batches import BATCH_BYTES, BATCH_ROWS, python_rows
from mmprep.io.containers.parquet.values import bytes_found
from mmprep.io.types import ArrowCell, ArrowSpan, ValuePath

_MAPPED_FROM_BYTES = 1 << 20


@dataclass(frozen=True)
class _Read:
    """These bytes were handed to pyarrow, whose arrays point into them unless the file is compressed."""

    offset: int
    buffer: pa.Buffer
    mapping: mmap.mmap | None


class _Source(io.RawIOBase):
    """This is the file as pyarrow sees it. At an offset in `jumps`, reading goes on at another."""

    def __init__(self, stream: IO[bytes], jumps: dict[int, int]) -> None:
        self._stream, self._jumps, self._position = stream, jumps, 0
        self._size = stream.seek(0, os.SEEK_END)
        self.last = _Read(0, pa.py_buffer(b""), None)

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> Any:
        start = self._jumps.get(self._position, self._position)
        size = max(0, min(size, self._size - start))
        self._position = start + size
        self.last = self._read(start, size)
        return self.last.buffer

    def _read(self, start: int, size: int) -> _Read:
        if size >= _MAPPED_FROM_BYTES:
            with suppress(OSError):  # An object in storage cannot be mapped, nor can a file on some mounts.
                lead = start % mmap.ALLOCATIONGRANULARITY
                mapping = mmap.mmap(self._stream.fileno(), lead + size, offset=start - lead, access=mmap.ACCESS_READ)
                return _Read(start, pa.py_buffer(mapping).slice(lead), mapping)
        self._stream.seek(start)
        return _Read(start, pa.py_buffer(self._stream.read(size)), None)


class Batch:
    """This is a batch that knows where in the file its values lie."""

    def __init__(self, number: int, rows: pa.RecordBatch, body: _Read) -> None:
        self.number, self.rows, self._body = number, rows, body

    def address(self, row: int, path: ValuePath, size: int) -> ArrowSpan | ArrowCell:
        """Return the range of the file that holds a value, or its cell if the file holds it in another form."""
        pointer = _pointer_to(self.rows.column(path[0]), row, path[1:])
        body = self._body.buffer
        if pointer is not None and body.address <= pointer <= body.address + body.size - size:
            return ArrowSpan(self._body.offset + pointer - body.address, size)
        return ArrowCell(self.number, row, path)

    def release(self) -> None:
        """Give back the memory of the rows that were used. They are read again if they are used again."""
        if self._body.mapping is not None:
            self._body.mapping.madvise(mmap.MADV_DONTNEED)


class ArrowFile:
    """The batch that was read last is kept, since the next rows or values are mostly in it too."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._messages = stream, layout.messages(stream)
        self._is_file_format = layout.is_file_format(stream)
        self.batches = [message for message in self._messages if message.kind == layout.BATCH]
        self._dictionaries = [message for message in self._messages if message.kind == layout.DICTIONARY]
        self._last: Batch | None = None

    def batch(self, number: int) -> Batch:
        if self._last is None or self._last.number != number:
            self._last = None  # Two batches are never held at once.
            self._last = self._read(number)
        return self._last

    def _read(self, number: int) -> Batch:
        wanted = self.batches[number]
        if self._is_file_format:
            source = _Source(self._stream, {})
            rows = pa.ipc.open_file(source).get_batch(number)
        else:
            needed = [self._messages[0], *(each for each in self._dictionaries if each.start < wanted.start), wanted]
            source = _Source(self._stream, {before.end: after.start for before, after in pairwise(needed)})
            rows = pa.ipc.open_stream(source).read_next_batch()
        batch = Batch(number, checked(rows), source.last)
        batch.release()
        return batch


class ArrowValues:
    """This reads values by their addresses. A span needs nothing of the file but itself."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._file: ArrowFile | None = None
        self._last: tuple[Any, Any] = (None, None)  # A row may hold hundreds of frames, and is converted once.

    def read(self, address: ArrowSpan | ArrowCell) -> bytes | None:
        """Return the bytes at `address`, or None if the file holds none there."""
        if isinstance(address, ArrowSpan):
            self._stream.seek(address.offset)
            return self._stream.read(address.size)
        return bytes_found(lambda: self._cell(address))

    def _cell(self, cell: ArrowCell) -> Any:
        if self._last[0] != (place := (cell.batch, cell.row, cell.path[0])):
            self._file = self._file or ArrowFile(self._stream)
            batch = self._file.batch(cell.batch)
            self._last = place, python_rows(batch.rows.select([cell.path[0]]).slice(cell.row, 1))[0]
            batch.release()
        value = self._last[1]
        for step in cell.path:
            value = value[step]
        return value


def checked(rows: pa.RecordBatch) -> pa.RecordBatch:
    """Return a batch whose offsets all lie within it. pyarrow trusts them, and a wrong one would end the process."""
    for column in rows.columns:
        try:
            column.validate(full=True)
        except pa.ArrowInvalid as error:
            if "UTF8" not in str(error):  # Text that is not UTF-8 costs only its row.
                raise
    return rows


def small_runs(rows: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Cut a batch, without a copy, into runs of rows that are small enough to become Python values."""
    start, count = 0, BATCH_ROWS
    while start < len(rows):
        run = rows.slice(start, count)
        if len(run) > 1 and run.nbytes > BATCH_BYTES:
            count = len(run) // 2
            continue
        yield run
        start, count = start + len(run), min(2 * count, BATCH_ROWS)


def _pointer_to(array: pa.Array, index: int, path: ValuePath) -> int | None:
    """Return the address in memory of a value of bytes within structs and lists; None if it is within anything else."""
    for step in path:
        if isinstance(array, pa.StructArray) and array.type.get_field_index(step) >= 0:
            if step == "bytes" and array.type.get_field_index("array") >= 0:
                return None  # It may have been made of a waveform.
            array = array.field(step)
        elif type(array) in (pa.ListArray, pa.LargeListArray):
            array, index = array.values, array.offsets[index].as_py() + step
        else:
            return None
    if type(array) not in (pa.BinaryArray, pa.LargeBinaryArray):
        return None
    _, offsets, data = array.buffers()
    width = 4 if type(array) is pa.BinaryArray else 8
    return int(data.address) + int.from_bytes(offsets.slice((array.offset + index) * width, width), "little")
