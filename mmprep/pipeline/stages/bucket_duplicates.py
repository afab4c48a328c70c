"""Samples with the same tokens and the same media are counted here, and left out where they must be."""

import numpy as np

from mmprep.codes import LeftOut
from mmprep.common.arrays import first_of_each, mixed_keys
from mmprep.pipeline.work.ledger import Ledger
from mmprep.pipeline.work.samples import Duplicates, Repeated
from mmprep.pipeline.work.tokens import Tokens

_EXAMPLES = 10


def find_duplicates(
    ledger: Ledger, tokens: Tokens, candidates: np.ndarray, is_held_out: np.ndarray, *, drop: bool
) -> Duplicates:
    """Count the repeats among `candidates`. Training never gets a sample that the validation split has too."""
    firsts = first_of_each(_sample_keys(ledger, tokens, candidates))
    repeats = np.flatnonzero(firsts != np.arange(len(firsts)))
    if not len(repeats):
        return Duplicates()
    # From here on, only the samples that have a twin count. A group is named by its first sample.
    twins = np.union1d(firsts[repeats], repeats)
    candidates, groups, is_held_out = candidates[twins], firsts[twins], is_held_out[twins]

    is_leak = ~is_held_out & np.isin(groups, groups[is_held_out])
    ledger.leave_out(candidates[is_leak], LeftOut.IN_VALIDATION)
    if drop:
        is_repeat = first_of_each(groups[~is_leak]) != np.arange((~is_leak).sum())
        ledger.leave_out(candidates[~is_leak][is_repeat], LeftOut.DUPLICATE)

    _, first_places, copies = np.unique(groups, return_index=True, return_counts=True)
    most_repeated = []
    for number in np.argsort(-copies, kind="stable")[:_EXAMPLES].tolist():
        first, second = candidates[groups == groups[first_places[number]]][:2].tolist()
        most_repeated.append(Repeated(int(copies[number]), ledger.place(first), ledger.place(second)))
    leak = None
    if is_leak.any():
        held_out_twin = candidates[is_held_out & (groups == groups[is_leak][0])][0]
        leak = f"{ledger.place(candidates[is_leak][0])} is also {ledger.place(held_out_twin)}, in the validation split"
    return Duplicates(len(repeats), tuple(most_repeated), leak)


def _sample_keys(ledger: Ledger, tokens: Tokens, candidates: np.ndarray) -> np.ndarray:
    keys = tokens.results.column("dedup_key")[tokens.result_of_candidate[candidates]]
    return (
        mixed_keys(keys, ledger.plans.candidates.column("media_key")[candidates])
        if len(ledger.plans.requests)
        else keys
    )
