"""A transient fault is retried, and a permanent one is not."""

import errno
import time
from collections.abc import Callable
from typing import Protocol, TypeVar

from mmprep.codes import Reason
from mmprep.errors import MmprepError, RowError

T = TypeVar("T")

_TRANSIENT_ERRNOS = {
    errno.EAGAIN,
    errno.EBUSY,
    errno.ECONNABORTED,
    errno.ECONNRESET,
    errno.EINTR,
    errno.EIO,
    errno.EMFILE,
    errno.ENFILE,
    errno.ENOTCONN,
    errno.ESTALE,
    errno.ETIMEDOUT,
}
# decord reports everything as text.
_TRANSIENT_PHRASES = (
    "resource temporarily unavailable",
    "scaling graph",
    "buffer source",
    "too many open files",
    "input/output error",
    "stale file handle",
)
# Pillow, decord and torch report a failed allocation as text.
_MEMORY_PHRASES = ("out of memory", "allocate memory", "bad_alloc", "memory allocation")
# These depend on the file's content alone, so a later build need not try again.
PERMANENT_REASONS = frozenset({Reason.MEDIA_UNREADABLE, Reason.MEDIA_DAMAGED, Reason.MEDIA_TOO_LARGE, Reason.NO_AUDIO})


class RetrySettings(Protocol):
    @property
    def retries(self) -> int: ...

    @property
    def retry_delay_seconds(self) -> float: ...


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return True
    return any(phrase in _text_of(error) for phrase in _MEMORY_PHRASES)


def out_of_memory() -> RowError:
    return RowError(
        Reason.OUT_OF_MEMORY,
        "its worker ran out of memory. The next build tries again; give the build more memory, lower --workers, "
        "or ask for fewer frames or pixels.",
    )


def _text_of(error: BaseException) -> str:
    """`strerror` leaves out the file's name, which could hold any phrase."""
    return str(getattr(error, "strerror", None) or error).lower()


def is_transient(error: BaseException) -> bool:
    if isinstance(error, RowError | MmprepError):
        return False
    if isinstance(error, ConnectionError | TimeoutError) or is_out_of_memory(error):
        return True
    text = _text_of(error)
    return getattr(error, "errno", None) in _TRANSIENT_ERRNOS or any(phrase in text for phrase in _TRANSIENT_PHRASES)


def describe(error: BaseException) -> str:
    text = str(getattr(error, "strerror", None) or error).strip() or type(error).__name__
    return text.splitlines()[-1].rstrip(".")[:200]


def with_retries(action: Callable[[], T], settings: RetrySettings) -> T:
    """Run `action`, again after a doubling delay while it fails for a transient reason."""
    attempts = 0
    while True:
        attempts += 1
        try:
            return action()
        except Exception as error:
            if not is_transient(error):
                # A full disk is the build's fault, not the file's.
                if isinstance(error, OSError) and error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise RowError(Reason.MEDIA_IO_ERROR, f"{describe(error)}. Make the file readable.") from error
                raise
            if attempts > settings.retries:
                if is_out_of_memory(error):
                    raise out_of_memory() from error
                raise RowError(
                    Reason.MEDIA_IO_ERROR,
                    f"{describe(error)}, after {attempts} attempt{'s' if attempts > 1 else ''}. "
                    "The next build tries again; check the disk or the mount, or raise decode.retries.",
                ) from error
        time.sleep(min(settings.retry_delay_seconds * 2 ** (attempts - 1), 3600))


def result_or_error(action: Callable[[], T], settings: RetrySettings) -> T | RowError:
    """Run `action` with retries. The file's fault is returned, and any other exception stops the build."""
    try:
        return with_retries(action, settings)
    except RowError as error:
        return RowError(*error.args)  # Its traceback would keep the decoder's arrays alive.


def retry_wait_seconds(settings: RetrySettings) -> float:
    """Return how long `with_retries` sleeps at most."""
    return sum(min(settings.retry_delay_seconds * 2**attempt, 3600) for attempt in range(settings.retries))
