"""When a worker is lost, its batch is run again item by item, to find the one at fault."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from mmprep.errors import BuildError
from mmprep.executors.base import Executor, Job, Lost

T = TypeVar("T")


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
