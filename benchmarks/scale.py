"""Reruns, a million rows, and tokenizing."""

import json
import os
import shutil
import subprocess
import sys
import time

import numpy as np
from PIL import Image
from transformers import AutoProcessor

import mmprep
from benchmarks.common import show, timed
from tests.support.building import COMMAND
from tests.support.media import scene
from tests.support.reference import with_parts
from tests.support.rows import chat, image_row

# A small launcher, because a child's peak memory starts from its parent's.
_METER = """
import os, resource, subprocess, sys, psutil
driver = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL)
os.waitid(os.P_PID, driver.pid, os.WEXITED | os.WNOWAIT)
own = sum(psutil.Process(driver.pid).cpu_times()[:2])
assert driver.wait() == 0
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_maxrss, usage.ru_utime + usage.ru_stime, own)
"""


def command(bench, stage, *flags):
    """Return the wall seconds, the peak MiB of the largest process, and the CPU seconds of all and of the driver."""
    arguments = [stage, bench.scratch / "rows.jsonl", "--out", bench.out, "--model", bench.model, "--quiet", *flags]
    started = time.perf_counter()
    peak, cpu, own = subprocess.check_output([sys.executable, "-c", _METER, *COMMAND, *arguments]).split()
    return time.perf_counter() - started, int(peak) / 1024, float(cpu), float(own)


def start(bench, rows):
    shutil.rmtree(bench.out, ignore_errors=True)
    with open(bench.scratch / "rows.jsonl", "w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def small_images(bench, count, side):
    folder = bench.scratch / f"images-{count}"
    folder.mkdir(exist_ok=True)
    pixels, random = np.asarray(scene(1024, 1024)), np.random.default_rng(0)
    for number, place in enumerate(random.choice((1024 - side) ** 2, count, replace=False)):
        top, left = divmod(place, 1024 - side)
        Image.fromarray(pixels[top : top + side, left : left + side]).save(folder / f"{number}.jpg")
    return [image_row(folder / f"{number}.jpg") for number in range(count)]


def short_rows(count):
    return (chat(f"What is {n} plus {n % 97}?", f"It is {n + n % 97}." + " Yes." * (n % 7)) for n in range(count))


def text_rows(bench):
    results, load = [], mmprep.PackedDataset
    for count in (100_000, 1_000_000):
        start(bench, short_rows(count))
        seconds, peak, _, own = command(bench, "pack")
        report = timed(lambda: subprocess.check_output([*COMMAND, "report", bench.out])).wall
        results.append((f"{count:,}", seconds, own, peak, 1000 * timed(lambda: len(load(bench.out))).wall, report))
    columns = ("Rows", "Build: s", "Driver: CPU s", "Largest process: MiB", "Opening: ms", "Report: s")
    show("Short text rows", columns, results)


def run(bench):
    results = []
    for count in (20, 50_000, 100_000):
        start(bench, small_images(bench, count, 64))
        first, again = (command(bench, "pack", "--set", "image.min_pixels=4096") for _ in range(2))
        results.append((f"{count:,}", first[0], f"{first[2] / first[0] / os.cpu_count():.0%}", first[3], again[0]))
    show("Small images", ("Files", "Build: s", "Cores busy", "Driver: CPU s", "Rerun with nothing changed: s"), results)

    text_rows(bench)

    scene(640, 480).save(path := bench.scratch / "picture.jpg")
    rows = [
        chat(f"<image>What is at {n}?", f"Shape number {n}, on a soft ground.", images=[str(path)])
        for n in range(20_000)
    ]
    start(bench, rows)
    command(bench, "decode")
    ours = command(bench, "tokenize")[2] / len(rows)
    processor, picture = AutoProcessor.from_pretrained(bench.model), Image.open(path).convert("RGB")

    def row_by_row():
        for row in rows[:300]:
            processor(text=processor.apply_chat_template(with_parts(row), tokenize=False), images=[picture])

    theirs = timed(row_by_row).cpu / 300
    show(
        "Tokenizing rows with a 640×480 image: CPU ms a row",
        ("mmprep tokenize, start-up included", "The processor, row by row", "Ratio"),
        [(1000 * ours, 1000 * theirs, theirs / ours)],
    )
