"""What must hold before a build may replace a published dataset."""

from dataclasses import dataclass

import numpy as np

from mmprep.errors import DatasetError, MmprepError, UnknownName, UsageError
from mmprep.stages.ledger import Ledger
from mmprep.stages.options import BuildOptions
from mmprep.store.folder import CURRENT, Folder
from mmprep.store.tables import is_intact, read_table, to_numpy
from mmprep.store.version import Version, read_version_file, version_files

_FEW_ROWS = 10
_REJECT_SHARE = 0.05
_LOST_SHARE = 0.2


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


def refuse_slips(options: BuildOptions, previous: Version | None, model: str | None) -> None:
    if previous is None or options.force or options.until != "pack":
        return
    mend = "Give --force to replace it, or --out another folder."
    if model != previous.model.name:
        old, new = previous.model.name or "clips", model or "clips"
        raise UsageError(f"{options.out} holds a dataset for {old}, and this build is for {new}. {mend}")
    if options.limit is not None and not previous.counts.get("limited"):
        raise UsageError(f"{options.out} holds a whole dataset, and --limit would leave {options.limit:,} rows. {mend}")


def refuse_loss(options: BuildOptions, previous: Version | None, samples: int) -> None:
    if previous is not None and not options.force and samples < (1 - _LOST_SHARE) * previous.counts["samples"]:
        raise MmprepError(
            f"The published dataset has {previous.counts['samples']:,} samples, and this build has {samples:,}. "
            "Nothing was published. If the manifest is whole and that is meant, give --force."
        )


@dataclass(frozen=True)
class Known:
    """The hashes of the published version's rows."""

    rows: np.ndarray
    rejected: np.ndarray

    @classmethod
    def of(cls, folder: Folder, previous: Version | None) -> "Known":
        hashes = {
            title: to_numpy(read_table(folder, name)["row_hash"])
            for title, name in (previous.tables if previous else {}).items()
            if title.startswith(("samples", "rejects")) and is_intact(folder, name)
        }
        none = np.empty(0, np.uint64)
        return cls(np.concatenate([none, *hashes.values()]), hashes.get("rejects", none))

    def new_rejects(self, ledger: Ledger) -> int:
        return int((~np.isin(ledger.row_hashes[ledger.row_numbers[~ledger.alive]], self.rejected)).sum())


def too_many_rejects(ledger: Ledger, known: Known, allowed_share: float | None) -> str | None:
    """Say why the rejects are too many, if they are. A row counts as rejected when none of its parts is kept."""
    rejected = np.ones(len(ledger.row_hashes), bool)
    rejected[ledger.row_numbers[ledger.alive]] = False
    if rejected.all():
        return "Every row was rejected."
    few, share = (_FEW_ROWS, _REJECT_SHARE) if allowed_share is None else (0, allowed_share)
    groups = {"rows": rejected}
    if rejected.any() and len(known.rows):
        groups["new or changed rows"] = rejected[~np.isin(ledger.row_hashes, known.rows)]
    for title, flags in groups.items():
        count = int(flags.sum())
        if count > (few if title == "rows" else _FEW_ROWS) and count > share * len(flags):
            return f"{count:,} of {len(flags):,} {title} were rejected, over the {share:.0%} that --max-rejects allows."
    return None
