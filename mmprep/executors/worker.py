"""A local worker's main loop. Run as: python -m mmprep.executors.worker DESCRIPTOR PARENT_PID [MODULE]..."""

import ctypes
import gc
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

from mmprep.errors import MmprepError
from mmprep.executors.base import fill_standard_descriptors, import_modules

_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


def outcome(function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, Exception | None]:
    """Return a job's result, or an exception that is safe to send and that the driver should raise."""
    try:
        return function(*arguments), None
    except MmprepError as error:
        return None, error
    except OSError as error:
        return None, OSError(error.errno, error.strerror or str(error), error.filename)
    except Exception:
        return None, RuntimeError(f"A worker failed:\n{traceback.format_exc()}")


def die_with_parent(parent: int) -> None:
    if sys.platform == "linux":  # The kernel does it, also while a decoder holds the interpreter's lock.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def prepare(modules: Sequence[str]) -> None:
    """Make this process ready for jobs."""
    # glibc would hand each frame's buffer back to the kernel, and fault in new pages for the next.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)
    gc.disable()  # What the imports make lives as long as the worker, so the collector need never look at it.
    import_modules(modules)
    gc.freeze()
    gc.enable()


def keep_freed_memory() -> None:
    """Use large blocks again too. On a CPU, new pages for each layer take a third of a VAE's time."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def main() -> None:
    fill_standard_descriptors()  # The driver's descriptor 2 may be a file of its own, which is not inherited.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The driver decides what Ctrl-C does.
    die_with_parent(int(sys.argv[2]))
    connection = Connection(int(sys.argv[1]))
    prepare(sys.argv[3:])
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # C libraries print there, and errors travel over the connection.
    try:
        connection.send((None, None))
        while True:
            connection.send(outcome(*connection.recv()))
    except (EOFError, ConnectionError):
        os._exit(0)


if __name__ == "__main__":
    main()
