"""No media file may stand in both splits."""

from typing import NamedTuple

import numpy as np

from mmprep.codes import LeftOut, Reason
from mmprep.pipeline.stages.bucket_duplicates import file_identities
from mmprep.pipeline.stages.split_points import Sides
from mmprep.pipeline.work.context import Context
from mmprep.pipeline.work.ledger import Ledger
from mmprep.pipeline.work.plans import Files


class _Uses(NamedTuple):
    """A use is a row's file reference of a file that could be read. Each array has a value for each use."""

    rows: np.ndarray
    files: np.ndarray
    identities: np.ndarray  # Files with the same bytes have the same one.
    is_first_file: np.ndarray  # whether its row's side follows from this file

    def where(self, is_kept: np.ndarray) -> "_Uses":
        return _Uses(*(column[is_kept] for column in self))


def keep_files_apart(context: Context, files: Files, ledger: Ledger, sides: Sides) -> str | None:
    """Leave out or reject rows until no media file is used both for training and for validation.

    Return a sentence about one training row that was left out for a file of a validation source, if any was.
    """
    if not len(files.file_of_ref):
        return None
    rows = np.repeat(np.arange(len(ledger.rows)), ledger.rows.table.column("file_refs"))
    is_use = ~files.table.is_set("reason")[files.file_of_ref]
    rows, used = rows[is_use], files.file_of_ref[is_use]
    if sides.is_held_out[rows].all() or not sides.is_held_out[rows].any():
        return None
    identities = file_identities(context, files)
    uses = _Uses(rows, used, identities[used], identities[used] == identities[sides.first_file[rows]])
    if context.task.splits_by_first_file:
        uses = uses.where(uses.is_first_file)
    example = _leave_out_training_rows(files, ledger, sides, uses)
    if context.recipe.split.validation:
        # Rows beyond a source's fraction count too, so that every fraction gives the same validation split.
        is_beyond_share = ledger.rows.table.column("is_outside_share").astype(bool) & ~sides.is_held_out
        is_split = (_has_samples(ledger) | is_beyond_share) & ~ledger.rows.is_validation
        _reject_conflicts(files, ledger, sides, uses.where(is_split[uses.rows]))
    return example


def _has_samples(ledger: Ledger) -> np.ndarray:
    has_samples = np.zeros(len(ledger.rows), bool)
    has_samples[ledger.plans.row_of_candidate[ledger.is_accepted]] = True
    return has_samples


def _leave_out_training_rows(files: Files, ledger: Ledger, sides: Sides, uses: _Uses) -> str | None:
    """A validation source keeps its files. Also a rejected row of it does, since another build may accept that."""
    is_of_source = ledger.rows.is_validation[uses.rows]
    is_trained = (_has_samples(ledger) & ~sides.is_held_out)[uses.rows]
    leaks = uses.where(is_trained & _any_with(uses.identities, is_of_source))
    if not len(leaks.rows):
        return None
    candidates = ledger.accepted()
    ledger.leave_out(candidates[np.isin(ledger.plans.row_of_candidate[candidates], leaks.rows)], LeftOut.IN_VALIDATION)
    held_out_row = uses.rows[is_of_source & (uses.identities == leaks.identities[0])][0]
    name = files.table.take(leaks.files[:1], ["name"])["name"][0].as_py()
    trained, held_out = ledger.rows.place(leaks.rows[0]), ledger.rows.place(held_out_row)
    return f"{trained} uses {name}, as does {held_out}, in the validation split"


def _reject_conflicts(files: Files, ledger: Ledger, sides: Sides, uses: _Uses) -> None:
    is_held_out = sides.is_held_out[uses.rows]
    is_shared = _any_with(uses.identities, is_held_out) & _any_with(uses.identities, ~is_held_out)
    if not is_shared.any():
        return
    uses = uses.where(is_shared)
    conflicts = uses.where(conflicting_uses(uses.rows, uses.identities, is_held_out[is_shared], uses.is_first_file))
    rows, first_conflicts = np.unique(conflicts.rows, return_index=True)
    names = files.table.take(conflicts.files[first_conflicts], ["name"])["name"].to_pylist()
    messages = [_message(name, is_held_out=sides.is_held_out[row]) for name, row in zip(names, rows, strict=True)]
    candidates = ledger.accepted()
    candidates = candidates[np.isin(ledger.plans.row_of_candidate[candidates], rows)]
    places = np.searchsorted(rows, ledger.plans.row_of_candidate[candidates]).tolist()
    ledger.reject(candidates, [Reason.SPLIT_CONFLICT] * len(places), [messages[place] for place in places])


def conflicting_uses(
    rows: np.ndarray, files: np.ndarray, is_held_out: np.ndarray, is_first_file: np.ndarray
) -> np.ndarray:
    """Return which uses cost their row its place. Each argument has a value for each use of a file by a row.

    A file stays in the split of the rows that begin with it, or else in the train split. So of the rows [video] and
    [image, video] in different splits, the second goes. A row is rejected only for a file that a kept row of the other
    split uses, and the order of the rows plays no part.
    """

    def used_by_other_split(is_kept: np.ndarray) -> np.ndarray:
        in_train, in_validation = _any_with(files, is_kept & ~is_held_out), _any_with(files, is_kept & is_held_out)
        return np.where(is_held_out, in_train, in_validation)

    begins_train_row = _any_with(files, is_first_file & ~is_held_out)
    belongs_to_validation = _any_with(files, is_first_file & is_held_out) & ~begins_train_row
    is_kept = ~_any_with(rows, is_held_out != belongs_to_validation)
    # A row may have lost only to rows that were rejected themselves. Such rows come back, one split at a time.
    for is_in_split in (~is_held_out, is_held_out):
        is_kept |= is_in_split & ~_any_with(rows, used_by_other_split(is_kept))
    return used_by_other_split(is_kept)


def _any_with(numbers: np.ndarray, flags: np.ndarray) -> np.ndarray:
    """Return whether any place with the same number is flagged: numbers 0 1 0 and flags 1 0 0 give 1 0 1."""
    is_flagged = np.zeros(int(numbers.max(initial=0)) + 1, bool)
    is_flagged[numbers[flags]] = True
    return is_flagged[numbers]


def _message(name: str, *, is_held_out: bool) -> str:
    own, other = ("validation", "train") if is_held_out else ("train", "validation")
    return (
        f"{name}: this row belongs to the {own} split, and the {other} split uses the same file. A row's split follows "
        "from its first media file, so begin all rows that share a file with the same one, or build the validation "
        "rows as a dataset of their own, without split.validation."
    )
