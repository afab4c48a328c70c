"""Watching and disturbing a build that the test started."""

import fcntl
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil

from tests.support.building import COMMAND
from tests.support.cluster import free_port


@contextmanager
def started(arguments, **options):
    command = [*COMMAND, *map(str, arguments)]
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            with suppress(psutil.Error):
                process.kill()


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.003)
    return found


def reader_of(process, path):
    """Return the worker that has `path` open, if one has."""
    with suppress(psutil.Error):
        for worker in process.children(recursive=True):
            if any(file.path == str(path) for file in worker.open_files()):
                return worker
    return None


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def never_answering(path):
    """Hold a lease on a file, which makes every other process's `open` wait. Yield a test of whether one waits."""
    previous = signal.signal(signal.SIGIO, signal.SIG_IGN)
    with open(path, "r+b") as file:
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        try:
            yield lambda: fcntl.fcntl(file, fcntl.F_GETLEASE) != fcntl.F_WRLCK
        finally:
            signal.signal(signal.SIGIO, previous)


def torchrun(processes, script, *arguments):
    place = ["--master-addr", "127.0.0.1", "--master-port", free_port(), "--nproc-per-node", processes]
    command = [sys.executable, "-m", "torch.distributed.run", *place, script, *arguments]
    done = subprocess.run(
        list(map(str, command)),
        capture_output=True,
        text=True,
        timeout=300,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
