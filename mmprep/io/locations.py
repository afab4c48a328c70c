"""Local paths, object storage through fsspec, and http(s): one way to name, open and describe a file."""

import errno
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from mmprep.errors import MmprepError, RowError, UsageError
from mmprep.io.secrets import has_password, redacted

# A manifest may name media in these, and in any scheme that the command line uses. fsspec knows others (ssh, ftp,
# chained caches), which a stranger's manifest must not reach.
OBJECT_STORES = frozenset({"s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "oss", "oci"})
HTTP = ("http", "https")
CONCURRENT_REQUESTS = 32  # of one process

_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+.:-]*)://")
_AZURE_ACCOUNT = re.compile(r"(?:abfss?|az)://[^/@]+@(?P<host>(?P<account>[a-z0-9]+)(?:\.[^/]*)?)(?:/|$)", re.I)
# These two match the names of the clients' exception classes.
_DROPPED = re.compile(
    "Connect|Timeout|Payload|Incomplete|Disconnect|Streaming|HTTPClient|Throttl|Proxy|ServiceRe(quest|sponse)"
)
_REFUSED = re.compile("Credential|Authentication")
# Of these details of an object, the first that its client gives counts. The hub gives `blob_id` or `xet_hash`.
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "xet_hash", "mtime", "LastModified", "created")
_FIRST_READ, _LARGEST_READ = 1 << 16, 1 << 23


def scheme_of(location: str) -> str | None:
    return found[1].lower() if (found := _SCHEME.match(location)) else None


def is_local(location: str) -> bool:
    return scheme_of(location) is None


def is_s3(location: str) -> bool:
    return scheme_of(location) in ("s3", "s3a")


def absolute(location: str) -> str:
    return os.path.abspath(location) if is_local(location) else location.rstrip("/")


def parent_of(location: str) -> str:
    return os.path.dirname(absolute(location))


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
def _filesystem(scheme: str, account: str | None, process: int) -> Any:
    """Each process has its own, because a connection cannot cross a fork."""
    import fsspec

    options: dict[str, Any] = {} if account is None else {"account_name": account}
    if is_s3(f"{scheme}://"):  # Its client would keep to ten connections.
        configured = fsspec.config.conf.get("s3", {}) | fsspec.config.conf.get("s3a", {})
        options["config_kwargs"] = {"max_pool_connections": CONCURRENT_REQUESTS} | configured.get("config_kwargs", {})
    try:
        fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        extra = 'the extra "s3". In mmprep\'s folder: pip install ".[s3]"'
        raise UsageError(f"{scheme}:// needs {extra if scheme.startswith('s3') else f'a package: {error}'}") from error
    except ValueError as error:
        raise UsageError(f"{scheme}:// is not a kind of storage that fsspec knows. Check the path.") from error
    if scheme == "hf":
        from mmprep.io.hub_files import HubFiles

        return HubFiles(use_listings_cache=False, skip_instance_cache=True)
    try:
        return fsspec.filesystem(scheme, use_listings_cache=False, skip_instance_cache=True, **options)
    except (ImportError, ValueError) as error:  # Its text may quote a credential, so it is left out.
        raise UsageError(
            f"The client for {scheme}:// cannot start ({type(error).__name__}). "
            "Check its installation, and the account and the credentials in its environment variables."
        ) from None


def filesystem(location: str) -> Any:
    """Return the fsspec client for a remote location, and for the Azure account that it names, if it names one."""
    named = _AZURE_ACCOUNT.match(location)
    account = None if named is None else named["account"].lower()
    storage = _filesystem(str(scheme_of(location)), account, os.getpid())
    # adlfs lets a connection string overrule the account, and would read a container of the same name from that one.
    connected = getattr(getattr(storage, "service_client", None), "account_name", None) or account
    if account is not None and connected != account:
        raise UsageError(
            f"{redacted(location)} is in the account {account}, and AZURE_STORAGE_CONNECTION_STRING is for "
            f"{connected}. Unset that variable, or correct the URL."
        )
    return storage


def listed_location(origin: str, path: str) -> str:
    """Return the location of a path that the client gave when it listed or globbed `origin`.

    The client leaves out the scheme, and Azure's the account too: it lists abfss://box@me.dfs.core.windows.net/a
    as box/a/1.jsonl.
    """
    named = _AZURE_ACCOUNT.match(origin)
    if named is None:
        return f"{scheme_of(origin)}://{path}"
    container, slash, rest = path.partition("/")
    return f"{scheme_of(origin)}://{container}@{named['host']}{slash}{rest}"


@contextmanager
def storage_errors(location: str) -> Iterator[None]:
    """Turn what a storage client raises into an `OSError` whose number says whether trying again may help.

    mmprep's own errors pass unchanged, and so does a bug, which must stop the run.
    """
    try:
        yield
    except (MmprepError, RowError):
        raise
    except Exception as caught:
        error = _unwrapped(caught)
        if _is_bug(error):
            raise
        status = _http_status(error)
        number, name = _error_number(error, status), type(error).__name__
        # The client's own text may quote a signed request, so it is left out.
        detail = f" (HTTP {status})" if status else "" if isinstance(error, OSError) else f" ({name})"
        raise OSError(number, os.strerror(number) + detail, redacted(location)) from None


def _unwrapped(error: BaseException) -> BaseException:
    """adlfs raises a `RuntimeError` from the real error when a write or a removal fails."""
    return error.__cause__ if type(error) is RuntimeError and error.__cause__ is not None else error


