"""The read stage makes the table of rows."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from mmprep.store.schemas import TEXT
from mmprep.store.tables import KEY, FragmentedTable

_MENTION = pa.struct({"key": KEY, "source": pa.binary()})  # a `MediaSource`, and the hash of it
ROWS = pa.schema(
    {
        "id": TEXT,
        "source": TEXT,  # its manifest, as the user named it
        "line": pa.int64(),
        "row_hash": pa.uint64(),
        "row": TEXT,  # kept for the rejects table
        "group": TEXT,
        "extras": TEXT,
        "unused_fields": pa.list_(pa.string()),
        "parsed": pa.large_binary(),
        "mentions": pa.list_(_MENTION),
        "reason": pa.string(),  # set if the row is rejected
        "message": TEXT,
    }
)


@dataclass(frozen=True)
class Rows:
    """Every row of every manifest stands here, in order. A worker wrote each fragment."""

    table: FragmentedTable
    manifests: list[str]  # those that rows were read from
    content_hash: str

    def __len__(self) -> int:
        return len(self.table)

    @cached_property
    def mentions(self) -> FragmentedTable:
        """These are the media files that the rows name, one row after another, with repeats."""
        return FragmentedTable(self.table.folder, self.table.names, ROWS, inner="mentions")

    @cached_property
    def hashes(self) -> np.ndarray:
        return self.table.column("row_hash")

    def place(self, row: int) -> str:
        """Return a row's file and line, as messages give them."""
        (found,) = self.table.take(np.array([row]), ["source", "line"]).to_pylist()
        return f"{found['source']}:{found['line']}"
