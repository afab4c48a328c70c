"""Checking every stored byte, and the index against the shards."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from mmprep.common.arrays import windows
from mmprep.common.hashing import file_checksum
from mmprep.dataset.folder import CURRENT, Folder, stated_checksum
from mmprep.dataset.shards import note_damage
from mmprep.dataset.upgrade import open_catalog
from mmprep.dataset.version import Version, load_version, read_version_file, version_files
from mmprep.errors import DatasetError, UnknownName
from mmprep.executors.base import usable_cores
from mmprep.pipeline.work.cache import WorkCache
from mmprep.verify.index_checks import index_faults

_FEWEST_THREADS, _MOST_THREADS = 8, 32  # Reading and hashing leave the interpreter free, and storage is often far.
_FILES_QUEUED = 4096


@dataclass
class Verified:
    files: int = 0
    bytes: int = 0
    damaged: dict[str, str] = field(default_factory=dict)  # file → what is wrong
    # Where only earlier versions need the damaged files: those versions. No build fixes them.
    damaged_earlier: list[str] = field(default_factory=list)


def verify(folder: Folder, advance: Callable[[int], None]) -> Verified:
    """Check the files of every kept version, and the work files. Note the damage, for the next build to fix."""
    result, versions = Verified(), {}
    if not folder.exists(CURRENT):
        load_version(folder)
    for name in (names := [*version_files(folder), CURRENT]):
        try:
            versions[name] = read_version_file(folder, name)
        except UnknownName:
            raise
        except DatasetError:
            result.damaged[name] = "is damaged: its checksum is wrong"
    current = versions.get(CURRENT)
    if current is not None and not folder.exists(current.name):
        result.damaged[current.name] = "is missing"
    work = {name: stated_checksum(name) for name in WorkCache(folder, read_only=True).all_files()}
    files = {name: _files_of(folder, version) for name, version in versions.items()}
    listed = {name: checksum for own in files.values() for name, checksum in own.items()}
    expected = {name: value for name, value in work.items() if value} | listed
    with _threads() as threads:
        for name, found in _checksums(folder, list(expected), threads):
            if found is not None:
                checksum, size = found
                result.files, result.bytes = result.files + 1, result.bytes + size
                advance(1)
                if checksum != expected[name]:
                    result.damaged[name] = "is damaged: its checksum is wrong"
            elif name in listed:  # A build may be running, and tidying its work files.
                result.damaged[name] = "is missing"
        if current is not None and not result.damaged.keys() & files[CURRENT].keys():
            result.damaged |= dict(index_faults(open_catalog(folder, current), threads))
    needed = {name: {name, *own} for name, own in files.items()}
    if current is not None and not result.damaged.keys() & {current.name, *files[CURRENT], *work}:
        result.damaged_earlier = [name for name in names if result.damaged.keys() & needed.get(name, {name})]
    with suppress(OSError):  # A dataset may be read-only.
        note_damage(folder, list(result.damaged))
    return result


def _files_of(folder: Folder, version: Version) -> dict[str, str | None]:
    """Return the checksum of each of a version's files. If their list is damaged, it is the only one that is known."""
    if (name := version.tables.get("files")) and not folder.is_intact(name):
        return {name: stated_checksum(name)}
    return {name: info.checksum for name, info in open_catalog(folder, version).files.items()}


@contextmanager
def _threads() -> Iterator[Executor]:
    """Yield a pool that drops its queue on an error or on Ctrl-C."""
    threads = ThreadPoolExecutor(min(max(usable_cores(), _FEWEST_THREADS), _MOST_THREADS))
    try:
        yield threads
    finally:
        threads.shutdown(cancel_futures=True)


def _checksums(folder: Folder, names: list[str], threads: Executor) -> Iterator[tuple[str, tuple[str, int] | None]]:
    """Yield each file's name with its checksum and its size, or with None if it is missing."""
    for window in windows(len(names), _FILES_QUEUED):
        yield from zip(names[window], threads.map(partial(_checksum_and_size, folder), names[window]), strict=True)


def _checksum_and_size(folder: Folder, name: str) -> tuple[str, int] | None:
    try:
        with folder.open(name, cached=False) as file:
            return file_checksum(file), file.tell()
    except FileNotFoundError:
        return None
