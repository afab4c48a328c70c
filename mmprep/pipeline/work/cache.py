"""Finished work under work/, found again by a hash of everything that it depends on."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from mmprep.common.arrays import first_words, key_order, table_of, windows
from mmprep.dataset.folder import Folder
from mmprep.dataset.tables import intact_files, is_intact, write_table
from mmprep.pipeline.work.fragments import FragmentedTable

_FLUSH_SECONDS = 30
_FLUSH_ROWS = 50_000
_SEARCH_ROWS = 1 << 18


class Memo:
    """Whole files by key, named `<key>-<checksum>`. Each is checked as it is asked for, unless `intact` lists them."""

    def __init__(self, folder: Folder, stage: str, *, intact: list[str] | None = None) -> None:
        self._folder, self._subfolder, self._is_checked = folder, f"work/{stage}", intact is not None
        names = folder.entries(self._subfolder) if intact is None else intact
        self._names = {name.rpartition("/")[2][:32]: name for name in names}

    def prefix(self, key: bytes) -> str:
        return f"{self._subfolder}/{key.hex()}-"

    def get(self, key: bytes) -> str | None:
        name = self._names.get(key.hex())
        return name if name is not None and (self._is_checked or is_intact(self._folder, name)) else None


class Cache:
    """Records by their `key` column, over any number of files. Of two records with one key the newer counts."""

    def __init__(
        self, folder: Folder, stage: str, schema: pa.Schema, *, names: list[str] | None = None, kept: Sequence[str] = ()
    ) -> None:
        self.prefix = f"work/{stage}/"
        names = intact_files(folder, f"work/{stage}") if names is None else names
        self.records = FragmentedTable(folder, names, schema, kept=kept)
        keys = self.records.column("key")
        self._order = key_order(keys)
        self._sorted = keys[self._order]
        self._waiting: list[dict[str, Any]] = []
        self._flushed = time.monotonic()

    def keep_only(self, usable: np.ndarray) -> None:
        kept = usable[self._order]
        self._order, self._sorted = self._order[kept], self._sorted[kept]

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Return each key's row in `records`, or -1. Records added since this cache was opened are not found."""
        rows = np.full(len(keys), -1)
        if not len(self._sorted):
            return rows
        order = np.argsort(first_words(keys))  # A search for keys in order stays within the processor's caches.
        for window in windows(len(keys), _SEARCH_ROWS):
            wanted = keys[order[window]]
            at = np.searchsorted(self._sorted, wanted, "right") - 1
            rows[order[window]] = np.where(self._sorted[at] == wanted, self._order[at], -1)
        return rows

    def add(self, record: dict[str, Any]) -> None:
        self._waiting.append(record)
        if len(self._waiting) >= _FLUSH_ROWS or time.monotonic() - self._flushed > _FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        if self._waiting:
            write_table(self.records.folder, self.prefix, table_of(self._waiting, self.records.schema))
        self._waiting, self._flushed = [], time.monotonic()
