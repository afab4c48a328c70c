"""Work on media files runs in batches, with time limits, so that a file which hangs or crashes costs only itself."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.executors.base import Lost
from mmprep.executors.supervision import run_items
from mmprep.io.retry import retry_wait_seconds
from mmprep.pipeline.work.context import Context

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
) -> Iterator[tuple[T, Any]]:
    """Yield each item with its result, which is a `RowError` where it hung or kept killing its worker."""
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
            if cost >= _BATCH_SECONDS:
                yield batch
                batch, cost = [], 0.0
        if batch:
            yield batch

    for item, result in run_items(
        context.executor, function, shared, batches(), timeout_seconds=timeout_seconds, retries=max(settings.retries, 1)
    ):
        yield item, _as_reject(result) if isinstance(result, Lost) else result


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
