"""Parquet rows stay Arrow data in the driver, and become Python values in a worker."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from mmprep.hashing import checksum, key_of
from mmprep.inputs.base import SLICE_BYTES, Input, OpenManifest, Slice
from mmprep.inputs.records import ValueRecord

_BATCH_ROWS = 128
_BUFFER_BYTES = 1 << 20


class Parquet(Input):
    """A slice carries its rows as an Arrow stream, since one row group may hold a million of them."""

    suffixes = (".parquet",)

    def recognises(self, manifest: OpenManifest) -> bool:
        return manifest.head.startswith(b"PAR1")

    def slices(self, manifest: OpenManifest, max_rows: int) -> Iterator[Slice]:
        import pyarrow.parquet as pq

        file = pq.ParquetFile(manifest.stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        batches: list[pa.RecordBatch] = []
        first_line, rows, size = 1, 0, 0
        for batch in file.iter_batches(batch_size=min(_BATCH_ROWS, max_rows)):
            batches.append(batch)
            rows += len(batch)
            size += batch.nbytes
            if rows >= max_rows or size > SLICE_BYTES:
                yield _slice(first_line, batches)
                batches, first_line, rows, size = [], first_line + rows, 0, 0
        if rows:
            yield _slice(first_line, batches)

    def read(self, content: tuple[int, bytes]) -> Iterator[ValueRecord]:
        first_line, stream = content
        rows = (row for batch in pa.ipc.open_stream(stream) for row in _python_rows(batch))
        for line, row in enumerate(rows, first_line):
            yield ValueRecord(line, {key: value for key, value in row.items() if value is not None})


PARQUET = Parquet()


def _slice(first_line: int, batches: list[pa.RecordBatch]) -> Slice:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batches[0].schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
    stream = sink.getvalue().to_pybytes()
    return Slice(sum(map(len, batches)), len(stream), key_of(first_line, checksum(stream)), (first_line, stream))


def _python_rows(batch: pa.RecordBatch) -> list[dict[str, Any]]:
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
