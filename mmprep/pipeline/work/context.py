"""All the stages of one build share its context."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from mmprep.dataset.folder import Folder
from mmprep.executors.base import Executor, Job
from mmprep.executors.supervision import run_or_stop
from mmprep.pipeline.work.cache import Namespace, WorkCache

if TYPE_CHECKING:
    from mmprep.common.reporter import Reporter
    from mmprep.config.recipe import Recipe
    from mmprep.models.base import Family
    from mmprep.tasks.base import Task

# Raise a number when that stage's results change, so that the next build redoes it.
# The number of "decode" is part of every stored item's key: raising it decodes every user's media again.
ALGORITHMS = {"read": 7, "probe": 4, "plan": 6, "decode": 1, "tokenize": 6, "bucket": 2, "pack": 2, "trial": 2}


@dataclass
class WorkDone:
    """These count what this run did, and what it found done already."""

    rows_read: int = 0
    files_probed: int = 0
    media_decoded: int = 0
    media_reused: int = 0
    samples_tokenized: int = 0
    packs_written: int = 0
    packs_reused: int = 0


@dataclass
class Context:
    cache: WorkCache
    recipe: Recipe  # with every default filled in
    task: Task
    family: Family
    executor: Executor
    reporter: Reporter
    allow_http: bool
    done: WorkDone = field(default_factory=WorkDone)

    @property
    def folder(self) -> Folder:
        return self.cache.folder


class CachedJob(NamedTuple):
    """A worker runs `function(folder, prefix, *arguments())`, which writes one work file and returns its name."""

    key: bytes  # of everything that the file depends on
    function: Callable[..., str]
    arguments: Callable[[], tuple[Any, ...]]  # called only if the cache has no such file


def run_cached(
    context: Context, namespace: Namespace, jobs: Iterable[CachedJob], on_done: Callable[[int], None] = lambda _: None
) -> list[str]:
    """Return each job's work file. `on_done` is given the number of each job that had to run."""
    cached, names = context.cache.files_by_key(namespace), dict[int, str]()

    def missing() -> Iterator[Job]:
        for number, (key, function, arguments) in enumerate(jobs):
            if key in cached:
                names[number] = cached[key]
            else:
                yield Job(function, (context.folder, namespace.prefix(key), *arguments()), label=number)

    for job, name in run_or_stop(context.executor, missing()):
        names[job.label] = name
        on_done(job.label)
    context.cache.keep(names.values())
    return [names[number] for number in sorted(names)]
