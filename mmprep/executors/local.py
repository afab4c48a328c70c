"""Supervised processes on this machine.

Each worker has a connection of its own. The usual pools share one queue and its lock, which a killed worker can take
with it, and cannot address every worker in turn, which sealing their shards needs.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Pipe, wait
from pathlib import Path
from typing import Any

from mmprep.executors.base import Executor, Job, Lost, Worker

# One thread a worker. Telemetry stays off in whatever a worker imports.
WORKER_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "FASTOKENS_BPE_THREADS": "1",
    "RAYON_NUM_THREADS": "1",
    "TRANSFORMERS_VERBOSITY": "error",
    "TOKENIZERS_PARALLELISM": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def start_module(module: str, *arguments: str, gpu: str | None = None, **options: Any) -> "subprocess.Popen[bytes]":
    """Run one of our modules in a new interpreter that finds what this one finds, and nothing in the current folder."""
    home = str(Path(__file__).parent.parent.parent)
    search = [path for path in sys.path if path and (path == home or path != os.getcwd())]
    environment = os.environ | WORKER_ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(dict.fromkeys([*search, home]))}
    environment |= {} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu}
    command = [sys.executable, "-P", "-m", module, *arguments]
    return subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, **options)


class _Process(Worker):
    def __init__(self, preload: Sequence[str], gpu: str | None) -> None:
        self.gpu = gpu
        self.connection, theirs = Pipe()
        with theirs:
            arguments = (str(theirs.fileno()), str(os.getpid()), *preload)
            self.process = start_module("mmprep.executors.worker", *arguments, gpu=gpu, pass_fds=[theirs.fileno()])

    def send(self, job: Job) -> None:
        with suppress(ConnectionError):  # It is dead, which reading from it will show.
            self.connection.send((job.function, job.arguments))

    def receive(self) -> tuple[Any, Exception | None] | Lost:
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            if (code := self._exit_code()) is None:
                return Lost("crash", "stuck")
            return Lost("crash", signal.Signals(-code).name if code < 0 else f"exit code {code}")

    def stop(self) -> None:
        self.process.kill()
        self.connection.close()
        self._exit_code()

    def _exit_code(self) -> int | None:
        try:
            return self.process.wait(1)
        except subprocess.TimeoutExpired:  # One that is stuck in the kernel, on a dead mount, never ends.
            return None


class LocalExecutor(Executor[_Process]):
    """Each worker imports `preload` as it starts. With `gpus`, each sees one of those alone."""

    is_distributed = False
    _start_fix = "Check the installation and the memory."

    def __init__(self, workers: int, *, preload: Sequence[str] = (), gpus: Sequence[str] = ()) -> None:
        super().__init__(workers)
        self._preload, self._gpus = preload, gpus

    def _new_worker(self) -> _Process:
        taken = [worker.gpu for worker in self._running]
        return _Process(self._preload, next((gpu for gpu in self._gpus if gpu not in taken), None))

    def _with_whole_devices(self, *, takes_gpus: bool) -> "LocalExecutor":
        gpus = visible_gpus() if takes_gpus else []
        executor = LocalExecutor(max(len(gpus), 1), gpus=gpus)
        executor.threads = max(self.workers // executor.workers, 1)
        return executor

    def _wait(self, seconds: float) -> list[_Process]:
        readable = set(wait([worker.connection for worker in self._running], min(seconds, 3600)))
        return [worker for worker in self._running if worker.connection in readable]

    def on_every_node(self, function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
        return {}

    def close(self) -> None:
        for worker in self._running:  # All first, so that they end side by side.
            worker.process.kill()
        super().close()


def visible_gpus() -> list[str]:
    """Return NVIDIA's GPUs as CUDA_VISIBLE_DEVICES names them, without importing torch."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in listed.split(",") if name.strip() not in ("", "-1")]
    try:
        query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        return subprocess.check_output(query, text=True, stderr=subprocess.DEVNULL, timeout=60).split()
    except (OSError, subprocess.SubprocessError):
        return []
