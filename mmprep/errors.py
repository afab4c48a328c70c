"""These are faults in the input or the surroundings. Any other exception is a bug, and stops with a traceback."""

import errno
import json
import shlex
import tomllib
from collections.abc import Mapping
from typing import Any, Self

from mmprep.codes import Reason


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

    def __init__(self, message: str, summary: Any = None) -> None:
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
    """This rejects one row. `reason` is a stable code; `message` gives the cause and the fix.

    `settings` are the dotted keys and values of the recipe with which the row would be built. Where a row has two
    readings, they give the likelier, and `cause` names the other. A list adds to the one that the recipe has.
    """

    def __init__(self, reason: Reason, cause: str, settings: dict[str, Any] | None = None) -> None:
        super().__init__(reason, cause, settings)
        self.reason, self.cause, self.settings = reason, cause, settings or {}
        # The message is stored, and may hold a path that is not UTF-8.
        self.message = with_settings(cause, self.settings).encode(errors="replace").decode()

    def within(self, place: str) -> "RowError":
        """Return this error as one of a part of the row, such as a file or a window."""
        return RowError(self.reason, f"{place}: {self.cause}", self.settings)

    def __str__(self) -> str:
        return self.message


class Terminated(BaseException):
    """SIGTERM arrived."""


def first_line(error: BaseException) -> str:
    """Return what a library's error says, for a message of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]


# A reject that a setting would decide ends with that setting, as flags. The summary collects them again.
_LEAD = " This builds it: "


def with_settings(cause: str, settings: Mapping[str, Any]) -> str:
    """Return a reject's message. `settings` has dotted keys of the recipe."""
    cause = cause.replace(_LEAD, _LEAD.lower())  # The cause may quote a row, whose text must not pass for settings.
    return f"{cause}{_LEAD}{as_flags(settings)}" if settings else cause


def as_flags(settings: Mapping[str, Any]) -> str:
    return " ".join(f"--set {_assignment(key, value)}" for key, value in settings.items())


def settings_text(message: str) -> str:
    """Return the end of a reject's message that gives its settings, which many rejects have in common."""
    return "".join(message.partition(_LEAD)[1:])


def settings_in(message: str) -> dict[str, Any]:
    """Return the settings that a reject's message ends with."""
    assignments = [word.partition("=") for word in shlex.split(message.partition(_LEAD)[2])[1::2]]
    return {key: flag_value(value) for key, _, value in assignments}


def flag_value(text: str) -> Any:
    """Return what `--set KEY=text` assigns: a value of TOML if the text is one, else the text."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text


def toml_value(value: Any) -> str:
    """Write text, a number, a flag or a list of them as TOML does, which is as JSON does."""
    text = json.dumps(value, ensure_ascii=False)
    return "".join(each if each.isprintable() else f"\\U{ord(each):08x}" for each in text)


def _assignment(key: str, value: Any) -> str:
    is_bare = isinstance(value, str) and value.replace(".", "_").isidentifier() and flag_value(value) == value
    return shlex.quote(f"{key}={value if is_bare else toml_value(value)}")
