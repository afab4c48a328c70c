"""The account of every entry: each ends as a sample or as a reject."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from mmprep.locations import storable
from mmprep.stages.plan import Plans
from mmprep.stages.read import Rows
from mmprep.store.schemas import REJECTS, TEXT
from mmprep.store.tables import to_numpy


class Ledger:
    def __init__(self, rows: Rows, plans: Plans) -> None:
        self.rows, self.plans = rows, plans
        entries = plans.entries
        self.alive = ~entries.is_set("reason")
        self.row_numbers = entries.column("row") + np.repeat(rows.parts.offsets[:-1], np.diff(entries.offsets))
        self.row_hashes = rows.parts.column("row_hash")
        self._later: list[pa.Table] = []  # the rejects of the stages after planning

    def reject(self, entries: np.ndarray, reasons: Sequence[str], messages: Sequence[str]) -> None:
        """Reject distinct entries that are still alive."""
        if len(entries):
            self.alive[entries] = False
            columns = {"entry": entries, "reason": pa.array(reasons, pa.string()), "message": pa.array(messages, TEXT)}
            self._later.append(pa.table(columns))

    def place(self, entry: int) -> str:
        row = int(self.row_numbers[entry])
        chunk = int(np.searchsorted(self.rows.parts.offsets, row, "right")) - 1
        return f"{self.rows.manifests[chunk]}:{self.rows.parts.take(np.array([row]), ['line'])['line'][0]}"

    def chunk(self, number: int, chosen: np.ndarray, columns: list[str]) -> pa.Table:
        """Return the `source` and `part` of one chunk's chosen entries, with these columns of their rows."""
        entries = self.plans.entries.fragment(number).select(["row", "part"]).take(chosen)
        table = self.rows.parts.fragment(number).select(columns).take(entries["row"])
        source = pa.repeat(pa.scalar(storable(self.rows.manifests[number]), TEXT), len(table))
        return table.append_column("source", source).append_column("part", entries["part"])

    def rejects(self) -> Iterator[pa.Table]:
        """Yield the rejects table in pieces, in manifest order."""
        later = pa.concat_tables(self._later).sort_by("entry") if self._later else None
        bounds = np.searchsorted([] if later is None else to_numpy(later["entry"]), self.plans.entries.offsets)
        for number in range(len(self.plans.entries.names)):
            span = self.plans.entries.span(number)
            if not len(chosen := np.flatnonzero(~self.alive[span])):
                continue
            causes = self.plans.entries.fragment(number).select(["reason", "message"]).take(chosen).to_pydict()
            for cause in [] if later is None else later[bounds[number] : bounds[number + 1]].to_pylist():
                at = int(np.searchsorted(chosen, cause["entry"] - span.start))
                causes["reason"][at], causes["message"][at] = cause["reason"], cause["message"]
            table = self.chunk(number, chosen, ["id", "line", "row", "row_hash"])
            for name, values in causes.items():
                table = table.append_column(name, pa.array(values, REJECTS.field(name).type))
            yield table
