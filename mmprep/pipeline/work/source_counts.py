"""What became of each source's rows is counted here, for the summary and for `info`."""

import numpy as np

from mmprep.pipeline.work.ledger import Ledger
from mmprep.pipeline.work.samples import Samples
from mmprep.sources.sources import SOURCE_NAME


def count_left_out(ledger: Ledger) -> dict[str, int]:
    return {reason: len(candidates) for reason, candidates in ledger.left_out().items()}


def count_by_source(ledger: Ledger, samples: Samples | None) -> dict[str, dict[str, int]]:
    """Return each source's figures, by its name. Its tokens and its splits need `samples`."""
    names, source_of_row = ledger.rows.coded(SOURCE_NAME)
    source_of_candidate = source_of_row[ledger.plans.row_of_candidate]

    def totals(sources: np.ndarray, weights: np.ndarray | None = None) -> list[int]:
        return np.bincount(sources, weights, minlength=len(names)).astype(np.int64).tolist()

    left_out = np.concatenate([np.empty(0, np.int64), *ledger.left_out().values()])
    columns = {
        "rows": totals(source_of_row[ledger.rows.table.column("output") == 0]),
        "samples": totals(source_of_candidate[ledger.accepted()]),
        "rejected": totals(source_of_candidate[ledger.rejected()]),
        "left_out": totals(source_of_candidate[left_out]),
    }
    if samples is not None:
        if samples.is_split:
            columns["train"] = totals(source_of_candidate[samples.candidates], 1 - samples.splits)
        columns["validation"] = totals(source_of_candidate[samples.candidates], samples.splits)
        columns["tokens"] = totals(source_of_candidate[samples.candidates], samples.lengths)
    return {name: {title: values[number] for title, values in columns.items()} for number, name in enumerate(names)}
