"""The index is a few Arrow tables. Each file's name ends in its checksum."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
from msgspec import Struct

from mmprep.common.arrays import to_numpy, windows
from mmprep.common.hashing import checksum, file_checksum
from mmprep.dataset.folder import Folder, stated_checksum

TEXT = pa.large_string()
WARNINGS = pa.list_(pa.string())

SAMPLES = pa.schema(
    {
        "id": TEXT,
        "source": TEXT,
        "line": pa.int64(),
        "part": pa.int32(),
        "length": pa.int32(),
        "group": TEXT,
        "warnings": WARNINGS,
        "trained_tokens": pa.int32(),
        "image_tokens": pa.int32(),
        "video_tokens": pa.int32(),
        "audio_tokens": pa.int32(),
        "pack": pa.int64(),
        "token_start": pa.int64(),
        "media": pa.large_list(pa.int64()),
        "extras": TEXT,
        "details": TEXT,
        "row_hash": pa.uint64(),
        "source_name": TEXT,  # The first release wrote neither this column nor the next.
        "output": pa.int32(),
    }
)

PACKS = pa.schema(
    {
        "samples": pa.large_list(pa.int64()),
        "shard": TEXT,
        "group": TEXT,
        "bucket": pa.int32(),
        "tokens": pa.int64(),
        "image_tokens": pa.int64(),
        "video_tokens": pa.int64(),
        "audio_tokens": pa.int64(),
    }
)

MEDIA = pa.schema(
    {
        "key": pa.binary(16),
        "kind": pa.string(),
        "path": TEXT,
        "plan": TEXT,
        "shard": pa.string(),
        "tensor": pa.string(),
        "offset": pa.int64(),
        "nbytes": pa.int64(),
        "encoding": pa.string(),
        "frame_ends": pa.large_list(pa.int64()),
        "backend": pa.string(),
        "method": pa.string(),
    }
)

REJECTS = pa.schema(
    {
        "id": TEXT,
        "source": TEXT,
        "line": pa.int64(),
        "part": pa.int32(),
        "reason": pa.string(),
        "message": TEXT,
        "row": TEXT,
        "row_hash": pa.uint64(),
    }
)


BATCH_ROWS = 8192


class FileInfo(Struct, frozen=True):
    bytes: int
    checksum: str


def is_intact(folder: Folder, name: str) -> bool:
    try:
        with folder.open(name) as file:
            return file_checksum(file) == stated_checksum(name)
    except FileNotFoundError:
        return False


def write_bytes(folder: Folder, prefix: str, data: bytes | bytearray | pa.Buffer, suffix: str) -> str:
    name = f"{prefix}{checksum(data)}{suffix}"
    folder.write(name, data)
    return name


def write_table(folder: Folder, prefix: str, table: pa.Table) -> str:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table.combine_chunks())
    return write_bytes(folder, prefix, sink.getvalue(), ".arrow")


def write_index(folder: Folder, prefix: str, schema: pa.Schema, pieces: Iterable[pa.Table]) -> tuple[str, FileInfo]:
    """Write a table of any size in record batches of `BATCH_ROWS`, so that row n is in batch n // `BATCH_ROWS`."""
    with folder.temporary() as path:
        with open(path, "wb") as file, pa.ipc.new_file(file, schema) as writer:
            waiting = schema.empty_table()
            for piece in pieces:
                waiting = pa.concat_tables([waiting, piece.select(schema.names).cast(schema)])
                while len(waiting) >= BATCH_ROWS:
                    writer.write_batch(_compact(waiting.slice(0, BATCH_ROWS)))
                    waiting = waiting.slice(BATCH_ROWS)
            if len(waiting):
                writer.write_batch(_compact(waiting))
        with open(path, "rb") as written:
            info = FileInfo(path.stat().st_size, file_checksum(written))
        folder.adopt(path, name := f"{prefix}{info.checksum}.arrow")
    return name, info


def _compact(table: pa.Table) -> pa.RecordBatch:
    return table.combine_chunks().to_batches()[0]


def read_table(folder: Folder, name: str) -> pa.Table:
    return pa.ipc.open_file(folder.map(name)).read_all()


def index_batches(folder: Folder, name: str) -> Iterator[pa.RecordBatch]:
    """Yield a table's record batches. The file is mapped anew now and then, so that it is never resident as a whole."""
    count = pa.ipc.open_file(folder.map(name)).num_record_batches
    for window in windows(count, 32):
        reader = pa.ipc.open_file(folder.map(name))
        yield from map(reader.get_batch, range(window.start, window.stop))


def index_column(folder: Folder, name: str, column: str) -> np.ndarray:
    """Return a column of small values, whole; see `to_numpy`."""
    pieces = [to_numpy(batch[column]) for batch in index_batches(folder, name)]
    return np.concatenate(pieces) if pieces else to_numpy(read_table(folder, name)[column])
