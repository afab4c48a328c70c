"""These must hold before a build may replace a published dataset."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

import numpy as np

from mmprep.codes import LeftOut
from mmprep.common.arrays import is_among, to_numpy
from mmprep.common.reporter import Reporter
from mmprep.dataset.folder import CURRENT, Folder
from mmprep.dataset.upgrade import open_catalog
from mmprep.dataset.version import Version, read_version_file, version_files
from mmprep.errors import BuildError, DatasetError, TooManyRejects, UnknownName, UsageError
from mmprep.pipeline.history import LastBuild
from mmprep.pipeline.options import BuildOptions
from mmprep.pipeline.work.ledger import Ledger
from mmprep.pipeline.work.rows import Rows

_FEW_ROWS = 10
_REJECT_SHARE = 0.05
_LOST_SHARE = 0.2
_ASKED_FOR = (LeftOut.EXCLUDED, LeftOut.DUPLICATE)  # Samples that go in these ways are no loss.


def published_version(folder: Folder) -> Version | None:
    """Return the current version; if dataset.json is damaged, the latest one that is not."""
    if not folder.exists(CURRENT):
        return None
    for name in [CURRENT, *reversed(version_files(folder))]:
        try:
            return read_version_file(folder, name)
        except UnknownName:
            raise
        except DatasetError:
            continue
    return None


def stop_or_warn(error: UsageError, options: BuildOptions, reporter: Reporter) -> None:
    """Raise `error`. A dry run harms nothing, so it only says that the real build would stop."""
    if not options.dry_run:
        raise error
    reporter.note(f"The real build would stop: {error}")


def refuse_replacement(options: BuildOptions, previous: Version | None, model: str | None, reporter: Reporter) -> None:
    """Stop a build that would, most likely by mistake, put another model's dataset or a trial over a real one."""
    if previous is None or options.force or options.until != "pack":
        return
    if model != previous.model.name:
        cause = f"a dataset for {previous.model.name or 'no model'}, and this build is for {model or 'no model'}"
    elif options.limit is not None and not previous.counts.get("limited"):
        cause = f"a whole dataset, and --limit would leave {options.limit:,} rows"
    else:
        return
    error = UsageError(f"{options.out} holds {cause}. Give --force to replace it, or --out another folder.")
    stop_or_warn(error, options, reporter)


def refuse_lost_transform(options: BuildOptions, previous: Version | None, last: LastBuild, reporter: Reporter) -> None:
    """Stop a rerun that leaves out the transform of the build before. Only the user may name code to run."""
    earlier = previous.transform if previous else last.transform
    if earlier and options.transform is None and not options.force:
        error = UsageError(
            f"{options.out} was built with --transform {earlier}, which runs only when it is named. "
            "Name it again, or give --force to build without it."
        )
        stop_or_warn(error, options, reporter)


def refuse_loss(
    options: BuildOptions, previous: Version | None, samples: int, left_out: dict[str, int], excluded_samples: int = 0
) -> None:
    """Stop a build that has lost many samples, as it does when a manifest is only half written.

    `excluded_samples` are the published samples whose rows are excluded now. One row may have had many.
    """
    if previous is None or options.force:
        return
    before = previous.counts.get("left_out", {})
    excluded_rows, duplicates = (max(left_out.get(code, 0) - before.get(code, 0), 0) for code in _ASKED_FOR)
    given_up = max(excluded_rows, excluded_samples) + duplicates
    if samples + given_up < (1 - _LOST_SHARE) * previous.counts["samples"]:
        raise BuildError(
            f"The published dataset has {previous.counts['samples']:,} samples, and this build has {samples:,}. "
            "Nothing was published. If the manifest is whole and that is meant, give --force."
        )


