"""Supervised processes on this machine.

Each worker has a connection of its own. The usual pools share one queue and its lock, which a killed worker can take
with it, and cannot address every worker in turn, which sealing their shards needs.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Pipe, wait
from pathlib import Path
from typing import Any

from mmprep.errors import MmprepError
from mmprep.executors import Lost, Task

# One thread a worker. Telemetry stays off in whatever a worker imports.
WORKER_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_FAILED_STARTS = 5


def start_module(module: str, *arguments: str, **options: Any) -> "subprocess.Popen[bytes]":
    """Run one of our modules in a new interpreter that finds what this one finds, and nothing in the current folder."""
    home = str(Path(__file__).parent.parent.parent)
    search = [path for path in sys.path if path and (path == home or path != os.getcwd())]
    environment = os.environ | WORKER_ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(dict.fromkeys([*search, home]))}
    command = [sys.executable, "-P", "-m", module, *arguments]
    return subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, **options)


class _Worker:
    def __init__(self, preload: Sequence[str]) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            arguments = (str(theirs.fileno()), str(os.getpid()), *preload)
            self.process = start_module("mmprep.executors.worker", *arguments, pass_fds=[theirs.fileno()])
        self.ready = False
        self.task: Task | None = None
        self.deadline = float("inf")

    def give(self, task: Task) -> None:
        self.task = task
        with suppress(ConnectionError):  # It is dead, which reading from it will show.
            self.connection.send((task.function, task.arguments))
        self.deadline = time.monotonic() + (task.timeout_seconds or float("inf"))

    def stop(self) -> str:
        """Kill the process, and say how it ended."""
        self.process.kill()
        self.connection.close()
        try:
            code = self.process.wait(1)
        except subprocess.TimeoutExpired:  # It is stuck in the kernel, on a dead mount, and will never run again.
            return "stuck"
        return signal.Signals(-code).name if code < 0 else f"exit code {code}"


class LocalExecutor:
    """Workers start when there is work for them, and import `preload` before their first task's clock runs."""

    is_distributed = False

    def __init__(self, workers: int, *, preload: Sequence[str] = ()) -> None:
        self.workers = workers
        self._preload = preload
        self._running: list[_Worker] = []
        self._failed_starts = 0

    def start(self, count: int) -> None:
        while len(self._running) < min(count, self.workers):
            self._running.append(_Worker(self._preload))

    def run(self, tasks: Iterable[Task]) -> Iterator[tuple[Task, Any]]:
        pending = iter(tasks)
        waiting: list[Task] = []
        finished: list[tuple[Task, Any]] = []
        while True:
            # Free workers get their next task before the caller spends time on results.
            busy = sum(worker.task is not None for worker in self._running)
            while len(waiting) + busy < self.workers and (task := next(pending, None)) is not None:
                waiting.append(task)
            self.start(busy + len(waiting))
            for worker in self._running:
                if waiting and worker.ready and worker.task is None:
                    worker.give(waiting.pop(0))
            yield from finished
            if not waiting and all(worker.task is None for worker in self._running):
                return
            finished = self._collect()

    def _collect(self) -> list[tuple[Task, Any]]:
        soonest = min(worker.deadline for worker in self._running) - time.monotonic()
        readable = wait([worker.connection for worker in self._running], min(max(soonest, 0), 3600))
        finished = []
        for worker in list(self._running):
            task = worker.task
            if worker.connection in readable:
                result = self._receive(worker)
            elif task is not None and time.monotonic() > worker.deadline:
                self._remove(worker)
                result = Lost("timeout", f"{task.timeout_seconds:.0f} s")
            else:
                continue
            if task is not None:
                finished.append((task, result))
        return finished

    def _receive(self, worker: _Worker) -> Any:
        try:
            answer = worker.connection.recv()
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                worker.process.wait(1)
            ending = self._remove(worker)
            self._failed_starts += not worker.ready
            if self._failed_starts >= _FAILED_STARTS * self.workers:
                raise MmprepError(
                    f"Workers end while they start ({ending}). Check the installation and the memory."
                ) from None
            return Lost("crash", ending)
        worker.ready, worker.task, worker.deadline, self._failed_starts = True, None, float("inf"), 0
        result, error = answer or (None, None)
        if error is not None:
            raise error
        return result

    def _remove(self, worker: _Worker) -> str:
        self._running.remove(worker)
        return worker.stop()

    def on_every_worker(self, function: Callable[[], None]) -> None:
        for worker in self._running:
            if worker.ready:
                worker.give(Task(function, ()))
        while any(worker.task is not None for worker in self._running):
            self._collect()

    def on_every_node(self, function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
        return {}

    def close(self) -> None:
        for worker in self._running:
            worker.process.kill()
        while self._running:
            self._remove(self._running[0])
