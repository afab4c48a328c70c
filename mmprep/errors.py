"""Faults in the input or the surroundings. Any other exception is a bug, and stops the run with a traceback."""

from mmprep.codes import Reason


class MmprepError(Exception):
    """A fault that the user can mend. The command line prints its message and exits with `exit_code`."""

    exit_code = 1


class UsageError(MmprepError):
    """A wrong flag, recipe or model."""

    exit_code = 2


class TooManyRejects(MmprepError):
    exit_code = 3


class FolderBusy(MmprepError):
    exit_code = 4


class DatasetError(MmprepError):
    """A dataset is missing, damaged, or not the one that was asked for."""


class UnknownName(DatasetError):
    """A dataset uses a format version, a task, a family or a codec that this mmprep does not know."""


class RowError(Exception):
    """Rejects one row. `reason` is a stable code; `message` gives the cause and the mend."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(reason, message)
        self.reason = reason
        self.message = message

    def __str__(self) -> str:
        return self.message


class Terminated(BaseException):
    """SIGTERM arrived."""
