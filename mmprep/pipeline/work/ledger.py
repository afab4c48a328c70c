"""The ledger accounts for every candidate: each ends as a sample, as a reject, or left out on purpose."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from mmprep.codes import LeftOut, Reason
from mmprep.common.arrays import by_windows, one_array, places_of, taken, to_numpy, windows
from mmprep.dataset.index import REJECTS, TEXT
from mmprep.dataset.mixture import with_shares
from mmprep.pipeline.work.plans import Plans, with_row_columns
from mmprep.pipeline.work.samples import Samples
from mmprep.pipeline.work.tokens import Tokens
from mmprep.sources.sources import SOURCE_NAME

_WINDOW = 1 << 18
_CAUSES = pa.schema({"candidate": pa.int64(), "reason": pa.string(), "message": TEXT})


class Ledger:
    """The rejects of reading, probing and planning stand in the table of candidates. Later stages add theirs here."""

    def __init__(self, plans: Plans) -> None:
        self.rows, self.plans = plans.rows, plans
        self.is_accepted = ~plans.candidates.is_set("reason")  # for each candidate, so far
        # For each candidate: 0, or else one more than the place in `LeftOut` of why it is left out.
        self._left_out = np.zeros(len(plans.candidates), np.int8)
        for fragment, _ in plans.candidates.by_fragment(np.flatnonzero(~self.is_accepted)):
            self._left_out[plans.candidates.span(fragment)] = _left_out_numbers(
                plans.candidates.fragment(fragment)["reason"]
            )
        self._later_causes = [_CAUSES.empty_table()]

    def accepted(self) -> np.ndarray:
        """Return the candidates that no stage has rejected so far."""
        return places_of(self.is_accepted)

    def rejected(self) -> np.ndarray:
        return np.flatnonzero(~self.is_accepted & (self._left_out == 0))

    def left_out(self) -> dict[str, np.ndarray]:
        """Return the candidates that are left out on purpose, by their reason."""
        candidates = {str(code): np.flatnonzero(self._left_out == number) for number, code in enumerate(LeftOut, 1)}
        return {code: found for code, found in candidates.items() if len(found)}

    def reject(self, candidates: np.ndarray, reasons: Sequence[Reason], messages: Sequence[str]) -> None:
        """Reject distinct candidates that were accepted so far."""
        self.is_accepted[candidates] = False
        self._later_causes.append(pa.table([candidates, reasons, messages], schema=_CAUSES))

    def leave_out(self, candidates: np.ndarray, why: LeftOut) -> None:
        """Leave out candidates that were accepted so far."""
        self.is_accepted[candidates] = False
        self._left_out[candidates] = 1 + list(LeftOut).index(why)

    def place(self, candidate: int) -> str:
        """Return the file and the line of a candidate's row."""
        return self.rows.place(int(self.plans.row_of_candidate[candidate]))

    def rejects(self) -> Iterator[pa.Table]:
        """Yield the rejects table in pieces, in manifest order."""
        return (table for _, table in self.rejects_by_fragment())

    def rejects_by_fragment(self) -> Iterator[tuple[int, pa.Table]]:
        later = pa.concat_tables(self._later_causes).sort_by("candidate")
        later_candidates, rejected = to_numpy(later["candidate"]), self.rejected()
        for fragment, held in self.plans.candidates.by_fragment(rejected):
            candidates = rejected[held]
            causes = self.plans.candidates.take(candidates, ["reason", "message"]).to_pydict()
            first, stop = np.searchsorted(later_candidates, [candidates[0], candidates[-1] + 1])
            for cause in later[first:stop].to_pylist():
                place = int(np.searchsorted(candidates, cause["candidate"]))
                causes["reason"][place], causes["message"][place] = cause["reason"], cause["message"]
            columns = ["id", "source", "line", "row", "row_hash"]
            table = with_row_columns(self.rows.table, self.plans.candidates, fragment, candidates, columns)
            for name, values in causes.items():
                table = table.append_column(name, pa.array(values, REJECTS.field(name).type))
            yield fragment, table


def _left_out_numbers(reasons: pa.ChunkedArray) -> np.ndarray:
    number_of_code = {str(code): number for number, code in enumerate(LeftOut, 1)}
    coded = one_array(reasons).dictionary_encode(null_encoding="encode")
    numbers = [number_of_code.get(reason, 0) for reason in coded.dictionary.to_pylist()]
    return np.array(numbers, np.int8)[coded.indices.to_numpy()]


def count_left_out(ledger: Ledger) -> dict[str, int]:
    return {reason: len(candidates) for reason, candidates in ledger.left_out().items()}


def count_by_source(
    ledger: Ledger, samples: Samples | None = None, tokens: Tokens | None = None
) -> dict[str, dict[str, Any]]:
    """Return each source's figures, by its name. Its splits and its part in an epoch need `samples` and `tokens`."""
    names, source_of_row = ledger.rows.coded(SOURCE_NAME)
    source_of_candidate = taken(source_of_row, ledger.plans.row_of_candidate)

    def by_source(sources: np.ndarray, *factors: np.ndarray) -> list[int]:
        """Add up the product of the factors."""
        sums = np.zeros(len(names))
        for window in windows(len(sources), _WINDOW):
            products = np.prod([each[window] for each in factors], axis=0, dtype=float) if factors else None
            sums += np.bincount(sources[window], products, len(names))
        return sums.astype(np.int64).tolist()

    left_out = np.concatenate([np.empty(0, np.int64), *ledger.left_out().values()])
    columns = {
        "rows": by_source(source_of_row, ledger.rows.table.column("output") == 0),
        "samples": by_source(source_of_candidate, ledger.is_accepted),
        "rejected": by_source(source_of_candidate[ledger.rejected()]),
        "left_out": by_source(source_of_candidate[left_out]),
    }
    if samples is not None and tokens is not None:
        if samples.is_split:
            columns["train"] = by_source(samples.sources, 1 - samples.splits)
        columns["validation"] = by_source(samples.sources, samples.splits)
        columns["tokens"] = by_source(samples.sources, samples.lengths)
        times = by_windows(lambda split, repeat: (split == 0) * repeat, samples.splits, samples.repeats, dtype=np.int16)
        columns["epoch_samples"] = by_source(samples.sources, times)
        trained = tokens.column("trained_tokens", samples.candidates)
        columns["epoch_tokens"] = by_source(samples.sources, samples.lengths, times)
        columns["epoch_trained_tokens"] = by_source(samples.sources, trained, times)
    return with_shares({name: {title: own[at] for title, own in columns.items()} for at, name in enumerate(names)})
