"""Small images from tars, from a zip and from Parquet, each against the same images as loose files."""

import io
import json
import shutil
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from benchmarks.common import show
from tests.support.media import scene
from tests.support.rows import chat, write_rows

IMAGES = 50_000
SHARD_ROWS = 5_000
SETTINGS = {"image.max_pixels": 128 * 128}


def pictures(numbers):
    """Yield distinct JPEGs of 128×128 pixels and about 7 KB."""
    background = np.asarray(scene(128, 128), np.int16)
    for number in numbers:
        noise = np.random.default_rng(number).integers(-20, 20, background.shape, np.int16)
        Image.fromarray((background + noise).clip(0, 255).astype(np.uint8)).save(
            data := io.BytesIO(), "JPEG", quality=90
        )
        yield data.getvalue()


def write_containers(folder, count):
    """Write every container, and return the options of a build from each."""
    for name in ("loose", "tars", "tables"):
        (folder / name).mkdir(parents=True)
    rows = [chat("<image>What is this?", f"Picture {number}.") for number in range(count)]
    names = [f"{number:06}.jpg" for number in range(count)]
    with zipfile.ZipFile(folder / "images.zip", "w", zipfile.ZIP_DEFLATED) as zipped:
        for first in range(0, count, SHARD_ROWS):
            numbers, table = range(first, min(first + SHARD_ROWS, count)), []
            with tarfile.open(folder / f"tars/{first:06}.tar", "w") as tar:
                for number, data in zip(numbers, pictures(numbers), strict=True):
                    (folder / "loose" / names[number]).write_bytes(data)
                    zipped.writestr(f"images/{names[number]}", data)
                    add_member(tar, names[number], data)
                    add_member(tar, f"{number:06}.json", json.dumps(rows[number]).encode())
                    table.append(rows[number] | {"image": {"bytes": data, "path": names[number]}})
            pq.write_table(pa.Table.from_pylist(table), folder / f"tables/{first:06}.parquet", row_group_size=100)
    listed = [row | {"image": name} for row, name in zip(rows, names, strict=True)]
    manifest = str(write_rows(folder / "rows.jsonl", listed))
    return {
        "Loose files": {"manifests": (manifest,), "media_roots": (str(folder / "loose"),)},
        "WebDataset tars": {"manifests": (str(folder / "tars"),)},
        "A deflated zip": {"manifests": (manifest,), "media_roots": (str(folder / "images.zip"),)},
        "Parquet": {"manifests": (str(folder / "tables"),)},
    }


def add_member(tar, name, data):
    member = tarfile.TarInfo(name)
    member.size = len(data)
    tar.addfile(member, io.BytesIO(data))


def run(bench):
    count, folder = bench.count or IMAGES, bench.scratch / "containers"
    containers = write_containers(folder, count)

    def build(options):
        cost = bench.build([], SETTINGS, workers=2, until="pack", **options)
        assert bench.summary.samples == bench.summary.media_decoded == count
        return cost

    costs = bench.medians(*(lambda options=options: build(options) for options in containers.values()))
    loose = costs[0]
    show(
        f"{count:,} JPEGs of 128×128, packed by two workers (the target is a ratio of at most 1.2)",
        ("From", "Wall s", "Ratio", "CPU s", "Ratio"),
        [
            (name, cost.wall, cost.wall / loose.wall, cost.cpu, cost.cpu / loose.cpu)
            for name, cost in zip(containers, costs, strict=True)
        ],
    )
    shutil.rmtree(folder)
