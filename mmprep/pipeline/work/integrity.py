"""A work file is checked against its checksum before a build rests on it. Workers check large amounts."""

from mmprep.dataset.folder import Folder, stated_checksum
from mmprep.dataset.tables import is_intact
from mmprep.executors.base import Job
from mmprep.executors.supervision import run_or_stop
from mmprep.pipeline.work.cache import Memo
from mmprep.pipeline.work.context import Context

_JOB_BYTES = 1 << 28  # The driver reads less than this sooner than a worker starts.


def intact_among(context: Context, sizes: dict[str, int]) -> set[str]:
    """Return those of some files, given with their sizes, that match the checksum in their name."""
    if sum(sizes.values()) < _JOB_BYTES:
        return _intact(context.folder, list(sizes))
    batches: list[list[str]] = []
    room = 0
    for name, size in sizes.items():
        if room <= 0:
            batches.append([])
            room = _JOB_BYTES
        batches[-1].append(name)
        room -= size
    jobs = (Job(_intact, (context.folder, names)) for names in batches)
    return {name for _, names in run_or_stop(context.executor, jobs) for name in names}


def intact_work_files(context: Context, stage: str) -> list[str]:
    """Return a stage's work files, oldest first. A damaged one is deleted, and so gets made again."""
    entries = context.folder.entries(f"work/{stage}")
    sizes = {name: entry.size for name, entry in entries.items() if stated_checksum(name)}
    intact = intact_among(context, sizes)
    for name in sizes.keys() - intact:
        context.folder.delete(name)
    return [name for name in sizes if name in intact]


def open_memo(context: Context, stage: str) -> Memo:
    return Memo(context.folder, stage, intact=intact_work_files(context, stage))


def _intact(folder: Folder, names: list[str]) -> set[str]:
    return {name for name in names if is_intact(folder, name)}
