"""These must hold before a build may replace a published dataset."""

from dataclasses import dataclass

import numpy as np

from mmprep.codes import LeftOut
from mmprep.common.arrays import is_among, to_numpy
from mmprep.common.reporter import Reporter
from mmprep.dataset.folder import CURRENT, Folder
from mmprep.dataset.index import index_column
from mmprep.dataset.version import Version, read_version_file, version_files
from mmprep.errors import BuildError, DatasetError, TooManyRejects, UnknownName, UsageError
from mmprep.pipeline.history import LastBuild
from mmprep.pipeline.options import BuildOptions
from mmprep.pipeline.work.context import Context
from mmprep.pipeline.work.ledger import Ledger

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


@dataclass(frozen=True)
class KnownRows:
    """These are the hashes of the published version's rows, sorted."""

    rows: np.ndarray  # with one for each sample and each reject
    rejected: np.ndarray

    @classmethod
    def of(cls, context: Context, previous: Version | None) -> "KnownRows":
        tables, files = (previous.tables, previous.files) if previous else ({}, {})
        of_rows = {title: name for title, name in tables.items() if title.startswith(("samples", "rejects"))}
        intact = context.cache.intact_among({name: files[name].bytes for name in of_rows.values()})
        hashes = {
            title: index_column(context.folder, name, "row_hash") for title, name in of_rows.items() if name in intact
        }
        none = np.empty(0, np.uint64)
        return cls(np.sort(np.concatenate([none, *hashes.values()])), np.sort(hashes.get("rejects", none)))

    def new_rejects(self, ledger: Ledger) -> int:
        """Return how many of the rejects are of rows that the published version did not reject."""
        return int((~is_among(_row_hashes(ledger, ledger.rejected()), self.rejected)).sum())

    def excluded_samples(self, ledger: Ledger) -> int:
        """Return how many samples the published version has of the rows that are excluded now."""
        if (candidates := ledger.left_out().get(LeftOut.EXCLUDED)) is None:
            return 0
        excluded = np.unique(_row_hashes(ledger, candidates))
        return int(is_among(self.rows, excluded).sum() - is_among(self.rejected, excluded).sum())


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
    for why, candidates in ledger.left_out().items():
        if why != LeftOut.BEYOND_WINDOWS:  # Those are parts of a row, whose other parts are kept or rejected.
            is_counted[ledger.plans.row_of_candidate[candidates]] = False
    is_rejected = is_rejected[is_counted]
    if not ledger.is_accepted.any():
        fate = "rejected" if is_counted.all() else "rejected or left out" if is_counted.any() else "left out"
        raise TooManyRejects(f"Every row was {fate}.")
    share = _REJECT_SHARE if allowed_share is None else allowed_share
    _check_share("rows", is_rejected, share, always_allowed=_FEW_ROWS if allowed_share is None else 0)
    if is_rejected.sum() > _FEW_ROWS and len(known.rows):
        is_new = ~is_among(ledger.rows.table.column("row_hash")[is_counted], known.rows)
        _check_share("new or changed rows", is_rejected[is_new], share, always_allowed=_FEW_ROWS)


def _check_share(title: str, is_rejected: np.ndarray, share: float, *, always_allowed: int) -> None:
    count, total = int(is_rejected.sum()), len(is_rejected)
    if count > always_allowed and count > share * total:
        percent = np.format_float_positional(100 * float(share), precision=10, trim="-")
        raise TooManyRejects(
            f"{count:,} of {total:,} {title} were rejected, over the {percent}% that --max-rejects allows."
        )
