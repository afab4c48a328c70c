"""The stages of a build share its context, and these two ways of giving work to its workers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from mmprep.codes import Reason
from mmprep.dataset.erased import Erased
from mmprep.dataset.folder import Folder
from mmprep.errors import RowError
from mmprep.executors.base import Executor, Job, Lost
from mmprep.executors.supervision import run_items, run_or_stop
from mmprep.io import secrets
from mmprep.io.retry import retry_wait_seconds
from mmprep.pipeline.work.cache import Namespace, WorkCache

if TYPE_CHECKING:
    from mmprep.common.reporter import Reporter
    from mmprep.config.recipe import Recipe
    from mmprep.encoders.source import EncoderSource
    from mmprep.models.base import Family
    from mmprep.tasks.base import Task

# Raise a number when that stage's results change, so that the next build redoes it.
# The number of "decode" is part of every stored item's key: raising it decodes every user's media again.
ALGORITHMS = {
    "read": 9,
    "probe": 4,
    "scan": 1,  # of a video, for its cuts
    "plan": 8,
    "decode": 2,
    "encode": 1,  # of an encoder's trial
    "tokenize": 7,
    "bucket": 2,
    "near copies": 1,
    "pack": 4,
    "trial": 3,  # of the checkpoint's processor
    "export": 1,  # of its tokenizer
}


@dataclass
class WorkDone:
    """These count what this run did, and what it found done already."""

    rows_read: int = 0
    files_probed: int = 0
    media_decoded: int = 0
    media_reused: int = 0
    encoded: dict[str, int] = field(default_factory=dict)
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
    erased: Erased = field(default_factory=Erased)
    encoders: dict[str, EncoderSource] = field(default_factory=dict)  # by role
    done: WorkDone = field(default_factory=WorkDone)

    @property
    def folder(self) -> Folder:
        return self.cache.folder

    @cached_property
    def url_key(self) -> bytes | None:
        """This seals the queries of rows' URLs in the work files. Where none is fetched, they are left out."""
        return secrets.url_key() if self.allow_http else None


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


T = TypeVar("T")

_BATCH_SECONDS = 0.1
_BASE_TIMEOUT_SECONDS = 60
_SLOWDOWN = 50  # How much slower than expected honest work may be: a busy machine, a slow mount, a heavy codec.


def run_on_files(
    context: Context,
    function: Callable[..., list[Any]],
    shared: Any,
    items: Iterable[T],
    cost_seconds: Callable[[T], float],
    *,
    batch_seconds: float = _BATCH_SECONDS,
) -> Iterator[tuple[T, Any]]:
    """Yield each item with its result, which is a `RowError` where it hung or kept killing its worker.

    Items run in batches, with time limits, so that a file which hangs or crashes costs only itself.
    """
    settings = context.recipe.decode

    def timeout_seconds(batch: list[T]) -> float:
        default = _BASE_TIMEOUT_SECONDS + retry_wait_seconds(settings) + _SLOWDOWN * sum(map(cost_seconds, batch))
        fetching = context.allow_http * (settings.retries + 1) * settings.http_timeout_seconds
        return settings.timeout_seconds or default + fetching

    def batches() -> Iterator[list[T]]:
        batch: list[T] = []
        cost = 0.0
        for item in items:
            batch.append(item)
            cost += cost_seconds(item)
            if cost >= batch_seconds:
                yield batch
                batch, cost = [], 0.0
        if batch:
            yield batch

    for item, result in run_items(
        context.executor,
        partial(_unsealing, context.url_key, function),
        shared,
        batches(),
        timeout_seconds=timeout_seconds,
        retries=max(settings.retries, 1),
    ):
        yield item, _as_reject(result) if isinstance(result, Lost) else result


def _unsealing(url_key: bytes | None, function: Callable[..., list[Any]], *arguments: Any) -> list[Any]:
    secrets.unseal_with(url_key)
    return function(*arguments)


def _as_reject(lost: Lost) -> RowError:
    if lost.how == "timeout":
        return RowError(
            Reason.DECODE_TIMEOUT,
            f"no answer within {lost.detail}. "
            "The next build tries again; check the file, or raise decode.timeout_seconds.",
        )
    return RowError(
        Reason.DECODE_CRASH,
        f"the worker died each time it read this file ({lost.detail}). "
        "The next build tries again; replace the file, or lower --workers if memory is short.",
    )
