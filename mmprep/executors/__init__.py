"""Running tasks on workers that may hang or die."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, Protocol


@dataclass(frozen=True)
class Task:
    """`function(*arguments)`, to be run by a worker. `label` stays with the caller."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    timeout_seconds: float | None = None
    label: Any = None


@dataclass(frozen=True)
class Lost:
    """Stands for the result of a task whose worker did not answer. The worker has been replaced."""

    how: Literal["timeout", "crash"]
    detail: str


class Executor(Protocol):
    is_distributed: bool

    @property
    def workers(self) -> int: ...

    def run(self, tasks: Iterable[Task]) -> Iterator[tuple[Task, Any]]:
        """Yield each task with its result or `Lost`, as they finish. An exception in a task is raised here.

        `tasks` is read only as workers come free, so the work in flight is bounded.
        """

    def on_every_worker(self, function: Callable[[], None]) -> None:
        """Run `function` once on each running worker."""

    def on_every_node(self, function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
        """Run `function` once on each machine that workers may run on, apart from this process. Return its results."""

    def close(self) -> None:
        """Stop every worker at once."""


def usable_cores() -> int:
    """Return the cores that this process may use: its affinity, lowered to a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        with open("/sys/fs/cgroup/cpu.max") as file:
            quota, period = file.read().split()
        return max(1, min(cores, -(-int(quota) // int(period))))
    except (OSError, ValueError):
        return cores
