"""A small rerun with nothing changed, against a Python that only imports NumPy and PyArrow."""

import json
import resource
import subprocess
import sys
import time
from functools import partial

from benchmarks.common import Cost, show
from benchmarks.scale import small_images
from tests.support.rows import chat, video_row, write_rows

ROWS = 20


def python(*arguments):
    """Return what a new Python prints, and the cost of all its processes."""
    before, started = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.perf_counter()
    printed = subprocess.check_output([sys.executable, *arguments])
    return printed, Cost(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, time.perf_counter() - started)


def imports():
    return python("-c", "import numpy, pyarrow.compute")[1]


def rerun(command):
    printed, cost = python(*command)
    summary = json.loads(printed)
    assert summary["published"] and not summary["packs_written"] and not summary["media_decoded"], summary
    return cost


def run(bench):
    cases = {
        f"{ROWS} images": small_images(bench, ROWS, 64),
        "One video": [video_row(bench.videos[-1])],
        f"{ROWS} text rows": [chat(f"What is {number} plus 1?", f"It is {number + 1}.") for number in range(ROWS)],
    }
    table = []
    for number, (title, rows) in enumerate(cases.items()):
        manifest, out = write_rows(bench.scratch / "rows.jsonl", rows), bench.scratch / f"rerun-{number}"
        command = ["-m", "mmprep", "pack", manifest, "--out", out, "--model", bench.model, "--json", "--quiet"]
        python(*command)
        theirs, ours = bench.medians(imports, partial(rerun, command))
        table.append((title, theirs.wall, ours.wall, ours.wall / theirs.wall))
    show("The whole command, with nothing changed", ("", "The imports: wall s", "mmprep: wall s", "Ratio"), table)
