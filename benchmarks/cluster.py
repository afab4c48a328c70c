"""A build of over a minute on two Ray nodes of one core each, against two local workers."""

import json
import os
import shutil
import subprocess
import sys

from benchmarks.common import SETTINGS, show
from benchmarks.scale import small_images, start
from tests.support.building import COMMAND
from tests.support.cluster import ray_cluster
from tests.support.rows import video_row

COPIES = 48
_DISPATCH = """
import sys, time
from mmprep.executors.base import Job
from mmprep.executors.cluster import RayExecutor
executor = RayExecutor(sys.argv[1], None)
list(executor.run([Job(len, (bytes(2000),))] * 100))
started = time.process_time()
list(executor.run([Job(len, (bytes(2000),))] * 2000))
print((time.process_time() - started) / 2)
"""


def run(bench):
    rows = small_images(bench, 2000, 224)
    for copy in range(COPIES):  # Bytes after its end make a video another file, and change no frame.
        for number, path in enumerate(bench.videos):
            with open(shutil.copyfile(path, target := bench.scratch / f"copy-{copy}-{number}"), "ab") as file:
                file.write(b"\0\0\0\x0cfree" + copy.to_bytes(4))
            rows.append(video_row(target))
    flags = [word for key, value in SETTINGS.items() for word in ("--set", f"{key}={value}")]
    command = [*COMMAND, "pack", bench.scratch / "rows.jsonl", "--out", bench.out, "--model", bench.model, *flags]

    def build(*more, environment=None):
        start(bench, rows)
        os.sync()
        before = os.times()
        summary = json.loads(
            subprocess.check_output([*command, "--seq-len=16384", "--json", "-q", *more], env=environment)
        )
        after = os.times()
        return summary, (sum(after[2:4]) - sum(before[2:4])) / (after.elapsed - before.elapsed) / 2

    local, busy = build("--workers=2")
    with ray_cluster() as (address, environment, _):
        ray, _ = build("--ray", address, environment=environment)
        dispatch = subprocess.check_output([sys.executable, "-c", _DISPATCH, address], env=environment)
    assert ray["fingerprint"] == local["fingerprint"]
    show(
        f"{len(rows) - 2000} videos and 2,000 images",
        ("Local: s", "Local: cores busy", "Ray: s", "Ratio", "Driver: CPU ms a task"),
        [(local["seconds"], f"{busy:.0%}", ray["seconds"], ray["seconds"] / local["seconds"], float(dispatch))],
    )
