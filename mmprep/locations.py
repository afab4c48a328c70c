"""Local paths, object storage through fsspec, and http(s): one way to name, open and describe a file."""

import errno
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import IO, Any

from mmprep.errors import UsageError

# A manifest may name media in these, and in any scheme that the command line uses. fsspec knows others (ssh, ftp,
# chained caches), which a stranger's manifest must not reach.
OBJECT_STORES = frozenset({"s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "oss", "oci"})
HTTP = ("http", "https")

_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+.:-]*)://")
# These also run over rows as JSON text, where an escape may spell part of a URL, or end it.
_USER = re.compile(r"(?<=://)[^/@\s\"]*:[^/@\s\"]*@")
_QUERY = re.compile(r"(\bhttps?://(?:[^\s\"?\\]|\\u)*)\?(?:[^\s\"\\]|\\u)*")
_DROPPED = re.compile("Connect|Timeout|Payload|Incomplete|Disconnect|Streaming|HTTPClient|Throttl")
_FIRST_READ, _LARGEST_READ = 1 << 16, 1 << 23


def scheme_of(location: str) -> str | None:
    return found[1].lower() if (found := _SCHEME.match(location)) else None


def is_local(location: str) -> bool:
    return scheme_of(location) is None


def absolute(location: str) -> str:
    return os.path.abspath(location) if is_local(location) else location.rstrip("/")


def parent_of(location: str) -> str:
    return os.path.dirname(absolute(location))


def has_password(location: str) -> bool:
    return bool(_USER.search(location))


def redacted(text: str) -> str:
    """Return `text` without what may be credentials in its URLs: passwords, and the queries that sign them."""
    return _QUERY.sub(r"\1?…", _USER.sub("…@", text)) if "://" in text else text


def checked_argument(location: str) -> str:
    """Return a location from the command line, after making sure that it can be reached."""
    if (scheme := scheme_of(location)) == "file":
        return location.removeprefix("file://")
    if has_password(location):
        raise UsageError(f"{redacted(location)} holds a password. Give credentials through the environment instead.")
    if scheme is not None and scheme not in HTTP:
        filesystem(location)
    return location


@cache
def _filesystem(scheme: str, process: int) -> Any:
    """Each process has its own, because a connection cannot cross a fork."""
    import fsspec

    try:
        return fsspec.filesystem(scheme, use_listings_cache=False, skip_instance_cache=True)
    except ImportError as error:
        extra = 'the extra "s3". In mmprep\'s folder: pip install ".[s3]"'
        raise UsageError(f"{scheme}:// needs {extra if scheme.startswith('s3') else f'a package: {error}'}") from error
    except ValueError as error:
        raise UsageError(f"{scheme}:// is not a kind of storage that fsspec knows. Check the path.") from error


def filesystem(location: str) -> Any:
    return _filesystem(str(scheme_of(location)), os.getpid())


@contextmanager
def storage_errors(location: str) -> Iterator[None]:
    """Turn what a storage client raises into an `OSError` whose number says whether trying again may help."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        response = getattr(error.__cause__ or error, "response", None)
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None
        status = status or getattr(error, "status", None) or getattr(error, "code", None)
        name = type(error).__name__
        if isinstance(error, FileExistsError) or status in (409, 412):
            number = errno.EEXIST
        elif isinstance(error, FileNotFoundError) or status in (404, 410):
            number = errno.ENOENT
        elif isinstance(status, int) and (status >= 500 or status in (408, 429)):
            number = errno.EAGAIN
        elif isinstance(error, PermissionError) or status in (401, 403) or "Credentials" in name:
            number = errno.EACCES
        elif isinstance(error, TimeoutError):
            number = errno.ETIMEDOUT
        elif isinstance(error, OSError) and error.errno in errno.errorcode:
            number = error.errno or errno.EIO
        else:
            number = errno.ECONNRESET if _DROPPED.search(name) else errno.EINVAL
        # The client's own text may quote a signed request, so it is left out.
        detail = f" (HTTP {status})" if isinstance(status, int) else "" if isinstance(error, OSError) else f" ({name})"
        raise OSError(number, os.strerror(number) + detail, redacted(location)) from None


def describe_object(location: str) -> tuple[int, str]:
    """Return an object's size, and its ETag or whatever else changes with its content."""
    with storage_errors(location):
        about = filesystem(location).info(location)
        if about["type"] != "file":
            raise FileNotFoundError(location)
    keys = ("ETag", "etag", "generation", "mtime", "LastModified", "created")
    return about["size"], str(next((about[key] for key in keys if about.get(key)), ""))


def read_range(location: str, start: int, size: int) -> bytes:
    with storage_errors(location):
        return filesystem(location).cat_file(location, start=start, end=start + size) if size else b""


class _RangeReader(io.RawIOBase):
    """A remote file that reads little after a seek, and more and more while reading goes straight on.

    fsspec's own file measured worse against an S3 server. s3fs asks for an object's details on each open, which
    doubles the requests for a small file. And no one block size suits both uses: with 64 KiB, reading a 12 MiB video
    through takes 97 requests in place of 7; with 1 MiB, hashing and probing it fetches 15 MiB in place of 2. fsspec's
    "adaptive" cache made still more requests.
    """

    def __init__(self, location: str, size: int) -> None:
        self._location, self._size, self._position = location, size, 0
        self._start, self._block, self._ahead = 0, b"", _FIRST_READ

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, target: Any) -> int:
        if self._position >= self._size:
            return 0
        end = self._start + len(self._block)
        if not self._start <= self._position < end:
            self._ahead = min(2 * self._ahead, _LARGEST_READ) if self._position == end else _FIRST_READ
            size = min(max(self._ahead, len(target)), self._size - self._position)
            self._start, self._block = self._position, read_range(self._location, self._position, size)
        piece = memoryview(self._block)[self._position - self._start :][: len(target)]
        target[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)


def open_location(location: str, size: int | None = None) -> IO[bytes]:
    if is_local(location):
        return open(location, "rb")
    if scheme_of(location) in HTTP:
        raise FileNotFoundError(errno.ENOENT, "http(s) is read only for media, in a build", redacted(location))
    return io.BufferedReader(_RangeReader(location, describe_object(location)[0] if size is None else size))


def storable(path: str) -> str:
    """A file's name need not be UTF-8, and stored text must."""
    return path.encode(errors="replace").decode()
