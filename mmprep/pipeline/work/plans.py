"""The probe stage makes the table of distinct media files, and the plan stage that of candidates.

A candidate is a sample to be, with the media that it requests, or a reject.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mmprep.codes import Reason
from mmprep.common.arrays import KEY, index_type, offsets_of, ranges, to_numpy
from mmprep.common.hashing import checksum
from mmprep.dataset.index import TEXT, WARNINGS
from mmprep.pipeline.work.fragments import FragmentedTable
from mmprep.pipeline.work.rows import Rows

FILES = pa.schema(
    {
        "digest": KEY,  # of all that plans depend on
        "name": pa.large_string(),  # as messages give it
        "file": pa.large_binary(),  # a `MediaFile`
        "container": pa.large_binary(),  # set if it is a member of a manifest
        "content": KEY,
        "probe": pa.large_binary(),
        "reason": pa.string(),  # set if the file cannot be used
        "message": pa.large_string(),
    }
)


class FileFacts(NamedTuple):
    """These are the columns of one file that planning reads."""

    name: str
    content: bytes
    probe: bytes
    reason: Reason | None
    message: str


@dataclass(frozen=True)
class Files:
    table: FragmentedTable
    file_of_ref: np.ndarray

    @property
    def content_hash(self) -> str:
        """This hash stands for the set of files, wherever they lie."""
        return checksum(np.unique(self.table.column("content")).tobytes())


_REQUEST = pa.struct(
    {
        "key": KEY,  # of the files' content, the plan and the codec
        "kind": pa.string(),
        "path": TEXT,
        "contents": pa.list_(KEY),  # the hash of each of its files
        "plan": TEXT,
        "first_ref": pa.int32(),  # counted within this fragment
        "ref_count": pa.int32(),  # more than one for a list of frame files
        "nbytes": pa.int64(),  # as it is expected to be stored
        "cost_seconds": pa.float32(),
        "encoder": pa.string(),  # the role of the one that it passes through, if any
    }
)
CANDIDATES = pa.schema(
    {
        "row": pa.int32(),  # counted within this fragment
        "part": pa.int32(),  # which of its row's candidates it is
        "content_key": KEY,  # of the content and the plans, which is all of a candidate that its tokens depend on
        "media_key": KEY,  # of its files' content and their plans, whatever their names and the codec
        "content": pa.large_binary(),  # set only where it is not that of the parsed row
        "seconds": pa.float64(),  # of its audio, or if it has none, of its video
        "shape": pa.uint64(),  # Samples of different shapes never share a batch.
        "requests": pa.list_(_REQUEST),
        "warnings": WARNINGS,
        "reason": pa.string(),  # set if the candidate is rejected
        "message": TEXT,
    }
)


class Plans:
    """Fragment n of the candidates was made from fragment n of the rows."""

    def __init__(self, rows: Rows, names: list[str]) -> None:
        self.rows = rows
        self.candidates = FragmentedTable(rows.table.folder, names, CANDIDATES, kept=("shape", "requests", "reason"))
        self.requests = self.candidates.elements("requests")

    @cached_property
    def row_of_candidate(self) -> np.ndarray:
        rows = np.empty(len(self.candidates), index_type(len(self.rows)))
        for number, fragment in enumerate(self.candidates):
            rows[self.candidates.span(number)] = self.rows.table.offsets[number] + to_numpy(fragment["row"])
        return rows

    @cached_property
    def _request_offsets(self) -> np.ndarray:
        return offsets_of(self.candidates.column("requests"))

    def requests_of(self, candidates: np.ndarray, skipped: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Return so many of each candidate's requests, after those that are skipped, one candidate after another."""
        if not counts.any():
            return np.empty(0, np.int64)
        return ranges(self._request_offsets[candidates] + skipped, counts)

    def is_for_encoder(self, role: str) -> np.ndarray:
        """Return whether each request passes through this encoder."""
        return np.concatenate([to_numpy(pc.equal(table["encoder"], role).fill_null(False)) for table in self.requests])

    def candidates_of(self, requests: np.ndarray) -> np.ndarray:
        """Return the candidate that made each request."""
        return np.searchsorted(self._request_offsets, requests, "right") - 1 if len(requests) else requests

    def first_refs_of(self, requests: np.ndarray) -> np.ndarray:
        """Return the file reference of each request's first file. Those of a list of frame files follow that one."""
        fragment_starts = self.rows.file_refs.offsets[self.requests.fragments_of(requests)]
        return fragment_starts + self.requests.column("first_ref")[requests]


def with_row_columns(
    rows: FragmentedTable, candidates: FragmentedTable, fragment: int, chosen: np.ndarray, columns: list[str]
) -> pa.Table:
    """Return the `part` of the `chosen` candidates of one fragment, beside these columns of their rows."""
    of_candidates = candidates.fragment(fragment).select(["row", "part"]).take(chosen - candidates.offsets[fragment])
    of_rows = rows.fragment(fragment).select(columns).take(of_candidates["row"])
    return of_rows.append_column("part", of_candidates["part"])
