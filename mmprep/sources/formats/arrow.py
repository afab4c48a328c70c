"""An Arrow file is a stream, as `save_to_disk` writes it, or has a footer, as a Feather file does."""

import re
from collections.abc import Iterator
from functools import partial
from typing import IO

import pyarrow as pa

from mmprep.io.containers.arrow.batches import ArrowFile, Batch, checked, small_runs
from mmprep.io.containers.arrow.layout import FILE_SIGNATURE, is_file_format
from mmprep.io.types import Address, ValuePath
from mmprep.sources.formats.base import OpenManifest
from mmprep.sources.formats.table import Group, TableInput
from mmprep.sources.formats.table_rows import Run

_START = re.compile(rb"ARROW1\0\0|\xff\xff\xff\xff...\0", re.DOTALL)


class Arrow(TableInput):
    suffixes = (".arrow", ".feather")

    def recognises(self, manifest: OpenManifest) -> bool:
        return _START.match(manifest.head) is not None

    def open(self, stream: IO[bytes]) -> "_ArrowTable":
        return _ArrowTable(stream)

    def read_through(self, manifest: OpenManifest) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
        if manifest.head.startswith(FILE_SIGNATURE):
            reader = pa.ipc.open_file(manifest.stream)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = pa.ipc.open_stream(manifest.stream)
        return reader.schema, (run for rows in batches for run in small_runs(checked(rows)))


ARROW = Arrow()


class _ArrowTable:
    def __init__(self, stream: IO[bytes]) -> None:
        self._file = ArrowFile(stream)
        open_reader = pa.ipc.open_file if is_file_format(stream) else pa.ipc.open_stream
        stream.seek(0)
        self.schema = open_reader(stream).schema

    def groups(self) -> list[Group]:
        return [Group(batch.rows, batch.end - batch.start) for batch in self._file.batches]

    def runs(self, group: int, start: int, stop: int) -> Iterator[Run]:
        batch = self._file.batch(group)
        for rows in small_runs(batch.rows.slice(start, stop - start)):
            batch.release()
            yield Run(rows, partial(_address, batch, start))
            start += len(rows)


def _address(batch: Batch, first_row: int, row: int, path: ValuePath, size: int) -> Address:
    return batch.address(first_row + row, path, size)
