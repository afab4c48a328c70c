"""A row group is read in batches of a bounded size, whose values are then turned into Python's."""

from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa

from mmprep.io.containers.waveforms import holds_waveforms, media_entry

BATCH_BYTES = 8 << 20
BATCH_ROWS = 128
_BUFFER_BYTES = 1 << 20


def open_parquet(stream: IO[bytes], metadata: Any = None) -> Any:
    """Return a `ParquetFile` that reads page by page, and not a whole column at once."""
    import pyarrow.parquet as pq

    return pq.ParquetFile(stream, metadata=metadata, buffer_size=_BUFFER_BYTES, pre_buffer=False)


def batches_of(file: Any, group: int, columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
    """Yield the rows of one row group.

    The file states only the mean size of a row, and counts a repeated value once. So the batches also start at one
    row, and double only while they stay small.
    """
    about = file.metadata.row_group(group)
    most_rows = min(BATCH_ROWS, max(1, BATCH_BYTES * about.num_rows // max(about.total_byte_size, 1)))
    for batch in file.iter_batches(batch_size=1, row_groups=[group], columns=columns, use_threads=False):
        rows_that_fit = BATCH_BYTES * len(batch) // max(batch.get_total_buffer_size(), 1)
        file.reader.set_batch_size(max(1, min(2 * len(batch), rows_that_fit, most_rows)))
        yield batch


def python_rows(batch: pa.RecordBatch) -> list[dict[str, Any]]:
    """Return the rows, with each waveform as the bytes of a file."""
    waveforms = [field.name for field in batch.schema if holds_waveforms(field.type)]
    if not waveforms:
        return _plain_rows(batch)
    rows = [dict.fromkeys(batch.schema.names) | row for row in _plain_rows(batch.drop_columns(waveforms))]
    for name in waveforms:
        for row, scalar in zip(rows, batch.column(name), strict=True):
            row[name] = media_entry(scalar)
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