def _is_bug(error: BaseException) -> bool:
    """A client tells of a fault by a class of its own, an `OSError` or, for a bad name, a `ValueError`."""
    return type(error).__module__ == "builtins" and not isinstance(error, OSError | ValueError | EOFError)


def _http_status(error: BaseException) -> int | None:
    """Return the status of the answer behind an error, which each client keeps in a place of its own."""
    for each in (error, error.__cause__):
        response = getattr(each, "response", None)
        candidates = (
            response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None,  # S3
            getattr(each, "status_code", None),  # Azure
            getattr(response, "status_code", None),  # the Hugging Face hub
            getattr(each, "status", None) or getattr(each, "code", None),  # aiohttp, our own http(s), and gcsfs
        )
        for status in candidates:
            if isinstance(status, int) and status >= 300:
                return int(status)
    is_gcsfs_refusal = type(error) is OSError and str(error).startswith("Forbidden")  # It keeps only this word.
    return 403 if is_gcsfs_refusal else None


def _error_number(error: BaseException, status: int | None) -> int:
    name = type(error).__name__
    if isinstance(error, FileExistsError) or status in (409, 412):
        return errno.EEXIST
    if status == 501:
        return errno.EOPNOTSUPP
    if status is not None and (status >= 500 or status in (408, 429)):
        return errno.EAGAIN
    if isinstance(error, FileNotFoundError) or status in (404, 410):
        return errno.ENOENT
    if isinstance(error, PermissionError) or status in (401, 403) or _REFUSED.search(name):
        return errno.EACCES
    if isinstance(error, TimeoutError):
        return errno.ETIMEDOUT
    if isinstance(error, OSError) and error.errno in errno.errorcode:
        return error.errno or errno.EIO
    return errno.ECONNRESET if _DROPPED.search(name) else errno.EINVAL


def describe_object(location: str) -> tuple[int, str]:
    """Return an object's size, and its ETag or whatever else changes with its content."""
    with storage_errors(location):
        about = filesystem(location).info(location)
        if about["type"] != "file":
            raise FileNotFoundError(location)
    return about["size"], object_version(about)


def describe_objects_in(folder: str) -> list[tuple[str, int, str]]:
    """Return the location, the size and the version of each object right under a prefix."""
    try:
        with storage_errors(folder):
            listed = filesystem(folder).ls(folder, detail=True)
    except FileNotFoundError:
        return []
    files = [(listed_location(folder, about["name"]), about) for about in listed if about["type"] == "file"]
    return [(location, about["size"], object_version(about)) for location, about in files if location != folder]


def object_version(about: dict[str, Any]) -> str:
    """Return whichever of a client's details of an object changes with its content."""
    return str(next((about[key] for key in _VERSION_KEYS if about.get(key)), ""))


def read_range(location: str, start: int, size: int) -> bytes:
    with storage_errors(location):
        data = filesystem(location).cat_file(location, start=start, end=start + size) if size else b""
    return data if len(data) <= size else data[start : start + size]  # A server may ignore the range, and send all.


def read_input_range(location: str, start: int, size: int) -> bytes:
    """Read from a file that will be read in many pieces. One on the hub is fetched whole, to spare its rate limit."""
    if scheme_of(location) != "hf":
        return read_range(location, start, size)
    with storage_errors(location):
        return os.pread(filesystem(location).local_copy(location).fileno(), size, start)


class SizedReader(io.RawIOBase):
    """This file of a known size keeps its own position. A subclass reads from there, in `readinto`."""

    def __init__(self, size: int) -> None:
        self._size, self._position = size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position


class _RangeReader(SizedReader):
    """A remote file that reads little after a seek, and more and more while reading goes straight on.

    fsspec's own file measured worse against an S3 server. s3fs asks for an object's details on each open, which
    doubles the requests for a small file. And no one block size suits both uses: with 64 KiB, reading a 12 MiB video
    through takes 97 requests in place of 7; with 1 MiB, hashing and probing it fetches 15 MiB in place of 2. fsspec's
    "adaptive" cache made still more requests.
    """

    def __init__(self, location: str, size: int) -> None:
        super().__init__(size)
        self._location = location
        self._start, self._block, self._ahead = 0, b"", _FIRST_READ

    def readinto(self, target: Any) -> int:
        if self._position >= self._size:
            return 0
        end = self._start + len(self._block)
        if not self._start <= self._position < end:
            self._ahead = min(2 * self._ahead, _LARGEST_READ) if self._position == end else _FIRST_READ
            size = min(max(self._ahead, len(target)), self._size - self._position)
            self._start, self._block = self._position, read_input_range(self._location, self._position, size)
        piece = memoryview(self._block)[self._position - self._start :][: len(target)]
        target[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)


def open_location(location: str, size: int | None = None) -> io.BufferedReader:
    if is_local(location):
        return open(location, "rb")
    if scheme_of(location) in HTTP:
        raise FileNotFoundError(errno.ENOENT, "http(s) is read only for media, in a build", redacted(location))
    size = describe_object(location)[0] if size is None else size
    return io.BufferedReader(_RangeReader(location, size))


def path_bytes(path: str) -> bytes:
    """Return a path in a form that can be stored and that `path_text` gives back, even if it is not UTF-8."""
    return path.encode(errors="surrogateescape")


def path_text(path: bytes) -> str:
    return path.decode(errors="surrogateescape")


def storable(path: str) -> str:
    """A file's name need not be UTF-8, and stored text must."""
    return path.encode(errors="replace").decode()
