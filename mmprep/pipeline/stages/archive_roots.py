"""Each media root that is a zip or a tar is listed once, and its index is kept for later builds."""

from collections.abc import Iterable

from msgspec.structs import replace

from mmprep.common.hashing import key_of
from mmprep.dataset.folder import Folder
from mmprep.dataset.tables import write_table
from mmprep.executors.base import Job
from mmprep.executors.supervision import run_or_stop
from mmprep.io.containers.archives.index import index_table
from mmprep.io.containers.archives.opening import archive_at, archive_holding
from mmprep.io.locations import path_bytes
from mmprep.io.types import Archive
from mmprep.pipeline.work.cache import Memo
from mmprep.pipeline.work.context import ALGORITHMS, Context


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
        folder, jobs = self._context.folder, []
        memo = Memo(folder, "archives")
        for archive in map(archive_at, sorted(new_archives)):
            key = key_of(ALGORITHMS["probe"], archive.stamp)
            if name := memo.get(key):
                self._keep(archive, name)
            else:
                jobs.append(Job(_write_index, (folder, memo.prefix(key), archive), label=archive))
        for job, name in run_or_stop(self._context.executor, jobs):
            self._keep(job.label, name)

    def _keep(self, archive: Archive, name: str) -> None:
        self._context.used_files.add(name)
        self.by_location[archive.location] = replace(archive, index=path_bytes(self._context.folder.path(name)))


# What follows runs in a worker.


def _write_index(folder: Folder, prefix: str, archive: Archive) -> str:
    return write_table(folder, prefix, index_table(archive))
