"""Run a command that is killed, whole, at its Nth write, sync, rename or delete; then again with N + 1, and so on.

Arguments: the dataset to start from each time, the folder for the copies, then mmprep's own, with COPY for the copy.
Tasks run in the build's process, so that the workers' steps are counted too, and each run is a fork of this one.
"""

import itertools
import os
import shutil
import signal
import sys

from mmprep.executors.local import LocalExecutor
from mmprep.pipeline.work.media_writer import MediaWriter
from tests.support.evaluate import InThisProcess


def kill_at(step):
    counter = itertools.count()

    def counted(function):
        def wrapper(*arguments, **options):
            if next(counter) == step:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **options)

        return wrapper

    os.replace, os.unlink, MediaWriter.add = map(counted, (os.replace, os.unlink, MediaWriter.add))


def main(start, copies, *arguments):
    from mmprep.cli.commands import app

    LocalExecutor.start = lambda self, count: None
    LocalExecutor.run, LocalExecutor.on_every_worker = InThisProcess.run, InThisProcess.on_every_worker
    for step in itertools.count():
        out = shutil.copytree(start, f"{copies}/{step}")
        if (child := os.fork()) == 0:
            kill_at(step)
            app([out if each == "COPY" else each for each in arguments], standalone_mode=False)
            os._exit(0)
        if (code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
            sys.exit(code)


if __name__ == "__main__":
    main(*sys.argv[1:])
