"""Each media root that is a zip or a tar is listed once, and its index is kept for later builds."""

from collections.abc import Iterable

from msgspec.structs import replace

from mmprep.common.hashing import key_of
from mmprep.dataset.folder import Folder
from mmprep.dataset.tables import write_table
from mmprep.io.containers.archives.index import index_table
from mmprep.io.containers.archives.opening import archive_at, archive_holding
from mmprep.io.locations import path_bytes
from mmprep.io.types import Archive
from mmprep.pipeline.work.cache import Namespace
from mmprep.pipeline.work.context import ALGORITHMS, CachedJob, Context, run_cached


class ArchiveRoots:
    """This knows the archives among the roots that it was given so far."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._roots: set[str] = set()
        self.by_location: dict[str, Archive] = {}

    def add(self, roots: Iterable[str]) -> None:
        new_roots = set(roots) - self._roots
        self._roots |= new_roots
        new_archives = {found for root in new_roots if (found := archive_holding(root))} - self.by_location.keys()
        if not new_archives:
            return
        archives = [archive_at(location) for location in sorted(new_archives)]
        names = run_cached(self._context, Namespace.ARCHIVES, map(_listing_job, archives))
        for archive, name in zip(archives, names, strict=True):
            self.by_location[archive.location] = replace(archive, index=path_bytes(self._context.folder.path(name)))


def _listing_job(archive: Archive) -> CachedJob:
    return CachedJob(key_of(ALGORITHMS["probe"], archive.signature), _write_index, lambda: (archive,))


# What follows runs in a worker.


def _write_index(folder: Folder, prefix: str, archive: Archive) -> str:
    return write_table(folder, prefix, index_table(archive))
