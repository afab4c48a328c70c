"""Requests and waiting in object storage, against the last commit that asked for everything one by one.

The server is moto, behind a proxy that adds the delay and serves the ranges of shards from memory. Both run on this
machine, and share its cores with the loader.
"""

import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.common import Cost, show
from tests.support.media import scene
from tests.support.rows import image_row, write_rows
from tests.support.s3 import s3_server

ROOT = Path(__file__).parent.parent
ONE_BY_ONE_COMMIT = "67da4c0"
DELAY_SECONDS = 0.02
IMAGES_IN_A_PACK = 90
SIDE = 256
STEP_SECONDS = 0.25

# It times a pack from the local disk, and then each pack of an epoch whose training steps only sleep.
LOAD = """
import json, sys, time, filelock, mmprep
url, local, cache, step = sys.argv[1:]

def seconds_for(dataset, pack):
    started = time.perf_counter()
    dataset[pack]
    return time.perf_counter() - started

nearby = mmprep.PackedDataset(local)
nearby[0]  # The first batch of a process pays for imports, wherever it lies.
waits, dataset = [seconds_for(nearby, 0)], mmprep.PackedDataset(url, cache_dir=cache)
for pack in mmprep.PackSampler(dataset):
    waits.append(seconds_for(dataset, pack))
    time.sleep(float(step))
print(json.dumps(waits))
"""


def python(code, *arguments):
    command = [sys.executable, "-P", *map(str, arguments)]
    return json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(code)}))


def pack(bench, code, manifest, out, *more):
    limits = ("--seq-len", 32_768, "--set", f"pack.max_samples={IMAGES_IN_A_PACK}")
    command = ("pack", manifest, "--out", out, "--model", bench.model, *limits, *more, "--json", "--quiet")
    return python(code, "-m", "mmprep", *command)


def builds(bench, server, codes, rows):
    """Return the table of requests. The dataset is written to the bucket too, and its requests are counted apart."""
    manifest, counts = write_rows(bench.scratch / "objects.jsonl", rows), []
    for number, code in enumerate(codes):
        counts.append([])
        for _ in ("a first build", "an unchanged rerun"):
            server.log.clear()
            summary = pack(bench, code, manifest, f"s3://data/out-{number}", "--media-root", "s3://data/images")
            assert summary["samples"] == len(rows)
            counts[-1] += [sum("images" in path for _, path, _ in server.log), len(server.log)]
    titles = ("A build", "with the dataset's own", "An unchanged rerun", "with the dataset's own")
    return [(title, old / len(rows), new / len(rows)) for title, old, new in zip(titles, *counts, strict=True)]


def loads(bench, server, codes, rows):
    """Return the table's lines for a dataset of these rows. The earlier commit builds it, so that both can read it."""
    local, url = bench.scratch / f"local-{len(rows)}", f"s3://data/dataset-{len(rows)}"
    manifest = write_rows(bench.scratch / "objects.jsonl", rows)
    pack(bench, codes[0], manifest, local, "--media-root", bench.scratch / "images", "--workers", 1)
    shutil.rmtree(local / "work")
    server.storage.put(str(local), url, recursive=True)
    shards = {path.relative_to(local): path.read_bytes() for path in local.rglob("*.safetensors")}
    server.held = {f"{url.removeprefix('s3:/')}/{name}": data for name, data in shards.items()}
    local_waits, later_waits, requests = {}, {}, {}

    def first_pack(code):
        shutil.rmtree(cache := bench.scratch / "cache", ignore_errors=True)
        server.log.clear()
        local_waits[code], first, *later = python(code, "-c", LOAD, url, local, cache, STEP_SECONDS)
        requests[code] = sum(".safetensors" in path for _, path, _ in server.log) / (1 + len(later))
        later_waits.setdefault(code, []).extend(later)
        return Cost(0, first)

    def line(title, old, new):
        return f"{len(rows):,} images: {title}", old, new, f"{new / old:.3f}"

    costs = bench.medians(*(partial(first_pack, code) for code in codes))
    lines = [line("a cold pack, ms", *(1000 * cost.wall for cost in costs))]
    lines.append(line("a pack from the local disk, ms", *(1000 * local_waits[code] for code in codes)))
    if all(later_waits.values()):
        means = (1000 * sum(later_waits[code]) / len(later_waits[code]) for code in codes)
        lines.append(line(f"each later one, after a step of {STEP_SECONDS} s, ms", *means))
    return [*lines, line("requests for a pack", *(requests[code] for code in codes))]


def run(bench):
    (earlier := bench.scratch / "one-by-one").mkdir()
    archive = subprocess.check_output(["git", "archive", ONE_BY_ONE_COMMIT, "mmprep"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
    (images := bench.scratch / "images").mkdir()
    count = max(bench.count or 6 * IMAGES_IN_A_PACK, IMAGES_IN_A_PACK)
    for number in range(count):
        scene(SIDE, SIDE, number).save(images / f"{number}.jpg")
    rows, codes = [image_row(f"{number}.jpg") for number in range(count)], (earlier, ROOT)

    with s3_server(bench.scratch) as server:
        server.storage.put(str(images), "s3://data/images", recursive=True)
        server.delay_seconds = DELAY_SECONDS
        sizes = dict.fromkeys((IMAGES_IN_A_PACK, count))
        lines = [line for size in sizes for line in loads(bench, server, codes, rows[:size])]
        title = f"Packs of {IMAGES_IN_A_PACK} images, with {DELAY_SECONDS * 1000:.0f} ms added to each request"
        show(title, ("", "One by one", "Today", "Ratio"), lines)
        show(f"Requests for each of {count:,} images", ("", "One by one", "Today"), builds(bench, server, codes, rows))
