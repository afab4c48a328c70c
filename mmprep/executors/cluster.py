"""Jobs run on a Ray cluster, with an actor for each worker."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from mmprep.errors import BuildError
from mmprep.executors.base import Executor, Job, Lost, Worker
from mmprep.executors.local import WORKER_ENVIRONMENT
from mmprep.executors.ray_session import ray_session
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
