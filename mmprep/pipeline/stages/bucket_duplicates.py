"""Samples with the same tokens and the same media are counted here, and left out where they must be."""

import numpy as np

from mmprep.codes import LeftOut
from mmprep.common.arrays import first_of_each, mixed_keys
from mmprep.pipeline.work.ledger import Ledger
from mmprep.pipeline.work.samples import Duplicates, Repeated
from mmprep.pipeline.work.tokens import Tokens

_EXAMPLES = 10


def find_duplicates(
    ledger: Ledger, tokens: Tokens, entries: np.ndarray, is_held_out: np.ndarray, *, drop: bool
) -> Duplicates:
    """Count the repeats among `entries`. Training never gets a sample that the validation split has too."""
    firsts = first_of_each(_sample_keys(ledger, tokens, entries))
    repeats = np.flatnonzero(firsts != np.arange(len(firsts)))
    if not len(repeats):
        return Duplicates()
    # From here on, only the samples that have a twin count. A group is named by its first sample.
    twins = np.union1d(firsts[repeats], repeats)
    entries, groups, is_held_out = entries[twins], firsts[twins], is_held_out[twins]

    is_leak = ~is_held_out & np.isin(groups, groups[is_held_out])
    ledger.leave_out(entries[is_leak], LeftOut.IN_VALIDATION)
    if drop:
        is_repeat = first_of_each(groups[~is_leak]) != np.arange((~is_leak).sum())
        ledger.leave_out(entries[~is_leak][is_repeat], LeftOut.DUPLICATE)

    _, first_places, copies = np.unique(groups, return_index=True, return_counts=True)
    most_repeated = []
    for number in np.argsort(-copies, kind="stable")[:_EXAMPLES].tolist():
        first, second = entries[groups == groups[first_places[number]]][:2].tolist()
        most_repeated.append(Repeated(int(copies[number]), ledger.place(first), ledger.place(second)))
    leak = None
    if is_leak.any():
        held_out_twin = entries[is_held_out & (groups == groups[is_leak][0])][0]
        leak = f"{ledger.place(entries[is_leak][0])} is also {ledger.place(held_out_twin)}, in the validation split"
    return Duplicates(len(repeats), tuple(most_repeated), leak)


def _sample_keys(ledger: Ledger, tokens: Tokens, entries: np.ndarray) -> np.ndarray:
    keys = tokens.records.column("essence")[tokens.record_of_entry[entries]]
    return mixed_keys(keys, ledger.plans.entries.column("media_key")[entries]) if len(ledger.plans.requests) else keys
