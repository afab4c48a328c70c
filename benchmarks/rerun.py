"""A small rerun with nothing changed, against that of an earlier commit, which is taken from git."""

import json
import os
import resource
import subprocess
import sys
import time
from functools import partial

from benchmarks.common import Cost, show
from benchmarks.release import ROOT, code_at
from benchmarks.scale import small_images
from tests.support.rows import chat, video_row, write_rows

BASELINE = "67da4c0"  # the last commit before start-up was tuned
ROWS = 20


def pack(code, arguments):
    """Run the whole command from the folder `code`. Return its summary, and the cost of all its processes."""
    command = [sys.executable, "-P", "-m", "mmprep", "pack", *arguments, "--json", "--quiet"]
    before, started = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.perf_counter()
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(code)})
    cost = Cost(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, time.perf_counter() - started)
    return json.loads(printed), cost


def rerun(code, arguments):
    summary, cost = pack(code, arguments)
    assert summary["published"] and not summary["packs_written"] and not summary["media_decoded"], summary
    return cost


def run(bench):
    versions = {"baseline": code_at(BASELINE, bench.scratch / "baseline"), "today": ROOT}
    cases = {
        f"{ROWS} images": small_images(bench, ROWS, 64),
        "One video": [video_row(bench.videos[-1])],
        f"{ROWS} text rows": [chat(f"What is {number} plus 1?", f"It is {number + 1}.") for number in range(ROWS)],
    }
    table = []
    for number, (title, rows) in enumerate(cases.items()):
        manifest, measures = write_rows(bench.scratch / "rows.jsonl", rows), []
        for name, code in versions.items():
            arguments = [manifest, "--out", bench.scratch / f"rerun-{name}-{number}", "--model", bench.model]
            pack(code, arguments)
            measures.append(partial(rerun, code, arguments))
        theirs, ours = bench.medians(*measures)
        table.append((title, theirs.wall, ours.wall, ours.wall / theirs.wall, ours.cpu / theirs.cpu))
    columns = ("", f"{BASELINE}: wall s", "Today: wall s", "Ratio", "Ratio of CPU time")
    show("The whole command, with nothing changed", columns, table)
