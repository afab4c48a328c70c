"""The plan stage makes the table of entries. Each is a sample to be, with the media that it requests, or a reject."""

from functools import cached_property

import numpy as np
import pyarrow as pa

from mmprep.common.arrays import KEY, offsets_of
from mmprep.dataset.schemas import TEXT, WARNINGS
from mmprep.pipeline.work.fragments import FragmentedTable
from mmprep.pipeline.work.rows import Rows

_REQUEST = pa.struct(
    {
        "key": KEY,  # of the files' content, the plan and the codec
        "kind": pa.string(),
        "path": TEXT,
        "plan": TEXT,
        "first_mention": pa.int32(),  # counted within this fragment
        "mention_count": pa.int32(),  # more than one for a list of frame files
        "nbytes": pa.int64(),  # as it is expected to be stored
        "cost_seconds": pa.float32(),
    }
)
ENTRIES = pa.schema(
    {
        "row": pa.int32(),  # counted within this fragment
        "part": pa.int32(),  # which of its row's entries it is
        "content_key": KEY,  # of the content and the plans, which is all of an entry that its tokens depend on
        "media_key": KEY,  # of its files' content and their plans, whatever their names and the codec
        "content": pa.large_binary(),  # set only where it is not that of the parsed row
        "seconds": pa.float64(),  # of its audio, or if it has none, of its video
        "shape": pa.uint64(),  # Samples of different shapes never share a batch.
        "requests": pa.list_(_REQUEST),
        "warnings": WARNINGS,
        "reason": pa.string(),  # set if the entry is rejected
        "message": TEXT,
    }
)


class Plans:
    """Fragment n of the entries was made from fragment n of the rows."""

    def __init__(self, rows: Rows, names: list[str]) -> None:
        self.rows = rows
        self.entries = FragmentedTable(rows.table.folder, names, ENTRIES, kept=("row", "shape", "requests", "reason"))
        self.requests = self.entries.elements("requests")

    @cached_property
    def row_of_entry(self) -> np.ndarray:
        first_rows = np.repeat(self.rows.table.offsets[:-1], np.diff(self.entries.offsets))
        return first_rows + self.entries.column("row")

    @cached_property
    def _request_offsets(self) -> np.ndarray:
        return offsets_of(self.entries.column("requests"))

    def first_requests_of(self, entries: np.ndarray) -> np.ndarray:
        """Return each entry's first request. Its others follow that one."""
        return self._request_offsets[entries] if len(entries) else entries

    def entries_of(self, requests: np.ndarray) -> np.ndarray:
        """Return the entry that made each request."""
        return np.searchsorted(self._request_offsets, requests, "right") - 1 if len(requests) else requests

    def first_mentions_of(self, requests: np.ndarray) -> np.ndarray:
        """Return the mention of each request's first file. Those of a list of frame files follow that one."""
        fragment_starts = self.rows.mentions.offsets[self.requests.fragments_of(requests)]
        return fragment_starts + self.requests.column("first_mention")[requests]


def with_row_columns(
    rows: FragmentedTable, entries: FragmentedTable, fragment: int, chosen: np.ndarray, columns: list[str]
) -> pa.Table:
    """Return the `part` of the `chosen` entries of one fragment, beside these columns of their rows."""
    of_entries = entries.fragment(fragment).select(["row", "part"]).take(chosen - entries.offsets[fragment])
    of_rows = rows.fragment(fragment).select(columns).take(of_entries["row"])
    return of_rows.append_column("part", of_entries["part"])
