"""The same jobs on a Ray cluster, with an actor for each worker."""

import atexit
import logging
import os
import secrets
import shutil
import signal
import site
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mmprep.errors import MmprepError, UsageError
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


@contextmanager
def _on_this_machine(workers: int | None) -> Iterator[dict[str, Any]]:
    """Yield the options for a cluster that listens on loopback and contacts nobody.

    Even with usage statistics off, a head node asks the clouds' metadata services where it runs, unless it finds
    ~/ray_bootstrap_config.yaml. So it is started with a home that has one, and its workers get the real home back.
    """
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Despite its name, this keeps Ray on loopback anywhere.
    os.environ.update(WORKER_ENVIRONMENT, PYTHONUSERBASE=site.getuserbase())
    os.environ.setdefault("RAY_AUTH_MODE", "token")  # Other users of this machine can reach loopback too.
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    home, stand_in = os.path.expanduser("~"), tempfile.mkdtemp(prefix="mmprep-ray-")
    atexit.register(shutil.rmtree, stand_in, ignore_errors=True)
    Path(stand_in, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ["HOME"] = stand_in
    try:
        yield {
            "num_cpus": workers or usable_cores(),
            "include_dashboard": False,
            "_node_ip_address": "127.0.0.1",
            "runtime_env": {"env_vars": {"HOME": home}},
        }
    finally:
        os.environ["HOME"] = home


def _connect(address: str, workers: int | None) -> Any:
    if find_spec("ray") is None:
        raise UsageError('--ray needs the extra "ray". In mmprep\'s folder: pip install ".[ray]"')
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    handler = signal.getsignal(signal.SIGTERM)
    with ExitStack() as stack:
        options = stack.enter_context(_on_this_machine(workers)) if address == "local" else {}
        import ray

        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
        except (ConnectionError, ValueError, RuntimeError) as error:
            cause = str(error).strip().splitlines()[0]
            raise UsageError(
                f"--ray {address}: no cluster answers ({cause}). Start one, or use --ray local."
            ) from error
    signal.signal(signal.SIGTERM, handler)  # Ray puts in its own.
    return ray


class RayExecutor(Executor[_Actor]):
    """Without `workers`, it takes as many as the cluster has cores. An actor that finds no room just waits."""

    is_distributed = True
    _start_mend = "Install mmprep on every node."

    def __init__(self, address: str, workers: int | None, *, preload: Sequence[str] = ()) -> None:
        self._ray, self._preload = _connect(address, workers), preload
        super().__init__(workers or max(1, int(self._ray.cluster_resources().get("CPU", 1))))
        self._class = self._ray.remote(num_cpus=1, scheduling_strategy="SPREAD")(_Runner)

    def _new_worker(self) -> _Actor:
        return _Actor(self._ray, self._class.remote(), self._preload)

    def _wait(self, seconds: float) -> list[_Actor]:
        awaited = {worker.awaited: worker for worker in self._running if worker.awaited is not None}
        if not self._ray.wait(list(awaited), timeout=min(seconds, _WAIT_FOR_CORES_SECONDS))[0] and not self._busy():
            raise MmprepError(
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
                raise MmprepError(
                    f"The node {name} cannot run mmprep ({_last_line(error)}). Install it on every node."
                ) from None
        return results

    def close(self) -> None:
        super().close()
        self._ray.shutdown()


def _last_line(error: Exception) -> str:
    return str(error).strip().splitlines()[-1][:200]
