"""The read stage makes the table of rows."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from mmprep.store.schemas import TEXT
from mmprep.store.tables import KEY, FragmentedTable, one_array

_MENTION = pa.struct({"key": KEY, "source": pa.binary()})  # a `MediaSource`, and the hash of it
ROWS = pa.schema(
    {
        "id": TEXT,
        "source": TEXT,  # its manifest, as the user named it
        "source_name": TEXT,
        "line": pa.int64(),
        "output": pa.int32(),  # which of the rows that a transform made of that line it is
        "is_validation": pa.int8(),  # 1 if its source holds it out
        "row_hash": pa.uint64(),
        "row": TEXT,  # kept for the rejects table
        "group": TEXT,
        "extras": TEXT,
        "unused_fields": pa.list_(pa.string()),
        "assumed": pa.list_(pa.string()),
        "parsed": pa.large_binary(),
        "mentions": pa.list_(_MENTION),
        "reason": pa.string(),  # set if the row is rejected, or left out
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

    @cached_property
    def manifest_rows(self) -> int:
        """This is the number of rows in the manifests. A transform may have made several of one."""
        return int((self.table.column("output") == 0).sum())

    @cached_property
    def is_validation(self) -> np.ndarray:
        """This says of each row whether its source holds it out."""
        return self.table.column("is_validation").astype(bool)

    def coded(self, column: str) -> tuple[list[str], np.ndarray]:
        """Return the distinct values of a column of text, in order of appearance, and each row's place among them."""
        number_of_value: dict[str, int] = {}
        pieces = []
        for fragment in self.table:
            coded = one_array(fragment[column]).dictionary_encode()
            numbers = [
                number_of_value.setdefault(value, len(number_of_value)) for value in coded.dictionary.to_pylist()
            ]
            pieces.append(np.array(numbers, np.int32)[coded.indices.to_numpy()])
        return list(number_of_value), np.concatenate(pieces)

    def place(self, row: int) -> str:
        """Return a row's file and line, as messages give them."""
        (found,) = self.table.take(np.array([row]), ["source", "line"]).to_pylist()
        return f"{found['source']}:{found['line']}"
