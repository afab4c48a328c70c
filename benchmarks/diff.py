"""`mmprep diff` and `mmprep report` on a million samples."""

import subprocess

from benchmarks.common import show, timed
from benchmarks.scale import command, short_rows, start
from tests.support.building import COMMAND
from tests.support.rows import write_rows


def seconds(bench, name):
    return timed(lambda: subprocess.check_output([*COMMAND, name, bench.out])).wall


def run(bench):
    count = bench.count or 1_000_000
    start(bench, short_rows(count))
    results = [("The build", command(bench, "pack")[0]), ("report", seconds(bench, "report"))]
    write_rows(bench.scratch / "rows.jsonl", short_rows(count + count // 1000))
    command(bench, "pack")
    results.append(("diff, after an append", seconds(bench, "diff")))
    command(bench, "pack", "--seq-len", "4096")
    results.append(("diff, after another length has moved every sample", seconds(bench, "diff")))
    show(f"{count:,} short rows", ("", "Wall: s"), results)
