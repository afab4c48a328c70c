"""The decode stage says where each request's media is stored."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from mmprep.store.tables import FragmentedTable


@dataclass(frozen=True)
class Items:
    """Equal requests share one item. A record of the media cache gives its shard, or why it cannot be decoded."""

    item_of_request: np.ndarray
    record_of_item: np.ndarray  # -1 after a transient failure, of which no record is kept
    records: FragmentedTable

    def records_of(self, requests: np.ndarray) -> pa.Table:
        """Return the records of requests that were decoded."""
        return self.records.take(self.record_of_item[self.item_of_request[requests]])

    @property
    def _used_records(self) -> np.ndarray:
        return self.record_of_item[self.record_of_item >= 0]

    @property
    def record_files(self) -> list[str]:
        """These work files hold the records in use, and so tell which shards the items lie in."""
        return sorted(self.records.names_holding(self._used_records))

    @property
    def stored_bytes(self) -> int:
        return int(self.records.column("nbytes")[self._used_records].sum())
