"""Ten million short rows, built once, run again, and verified. This takes up to an hour, and 17 GB of disk."""

import subprocess
import time

from benchmarks.common import show
from benchmarks.scale import command, short_rows, start
from tests.support.building import COMMAND


def run(bench):
    count, results = bench.count or 10_000_000, []
    start(bench, short_rows(count))
    for title in ("Build", "Rerun with nothing changed"):
        seconds, peak, _, own = command(bench, "pack")
        results.append((title, seconds, own, f"{own / seconds:.1%}", peak))
    show(f"{count:,} short rows", ("", "Wall: s", "Driver: CPU s", "Share", "Largest process: MiB"), results)
    started = time.perf_counter()
    subprocess.run([*COMMAND, "verify", bench.out], check=True)
    print(f"verify took {time.perf_counter() - started:.0f} s")
