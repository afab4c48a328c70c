"""A real Ray cluster of several nodes on 127.0.0.1, with no dashboard, statistics or look-ups of a cloud."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def kill_tree(process):
    with suppress(psutil.Error):
        for each in [*process.children(recursive=True), process]:
            with suppress(psutil.Error):
                each.kill()


@contextmanager
def ray_cluster():
    """Yield the address, the environment for a driver, and each node's process. Each of two nodes has one core."""
    with tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as home:
        # Without this file the head asks the clouds' metadata services where it runs.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = os.environ | {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_TMPDIR": home,
        }
        environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # loopback only
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
        command = [sys.executable, "-P", __file__]
        # In a session of its own, because Ray cleans up by signalling whole process groups.
        with psutil.Popen(
            command, env=environment | {"HOME": home}, cwd=home, start_new_session=True, **pipes
        ) as owner:
            try:
                _, address, *raylets = next(line for line in owner.stdout if line.startswith("ready")).split()
                assert address.startswith(("127.0.0.1:", "localhost:"))
                yield address, environment, [psutil.Process(int(pid)) for pid in raylets]
            finally:
                kill_tree(owner)


if __name__ == "__main__":
    from ray.cluster_utils import Cluster

    cluster, options = Cluster(), {"num_cpus": 1, "object_store_memory": 100_000_000, "node_ip_address": "127.0.0.1"}
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000}
    nodes = [cluster.add_node(include_dashboard=False, _system_config=quick, **options), cluster.add_node(**options)]
    print("ready", cluster.address, *(node.all_processes["raylet"][0].process.pid for node in nodes), flush=True)
    sys.stdin.read()
