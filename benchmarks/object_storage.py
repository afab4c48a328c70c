"""Requests and waiting in object storage, against a local disk.

The server is moto, behind a proxy that adds the delay and serves the ranges of shards from memory. Both run on this
machine, and share its cores with the loader.
"""

import json
import shutil
import subprocess
import sys
from statistics import mean, median

from benchmarks.common import Cost, show
from tests.support.media import scene
from tests.support.rows import image_row, write_rows
from tests.support.s3 import s3_server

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


def python(*arguments):
    return json.loads(subprocess.check_output([sys.executable, *map(str, arguments)]))


def pack(bench, manifest, out, *more):
    limits = ("--seq-len", 32_768, "--set", f"pack.max_samples={IMAGES_IN_A_PACK}")
    return python(
        "-m", "mmprep", "pack", manifest, "--out", out, "--model", bench.model, *limits, *more, "--json", "-q"
    )


def builds(bench, server, rows):
    """Return the table of requests. The dataset is written to the bucket too, and its requests are counted apart."""
    manifest, table = write_rows(bench.scratch / "objects.jsonl", rows), []
    for title in ("A build", "An unchanged rerun"):
        server.log.clear()
        summary = pack(bench, manifest, "s3://data/out", "--media-root", "s3://data/images")
        assert summary["samples"] == len(rows)
        of_images = sum("images" in path for _, path, _ in server.log)
        table.append((title, of_images / len(rows), len(server.log) - of_images))
    return table


def loads(bench, server, rows):
    """Return the table's lines for a dataset of these rows."""
    local, url = bench.scratch / f"local-{len(rows)}", f"s3://data/dataset-{len(rows)}"
    manifest = write_rows(bench.scratch / "objects.jsonl", rows)
    pack(bench, manifest, local, "--media-root", bench.scratch / "images", "--workers", 1)
    shutil.rmtree(local / "work")
    server.storage.put(str(local), url, recursive=True)
    shards = {path.relative_to(local): path.read_bytes() for path in local.rglob("*.safetensors")}
    server.held = {f"{url.removeprefix('s3:/')}/{name}": data for name, data in shards.items()}
    local_waits, later_waits, requests = [], [], []

    def first_pack():
        shutil.rmtree(cache := bench.scratch / "cache", ignore_errors=True)
        server.log.clear()
        from_disk, first, *later = python("-c", LOAD, url, local, cache, STEP_SECONDS)
        requests.append(sum(".safetensors" in path for _, path, _ in server.log) / (1 + len(later)))
        local_waits.append(from_disk)
        later_waits.extend(later)
        return Cost(0, first)

    (cold,) = bench.medians(first_pack)
    waits = {"a cold pack": cold.wall}
    if later_waits:
        waits[f"each later one, after a step of {STEP_SECONDS} s"] = mean(later_waits)
    return [
        (f"{len(rows):,} images: {title}", 1000 * wait, wait / median(local_waits), mean(requests))
        for title, wait in waits.items()
    ]


def run(bench):
    (images := bench.scratch / "images").mkdir()
    count = max(bench.count or 6 * IMAGES_IN_A_PACK, IMAGES_IN_A_PACK)
    for number in range(count):
        scene(SIDE, SIDE, number).save(images / f"{number}.jpg")
    rows = [image_row(f"{number}.jpg") for number in range(count)]

    with s3_server(bench.scratch) as server:
        server.storage.put(str(images), "s3://data/images", recursive=True)
        server.delay_seconds = DELAY_SECONDS
        sizes = dict.fromkeys((IMAGES_IN_A_PACK, count))
        lines = [line for size in sizes for line in loads(bench, server, rows[:size])]
        title = f"Packs of {IMAGES_IN_A_PACK} images, with {DELAY_SECONDS * 1000:.0f} ms added to each request"
        show(title, ("", "Wait, ms", "Against the local disk", "Requests for a pack"), lines)
        show(f"Requests with {count:,} images", ("", "For each image", "For the dataset"), builds(bench, server, rows))
