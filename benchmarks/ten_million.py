"""A million short rows, and then ten million: built, run again, opened and verified.

This takes half an hour or more, and 17 GB of disk.
"""

import subprocess
import sys
import time
from itertools import islice
from statistics import median

from benchmarks.common import show
from benchmarks.scale import command, short_rows, start
from tests.support.building import COMMAND

# A small dataset is read first, so that the clock leaves out whatever is imported on first use.
_FIRST_PACK = """
import sys, time
from mmprep import PackedDataset, PackSampler
for folder in sys.argv[1:]:
    started = time.perf_counter()
    dataset = PackedDataset(folder)
    dataset[next(iter(PackSampler(dataset, rank=0, world_size=8)))]
print(time.perf_counter() - started)
"""


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def run(bench):
    start(bench, short_rows(100))
    command(bench, "pack")
    small, most, results = bench.out.rename(bench.scratch / "small"), bench.count or 10_000_000, []
    for count in (most // 10, most):
        start(bench, short_rows(count))
        seconds, peak, cpu, own = command(bench, "pack")
        rerun_seconds, rerun_peak, *_ = command(bench, "pack")
        reading = [sys.executable, "-c", _FIRST_PACK, small, bench.out]
        first_pack = median(float(subprocess.check_output(reading)) for _ in range(5))
        started = time.perf_counter()
        subprocess.run([*COMMAND, "verify", bench.out, "--quiet"], check=True)
        work = size_of(bench.out / "work")
        results.append(
            {
                "The build: s": seconds,
                "All processes: CPU s": cpu,
                "The driver: CPU s": own,
                "Largest process: MiB": peak,
                "A rerun with nothing changed: s": rerun_seconds,
                "Its largest process: MiB": rerun_peak,
                "To a loader's first pack: ms": 1000 * first_pack,
                "verify: s": time.perf_counter() - started,
                "The dataset: GiB": (size_of(bench.out) - work) / 2**30,
                "work/: GiB": work / 2**30,
            }
        )
    few, many = results
    rows = [(title, few[title], many[title], many[title] / few[title]) for title in few]
    show("Short rows", ("", f"{most // 10:,}", f"{most:,}", "Ratio"), rows)

    # Later rows have longer numbers, and a machine's speed drifts in half an hour. This million has neither advantage.
    start(bench, islice(short_rows(most), 0, None, 10))
    seconds = command(bench, "pack")[0]
    show("Every tenth row, afterwards", ("The build: s", "Ratio"), [(seconds, many["The build: s"] / seconds)])
