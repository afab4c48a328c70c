"""A row's split follows from its first media file, and no file may stand in both splits."""

import numpy as np

from mmprep.codes import Reason
from mmprep.hashing import unit_interval
from mmprep.media.files import NAMELESS_BYTES
from mmprep.work.context import Context
from mmprep.work.files import Files
from mmprep.work.identities import file_identities
from mmprep.work.ledger import Ledger
from mmprep.work.rows import Rows


def split_point_of(content: bytes) -> float:
    """Return the number from 0 to 1 that a file gives the rows that begin with it. Its name plays no part."""
    return unit_interval(content[:NAMELESS_BYTES])


def reject_split_conflicts(context: Context, files: Files, ledger: Ledger) -> None:
    """Reject rows until no media file is used both for training and for validation."""
    share, plans = context.recipe.split.validation, ledger.plans
    entries = ledger.accepted()
    entries = entries[~ledger.rows.is_validation[plans.row_of_entry[entries]]]  # The user has chosen those.
    row_of_accepted = plans.row_of_entry[entries]
    points = np.full(len(ledger.rows), np.nan)  # A row that is rejected already has none.
    points[row_of_accepted] = plans.entries.column("split_point")[entries]
    if not ((points < share).any() and (points >= share).any()):
        return

    # A use is a mention, by an accepted row, of a file that could be read.
    row_of_mention = _row_of_mention(ledger.rows)
    is_use = ~np.isnan(points[row_of_mention]) & ~files.table.is_set("reason")[files.file_of_mention]
    row_of_use, file_of_use = row_of_mention[is_use], files.file_of_mention[is_use]
    if not len(row_of_use):
        return
    identity_of_use = file_identities(context, files)[file_of_use]
    is_held_out = points[row_of_use] < share
    is_shared = _any_with(identity_of_use, is_held_out) & _any_with(identity_of_use, ~is_held_out)
    row_of_use, file_of_use = row_of_use[is_shared], file_of_use[is_shared]
    if not len(row_of_use):
        return

    is_first_file = _split_points(files, file_of_use) == points[row_of_use]
    is_conflict = conflicting_uses(row_of_use, identity_of_use[is_shared], is_held_out[is_shared], is_first_file)
    rows, first_conflicts = np.unique(row_of_use[is_conflict], return_index=True)
    names = files.table.take(file_of_use[is_conflict][first_conflicts], ["name"])["name"].to_pylist()
    messages = [_message(name, is_held_out=point < share) for name, point in zip(names, points[rows], strict=True)]
    is_rejected = np.isin(row_of_accepted, rows)
    places = np.searchsorted(rows, row_of_accepted[is_rejected]).tolist()
    ledger.reject(entries[is_rejected], [Reason.SPLIT_CONFLICT] * len(places), [messages[place] for place in places])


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


def _row_of_mention(rows: Rows) -> np.ndarray:
    return np.repeat(np.arange(len(rows)), rows.table.column("mentions"))


def _split_points(files: Files, numbers: np.ndarray) -> np.ndarray:
    """Return the split point of each of these files."""
    distinct, places = np.unique(numbers, return_inverse=True)
    contents = files.table.take(distinct, ["content"])["content"].to_pylist()
    return np.array([split_point_of(content) for content in contents])[places]


def _message(name: str, *, is_held_out: bool) -> str:
    own, other = ("validation", "train") if is_held_out else ("train", "validation")
    return (
        f"{name}: this row belongs to the {own} split, and the {other} split uses the same file. A row's split follows "
        "from its first media file, so begin all rows that share a file with the same one, or build the validation "
        "rows as a dataset of their own, without split.validation."
    )