class KnownRows:
    """These are the rows of the published version, by their hashes. They are read only if a guard needs them."""

    def __init__(self, folder: Folder, previous: Version | None) -> None:
        self._catalog = None if previous is None else open_catalog(folder, previous)
        self._is_new: np.ndarray | None = None

    def _hashes(self, *, of_samples: bool) -> Iterator[np.ndarray]:
        """Yield those of its samples or of its rejects. A damaged table must not stop the build that mends it."""
        if self._catalog is not None:
            with suppress(DatasetError):
                for table in (self._catalog.each_samples if of_samples else self._catalog.each_rejects)(["row_hash"]):
                    yield to_numpy(table["row_hash"])

    def is_new(self, rows: Rows) -> np.ndarray | None:
        """Return whether each row is new or changed, or None if nothing is published."""
        if self._is_new is None and self._catalog is not None:
            counts = self._catalog.version.counts
            known, done = np.empty(counts["samples"] + counts["rejected"], np.uint64), 0
            for hashes in chain(self._hashes(of_samples=True), self._hashes(of_samples=False)):
                known[done : (done := done + len(hashes))] = hashes
            (known := known[:done]).sort()
            self._is_new = np.concatenate([~is_among(to_numpy(table["row_hash"]), known) for table in rows.table])
        return self._is_new

    def new_rejects(self, ledger: Ledger) -> int:
        """Return how many of the rejects are of rows that the published version did not reject."""
        if not len(rejected := ledger.rejected()):
            return 0
        known = np.sort(np.concatenate([np.empty(0, np.uint64), *self._hashes(of_samples=False)]))
        return int((~is_among(_row_hashes(ledger, rejected), known)).sum())

    def excluded_samples(self, ledger: Ledger) -> int:
        """Return how many samples the published version has of the rows that are excluded now."""
        if (candidates := ledger.left_out().get(LeftOut.EXCLUDED)) is None:
            return 0
        excluded = np.unique(_row_hashes(ledger, candidates))
        return sum(int(is_among(hashes, excluded).sum()) for hashes in self._hashes(of_samples=True))


def _row_hashes(ledger: Ledger, candidates: np.ndarray) -> np.ndarray:
    return to_numpy(ledger.rows.table.take(ledger.plans.row_of_candidate[candidates], ["row_hash"])["row_hash"])


def check_rejects(ledger: Ledger, known: KnownRows, allowed_share: float | None) -> None:
    """Raise `TooManyRejects` if they are.

    A row counts as rejected when none of its candidates is kept. One that is left out on purpose does not count at all.
    """
    if ledger.is_accepted.all() and len(ledger.is_accepted):
        return
    is_rejected, is_counted = np.ones(len(ledger.rows), bool), np.ones(len(ledger.rows), bool)
    is_rejected[ledger.plans.row_of_candidate[ledger.is_accepted]] = False
    for candidates in ledger.left_out().values():
        is_counted[ledger.plans.row_of_candidate[candidates]] = False
    is_counted |= ~is_rejected  # A row may have other parts, which are kept or rejected.
    is_counted[ledger.plans.row_of_candidate[ledger.rejected()]] = True
    is_rejected = is_rejected[is_counted]
    if not ledger.is_accepted.any():
        fate = "rejected" if is_counted.all() else "rejected or left out" if is_counted.any() else "left out"
        raise TooManyRejects(f"Every row was {fate}.")
    share = _REJECT_SHARE if allowed_share is None else allowed_share
    _check_share("rows", is_rejected, share, always_allowed=_FEW_ROWS if allowed_share is None else 0)
    if is_rejected.sum() > _FEW_ROWS and (is_new := known.is_new(ledger.rows)) is not None:
        _check_share("new or changed rows", is_rejected[is_new[is_counted]], share, always_allowed=_FEW_ROWS)


def _check_share(title: str, is_rejected: np.ndarray, share: float, *, always_allowed: int) -> None:
    count, total = int(is_rejected.sum()), len(is_rejected)
    if count > always_allowed and count > share * total:
        percent = np.format_float_positional(100 * float(share), precision=10, trim="-")
        raise TooManyRejects(
            f"{count:,} of {total:,} {title} were rejected, over the {percent}% that --max-rejects allows."
        )
