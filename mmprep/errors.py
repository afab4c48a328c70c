"""These are faults in the input or the surroundings. Any other exception is a bug, and stops with a traceback."""

import errno
from typing import TYPE_CHECKING, Self

from mmprep.codes import Reason

if TYPE_CHECKING:
    from mmprep.build.summary import Summary


class MmprepError(Exception):
    """The user can fix this fault. The command line prints its message, and exits with `exit_code`."""

    exit_code = 1


class UsageError(MmprepError):
    """A flag, the recipe or the model is wrong."""

    exit_code = 2


class BuildError(MmprepError):
    """A build cannot go on, because of its manifests, its workers or a guard."""


class StorageError(MmprepError):
    """A disk or an object store has failed the build itself, and not just one media file."""

    @classmethod
    def of(cls, error: OSError) -> Self:
        fix = "Free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else "Fix that"
        place = f"{error.filename}: " if error.filename else ""
        return cls(f"{place}{error.strerror or error}. {fix}, then run the command again; finished work is kept.")


class TooManyRejects(MmprepError):
    """So many rows are rejected that nothing is published. From `mmprep.pack`, it has the build's `summary`."""

    exit_code = 3

    def __init__(self, message: str, summary: "Summary | None" = None) -> None:
        super().__init__(message)
        self.summary = summary


class FolderBusy(MmprepError):
    """Another build holds the folder."""

    exit_code = 4


class DatasetError(MmprepError):
    """A dataset is missing, damaged, or not the one that was asked for."""


class UnknownName(DatasetError):
    """A dataset uses a format version, a task, a family or a codec that this mmprep does not know."""


class RowError(Exception):
    """This rejects one row. `reason` is a stable code; `message` gives the cause and the fix."""

    def __init__(self, reason: Reason, message: str) -> None:
        message = message.encode(errors="replace").decode()  # It is stored, and may hold a path that is not UTF-8.
        super().__init__(reason, message)
        self.reason = reason
        self.message = message

    def __str__(self) -> str:
        return self.message


class Terminated(BaseException):
    """SIGTERM arrived."""
