"""Jobs run on a Ray cluster, with an actor for each worker.

A build uses its caller's Ray session if there is one. Otherwise it starts its own, and leaves no trace of it.
"""

import logging
import os
import re
import secrets
import signal
import site
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mmprep.errors import BuildError, UsageError
from mmprep.executors.base import Executor, Job, Lost, Worker, usable_cores
from mmprep.executors.local import WORKER_ENVIRONMENT
from mmprep.executors.worker import outcome, prepare

_WAIT_FOR_CORES_SECONDS = 900
_NODE_SECONDS = 120


class _Runner:
    def load(self, modules: Sequence[str]) -> tuple[None, None]:
        os.environ.update(WORKER_ENVIRONMENT)
        prepare(modules)
        return None, None

    def run(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, Exception | None]:
        return outcome(function, arguments)


class _Actor(Worker):
    def __init__(self, ray: Any, actor: Any, preload: Sequence[str]) -> None:
        self._ray, self._actor = ray, actor
        self.awaited = actor.load.remote(preload)  # the reference of its start or of its job; None when idle

    def send(self, job: Job) -> None:
        self.awaited = self._actor.run.remote(job.function, job.arguments)

    def receive(self) -> tuple[Any, Exception | None] | Lost:
        reference, self.awaited = self.awaited, None
        try:
            return self._ray.get(reference)
        except self._ray.exceptions.RayError as error:
            return Lost("crash", "its process or its node was lost" if self.ready else _last_line(error))

    def stop(self) -> None:
        self._ray.kill(self._actor)


