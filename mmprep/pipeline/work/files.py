"""The probe stage makes the table of distinct media files."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mmprep.codes import Reason
from mmprep.common.arrays import KEY
from mmprep.common.hashing import checksum
from mmprep.pipeline.work.fragments import FragmentedTable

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
