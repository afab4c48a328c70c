"""When a worker is lost, its batch is run again in smaller pieces, to find the item at fault."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from mmprep.errors import BuildError
from mmprep.executors.base import Executor, Job, Lost

T = TypeVar("T")

_TRIES = 3  # of a job that cannot be split
_MOST_BLAMED = 8  # items, while no job at all has succeeded


def run_items(
    executor: Executor,
    function: Callable[..., list[Any]],
    shared: Any,
    batches: Iterable[list[T]],
    *,
    timeout_seconds: Callable[[list[T]], float],
    retries: int,
) -> Iterator[tuple[T, Any]]:
    """Yield each item with its result from `function(shared, batch)`, or with `Lost`.

    The items of a lost batch are run again one by one. An item whose worker dies gets `retries` more tries, since
    the worker may have been killed for a neighbour's memory. One that hangs gets none.
    """
    tries: Iterable[tuple[list[T], int]] = ((batch, 0) for batch in batches)
    while tries:
        jobs = (Job(function, (shared, batch), timeout_seconds(batch), (batch, done)) for batch, done in tries)
        again = []
        for job, results in executor.run(jobs):
            batch, done = job.label
            if not isinstance(results, Lost):
                yield from zip(batch, results, strict=True)
            elif len(batch) > 1:
                again += [([item], 0) for item in batch]
            elif results.how == "crash" and done < retries:
                again.append((batch, done + 1))
            else:
                yield batch[0], results
        tries = again


def run_bisecting(
    executor: Executor, jobs: Iterable[Job], halves: Callable[[Job], list[Job]]
) -> Iterator[tuple[Job, Any]]:
    """Yield each job with its result. A job that kills its worker, or runs out of memory, gives way to its `halves`.

    `halves` returns no jobs for a job of one item. Such a job is yielded with `Lost` once it has failed three times.
    Jobs must be safe to run again. Where nothing succeeds, the items are not at fault, and the build stops.
    """
    tries: Iterable[tuple[Job, int]] = ((job, 1) for job in jobs)
    waiting: list[tuple[Job, int]] = []
    has_succeeded, blamed = False, 0
    while tries:
        wrapped = (
            replace(job, function=_unless_out_of_memory, arguments=(job.function, *job.arguments), label=(job, number))
            for job, number in tries
        )
        for done, result in executor.run(wrapped):
            job, number = done.label
            if not isinstance(result, Lost):
                has_succeeded = True
                yield job, result
            elif smaller := halves(job):
                waiting += [(half, 1) for half in smaller]
            elif number < _TRIES:
                waiting.append((job, number + 1))
            elif has_succeeded or (blamed := blamed + 1) <= _MOST_BLAMED:
                yield job, result
            else:
                raise BuildError(f"Workers die on every row ({result.detail}). If memory is short, lower --workers.")
        # The newest go first, so that single items are reached before every other lost job is split.
        tries, waiting = waiting[-2 * executor.workers :], waiting[: -2 * executor.workers]


def _unless_out_of_memory(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except MemoryError:
        return Lost("crash", "out of memory")


def run_or_stop(executor: Executor, jobs: Iterable[Job]) -> Iterator[tuple[Job, Any]]:
    """Run jobs that no file can be blamed for. One that loses three workers stops the build."""
    for _ in range(3):
        again, ending = [], ""
        for job, result in executor.run(jobs):
            if isinstance(result, Lost):
                again.append(job)
                ending = result.detail
            else:
                yield job, result
        if not (jobs := again):
            return
    raise BuildError(f"A worker died three times on the same rows ({ending}). If memory is short, lower --workers.")