class RayExecutor(Executor[_Actor]):
    """Without `workers`, it takes as many as the cluster has cores. An actor that finds no room just waits."""

    is_distributed = True
    _start_fix = "Install mmprep on every node."

    def __init__(self, address: str, workers: int | None, *, preload: Sequence[str] = ()) -> None:
        self._session = ExitStack()
        self._ray, self._preload = self._session.enter_context(ray_session(address, workers)), preload
        super().__init__(workers or max(1, int(self._ray.cluster_resources().get("CPU", 1))))
        self._class = self._ray.remote(num_cpus=1, scheduling_strategy="SPREAD")(_Runner)

    def _new_worker(self) -> _Actor:
        return _Actor(self._ray, self._class.remote(), self._preload)

    def _with_whole_devices(self, *, takes_gpus: bool) -> "RayExecutor":
        """Its actors ask for no cores, which the idle ones of this executor hold."""
        gpus = int(self._ray.cluster_resources().get("GPU", 0)) if takes_gpus else 0
        machines = sum(bool(node["Alive"] and node["Resources"].get("CPU")) for node in self._ray.nodes())
        executor = copy(self)
        Executor.__init__(executor, gpus or max(min(machines, self.workers), 1))
        executor.threads, executor._session = max(self.workers // executor.workers, 1), ExitStack()
        executor._class = self._ray.remote(num_cpus=0, num_gpus=int(gpus > 0), scheduling_strategy="SPREAD")(_Runner)
        return executor

    def _wait(self, seconds: float) -> list[_Actor]:
        awaited = {worker.awaited: worker for worker in self._running if worker.awaited is not None}
        if not self._ray.wait(list(awaited), timeout=min(seconds, _WAIT_FOR_CORES_SECONDS))[0] and not self._busy():
            raise BuildError(
                f"The Ray cluster has had no free core for {_WAIT_FOR_CORES_SECONDS} s. Check `ray status`."
            )
        # Take all that have finished, so that one pass over many workers serves them all.
        return [awaited[each] for each in self._ray.wait(list(awaited), num_returns=len(awaited), timeout=0)[0]]

    def on_every_node(self, function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        remote, references = self._ray.remote(num_cpus=0, max_calls=1)(outcome), {}
        for node in self._ray.nodes():
            if node["Alive"] and node["Resources"].get("CPU"):
                there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
                name = f"{node['NodeManagerAddress']} ({node['NodeID'][:8]})"
                references[name] = remote.options(scheduling_strategy=there).remote(function, arguments)
        results, errors = {}, self._ray.exceptions
        for name, reference in references.items():
            try:
                results[name] = self._ray.get(reference, timeout=_NODE_SECONDS)[0]
            except (errors.TaskUnschedulableError, errors.NodeDiedError, errors.WorkerCrashedError):
                continue  # The node is lost, and Ray had not noticed yet.
            except errors.GetTimeoutError:
                results[name] = None
            except errors.RayError as error:
                raise BuildError(
                    f"The node {name} cannot run mmprep ({_last_line(error)}). Install it on every node."
                ) from None
        return results

    def close(self) -> None:
        super().close()
        self._session.close()


def _last_line(error: Exception) -> str:
    return str(error).strip().splitlines()[-1][:200]


_FIRST_WITH_TOKENS = (2, 52)  # An earlier Ray ignores RAY_AUTH_MODE. pyproject.toml has the same bound.
_one_own_session = threading.Lock()  # A process has one session, which one build must not end under another.


@contextmanager
def ray_session(address: str, workers: int | None) -> Iterator[Any]:
    """Yield the `ray` module, connected to the cluster at `address`, which may also be "auto" or "local"."""
    if find_spec("ray") is None:
        raise UsageError('--ray needs the extra "ray". In mmprep\'s folder: pip install ".[ray]"')
    with ExitStack() as stack:
        stack.enter_context(_one_own_session)
        ray = sys.modules.get("ray")
        if ray is not None and ray.is_initialized():
            stack.close()
            _check_same_cluster(ray, address)
            yield ray
            return
        stack.enter_context(_environment({"RAY_USAGE_STATS_ENABLED": "0"}))
        if address == "local":
            stack.enter_context(_environment(_loopback_variables()))
            home = stack.enter_context(tempfile.TemporaryDirectory(prefix="mmprep-ray-", ignore_cleanup_errors=True))
        with _hooks_kept():
            ray = _start_local(home, workers) if address == "local" else _connect(address)
        stack.callback(ray.shutdown)
        yield ray


def _check_same_cluster(ray: Any, address: str) -> None:
    connected = ray.get_runtime_context().gcs_address
    if address not in ("auto", "local", connected):
        raise UsageError(
            f"This program is connected to the Ray cluster at {connected}, and ray is {address!r}. "
            'Give ray="auto" to build on that cluster, or call ray.shutdown() first.'
        )


@contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def _hooks_kept() -> Iterator[None]:
    """Ray puts in its own hook for exceptions and, in the main thread, its own handler for SIGTERM."""
    excepthook, handler = sys.excepthook, signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        sys.excepthook = excepthook
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@cache
def _token() -> str:
    """Ray reads its token once in a process, so every session of this one has the same."""
    return secrets.token_hex(32)


def _loopback_variables() -> dict[str, str]:
    return WORKER_ENVIRONMENT | {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this keeps Ray on loopback anywhere.
        "RAY_AUTH_MODE": os.environ.get("RAY_AUTH_MODE", "token"),  # This machine's other users reach loopback too.
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN", _token()),
        "PYTHONUSERBASE": site.getuserbase(),
    }


def _start_local(stand_in_home: str, workers: int | None) -> Any:
    """Start a cluster that listens on loopback and contacts nobody.

    Even with usage statistics off, a head node asks the clouds' metadata services where it runs, unless it finds
    ~/ray_bootstrap_config.yaml. So it is started with a home that has one, and its workers get the real home back.
    """
    Path(stand_in_home, "ray_bootstrap_config.yaml").write_text("{}")
    real_home = {"env_vars": {"HOME": os.path.expanduser("~")}}
    with _environment({"HOME": stand_in_home}):
        _refuse_ray_without_tokens()
        cores = workers or usable_cores()
        return _connect(
            "local", num_cpus=cores, include_dashboard=False, _node_ip_address="127.0.0.1", runtime_env=real_home
        )


def _refuse_ray_without_tokens() -> None:
    import ray

    if tuple(map(int, re.findall(r"\d+", ray.__version__)[:2])) < _FIRST_WITH_TOKENS:
        least = ".".join(map(str, _FIRST_WITH_TOKENS))
        raise UsageError(
            f"--ray local: Ray {ray.__version__} has no token authentication, so any user of this machine could run "
            f'code on the cluster. Run pip install "ray>={least}", or leave out --ray.'
        )


def _connect(address: str, **options: Any) -> Any:
    import ray

    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
    except (ConnectionError, ValueError, RuntimeError) as error:
        cause = str(error).strip().splitlines()[0]
        raise UsageError(f"--ray {address}: no cluster answers ({cause}). Start one, or use --ray local.") from error
    return ray
