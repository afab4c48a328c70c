"""The Hugging Face hub limits the requests of each user. So each listing and each file is asked for once, and kept."""

import json
import os
import re
import shutil
import time
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, TypeVar

from filelock import FileLock
from huggingface_hub import HfFileSystem

from mmprep.common.hashing import key_of
from mmprep.errors import BuildError
from mmprep.executors.waiting import off_the_clock
from mmprep.io.copies import LocalCopies, user_cache

T = TypeVar("T")

_MOST_WAIT_SECONDS = 3600  # for one request. The hub counts in windows of five minutes.
_AT_A_COMMIT = re.compile(r"@[0-9a-f]{40}(/|$)")
_RESET = re.compile(r"\bt=(\d+)")  # in the header RateLimit
_DETAILS = ("name", "type", "size", "blob_id", "xet_hash")


def patiently(request: Callable[[], T]) -> T:
    """Return the hub's answer, after waiting as long as its rate limit asks. The client itself waits only at times."""
    waited = 0
    with off_the_clock():
        while True:
            try:
                return request()
            except Exception as error:
                response: Any = getattr(error, "response", None)
                if getattr(response, "status_code", None) != 429:
                    raise
            seconds = 1 + _seconds_to_wait(response.headers)
            if (waited := waited + seconds) > _MOST_WAIT_SECONDS:
                raise BuildError(
                    "The hub's rate limit has held for an hour. Log in with `hf auth login`, which raises it, and run "
                    "this again; finished work is kept."
                )
            time.sleep(seconds)


def _seconds_to_wait(headers: Mapping[str, str]) -> int:
    if reset := _RESET.search(headers.get("RateLimit", "")):
        return int(reset[1])
    retry_after = headers.get("Retry-After", "")
    return int(retry_after) if retry_after.isdigit() else 30


class HubFiles(HfFileSystem):
    """What lies at a commit never changes, so its copies serve every process and every later build of this machine."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._copies = LocalCopies(os.fsencode(user_cache() / "hub"), max_bytes=256 << 30, disk_share=0.5)
        self._listing = lru_cache(256)(self._read_listing)
        self._held_copy = lru_cache(4)(self._open_copy)  # An open copy outlasts its eviction.

    def ls(self, path: str, detail: bool = True, **options: Any) -> Any:  # type: ignore[override]
        if not _AT_A_COMMIT.search(path):
            return patiently(lambda: HfFileSystem.ls(self, path, detail, **options))
        listing = self._listing(self._strip_protocol(path))
        return list(listing.values() if detail else listing)

    def info(self, path: str, **options: Any) -> dict[str, Any]:  # type: ignore[override]
        path = self._strip_protocol(path)
        if not _AT_A_COMMIT.search(parent := path.rpartition("/")[0]):
            return patiently(lambda: HfFileSystem.info(self, path, **options))
        if path not in (listing := self._listing(parent)):
            raise FileNotFoundError(path)
        return listing[path]

    def find(self, path: str, *arguments: Any, **options: Any) -> Any:
        return patiently(lambda: HfFileSystem.find(self, path, *arguments, **options))

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **options: Any) -> bytes:
        """By default the client would fetch 5 MiB for each read."""
        return patiently(lambda: HfFileSystem.cat_file(self, path, start, end, cache_type="none", **options))

    def local_copy(self, path: str) -> IO[bytes]:
        about = self.info(path)
        return self._held_copy(path, about.get("blob_id") or about.get("xet_hash") or path, about["size"])

    def _read_listing(self, folder: str) -> dict[str, dict[str, Any]]:
        def fetch(target: IO[bytes]) -> None:
            listed: Any = HfFileSystem.ls(self, folder, detail=True)
            target.write(json.dumps([{key: each.get(key) for key in _DETAILS} for each in listed]).encode())

        with self._once(key_of(self.endpoint, folder), fetch) as file:
            return {each["name"]: each for each in json.load(file)}

    def _open_copy(self, path: str, version: str, size: int) -> IO[bytes]:
        """Open a copy of the file whose content has this hash."""

        def fetch(target: IO[bytes]) -> None:
            with self.open(path, "rb", block_size=0) as stream:
                shutil.copyfileobj(stream, target, 1 << 22)
            if target.tell() != size:
                raise ConnectionResetError(path)

        return self._once(key_of(self.endpoint, version, size), fetch)

    def _once(self, key: bytes, fetch: Callable[[IO[bytes]], None]) -> IO[bytes]:
        """Of the processes that want one copy, one fetches it and the others wait."""
        lock = Path(os.fsdecode(self._copies.folder), "locks", key.hex()[:3])
        lock.parent.mkdir(parents=True, exist_ok=True)
        with off_the_clock(), FileLock(lock, is_singleton=True):
            return patiently(lambda: self._copies.open_or_fetch(key, fetch))
