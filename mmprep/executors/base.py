"""An executor runs jobs on workers that may hang or die."""

import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, TypeVar

from mmprep.errors import BuildError
from mmprep.executors.waiting import seconds_since_waiting

_FAILED_STARTS = 10  # in a row, for each worker
_CGROUPS = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Job:
    """A job is `function(*arguments)`, to be run by a worker. `label` stays with the caller."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    timeout_seconds: float | None = None
    label: Any = None


@dataclass(frozen=True)
class Lost:
    """This stands for the result of a job whose worker did not answer. The worker has been replaced."""

    how: Literal["timeout", "crash"]
    detail: str


class Worker(ABC):
    """A process that runs one job at a time. Its first answer only says that it has started."""

    ready = False
    job: Job | None = None
    deadline = math.inf
    modules: tuple[str, ...] = ()  # those of `Executor.require` that it has imported

    def give(self, job: Job) -> None:
        self.job = job
        self.send(job)
        self.deadline = time.monotonic() + (job.timeout_seconds or math.inf)

    def load(self, modules: tuple[str, ...]) -> None:
        """Have it import these. Until it answers, it counts as starting again."""
        self.ready, self.modules = False, modules
        self.send(Job(import_modules, (modules,)))

    @abstractmethod
    def send(self, job: Job) -> None: ...

    @abstractmethod
    def receive(self) -> tuple[Any, Exception | None] | Lost: ...

    @abstractmethod
    def stop(self) -> None: ...


W = TypeVar("W", bound=Worker)


class Executor(ABC, Generic[W]):
    """Workers start when there is work for them, and a job's clock runs only once its worker is ready."""

    is_distributed: ClassVar[bool]
    _start_fix: ClassVar[str]  # what to do about workers that cannot start
    threads = 1  # the cores that each worker may use

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self._running: list[W] = []
        self._failed_starts = 0
        self._modules: tuple[str, ...] = ()
        self._for_encoders: dict[bool, Executor[W]] = {}

    @abstractmethod
    def _new_worker(self) -> W: ...

    @abstractmethod
    def _wait(self, seconds: float) -> list[W]:
        """Return the workers that have answered or died, after waiting at most `seconds` for the first."""

    @abstractmethod
    def on_every_node(self, function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
        """Run `function` once on each machine that workers may run on, apart from this process. Return its results."""

    @abstractmethod
    def _with_whole_devices(self, *, takes_gpus: bool) -> "Executor[W]":
        """Return an executor with a worker for each GPU; or if there is none to take, one for each machine."""

    def for_encoders(self, device: str) -> "Executor[W]":
        """Return the executor whose workers hold a neural encoder each. It is closed with this one."""
        if (takes_gpus := device in ("auto", "cuda")) not in self._for_encoders:
            self._for_encoders[takes_gpus] = self._with_whole_devices(takes_gpus=takes_gpus)
        return self._for_encoders[takes_gpus]

    def start(self, count: int) -> None:
        while len(self._running) < min(count, self.workers):
            self._running.append(self._new_worker())

    def require(self, modules: Iterable[str]) -> None:
        """Have each worker import these before its next job, so that no job's time limit pays for them."""
        self._modules = tuple(dict.fromkeys([*self._modules, *modules]))

    def run(self, jobs: Iterable[Job]) -> Iterator[tuple[Job, Any]]:
        """Yield each job with its result or `Lost`, as they finish. An exception in a job is raised here.

        `jobs` is read only as workers come free, so the work in flight is bounded.
        """
        pending = iter(jobs)
        waiting: list[Job] = []
        finished: list[tuple[Job, Any]] = []
        while True:
            # Free workers get their next job before the caller spends time on results.
            busy = self._busy()
            while len(waiting) + busy < self.workers and (job := next(pending, None)) is not None:
                waiting.append(job)
            self.start(busy + len(waiting))
            for worker in self._running:
                if waiting and worker.ready and worker.job is None:
                    if worker.modules == self._modules:
                        worker.give(waiting.pop(0))
                    else:
                        worker.load(self._modules)
            yield from finished
            if not waiting and not self._busy():
                return
            finished = self._collect()

    def on_every_worker(self, function: Callable[[], None]) -> None:
        """Run `function` once on each running worker."""
        for worker in self._running:
            if worker.ready:
                worker.give(Job(function, ()))
        while self._busy():
            self._collect()

    def drop_jobs(self) -> None:
        """Stop the workers that are still on the jobs of a run that an exception has ended."""
        for worker in [worker for worker in self._running if worker.job is not None]:
            self._remove(worker)

    def close(self) -> None:
        """Stop every worker at once."""
        while self._running:
            self._remove(self._running[0])
        while self._for_encoders:
            self._for_encoders.popitem()[1].close()

    def _busy(self) -> int:
        return sum(worker.job is not None for worker in self._running)

    def _collect(self) -> list[tuple[Job, Any]]:
        answered = set(self._wait(max(min(worker.deadline for worker in self._running) - time.monotonic(), 0)))
        finished, now = [], time.monotonic()
        for worker in list(self._running):
            job = worker.job
            if worker in answered:
                result = self._receive(worker)
            elif job is not None and now > worker.deadline and not self._is_excused(worker, job):
                self._remove(worker)
                result = Lost("timeout", f"{job.timeout_seconds:.0f} s")
            else:
                continue
            if job is not None:
                finished.append((job, result))
        return finished

    def _is_excused(self, worker: W, job: Job) -> bool:
        """Start a late job's clock again from the last time that anything had to wait, and say whether time is left."""
        ages = [seconds_since_waiting(), *self.on_every_node(seconds_since_waiting).values()]
        left = (job.timeout_seconds or 0) - min(age for age in ages if age is not None)
        worker.deadline = time.monotonic() + left
        return left > 0

    def _receive(self, worker: W) -> Any:
        if isinstance(answer := worker.receive(), Lost):
            self._remove(worker)
            self._failed_starts += not worker.ready
            if self._failed_starts >= _FAILED_STARTS * self.workers:
                raise BuildError(f"Workers end while they start ({answer.detail}). {self._start_fix}")
            return answer
        worker.ready, worker.job, worker.deadline, self._failed_starts = True, None, math.inf, 0
        result, error = answer
        if error is not None:
            raise error
        return result

    def _remove(self, worker: W) -> None:
        self._running.remove(worker)
        worker.stop()


def usable_cores() -> int:
    """Return the cores that this process may use: its affinity, lowered to a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limit = _cgroup_numbers("cpu.max") or _cgroup_numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return max(1, min(cores, math.ceil(limit[0] / limit[1]))) if limit else cores


def usable_memory() -> int:
    """Return the bytes of memory that this machine has, lowered to a container's limit."""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(_cgroup_numbers("memory.max") or _cgroup_numbers("memory/memory.limit_in_bytes"))])


def _cgroup_numbers(*names: str) -> list[int]:
    """Return the numbers in some files of cgroup v2 or v1. With no limit they hold "max" or -1, and give none."""
    try:
        numbers = [int(word) for name in names for word in (_CGROUPS / name).read_bytes().split()]
    except (OSError, ValueError):
        return []
    return numbers if all(number > 0 for number in numbers) else []


def import_modules(modules: Iterable[str]) -> None:
    for module in modules:
        import_module(module)


def fill_standard_descriptors() -> None:
    """Open /dev/null on each of the descriptors 0 to 2 that is closed, as some daemons and schedulers leave them.

    A new file or pipe gets the lowest free descriptor. On one of these, a library's messages would be written into
    it, and a worker would lose it to its own standard streams.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
