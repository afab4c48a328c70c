"""The whole command on JPEGs, less its start-up, against torchvision's decode and resize."""

from functools import partial

import numpy as np
import torch
from PIL import Image
from torchvision.io import decode_jpeg, read_file
from torchvision.transforms.v2.functional import InterpolationMode, resize

import mmprep
from benchmarks.common import show, timed
from tests.support.media import scene
from tests.support.rows import image_row, write_rows

COUNTS = {(1920, 1080): 600, (640, 480): 4000}
SCENES = 8


def write_photos(folder, size, count):
    """Each file is one of a few scenes, shifted so that no two are equal."""
    folder.mkdir()
    scenes = [np.asarray(scene(*size, seed)) for seed in range(SCENES)]
    paths = [str(folder / f"{number}.jpg") for number in range(count)]
    for number, path in enumerate(paths):
        Image.fromarray(np.roll(scenes[number % SCENES], number // SCENES, axis=1)).save(path, quality=90)
    return paths


def with_torchvision(path, size):
    return resize(decode_jpeg(read_file(path)), size, InterpolationMode.BICUBIC, antialias=True)


def measure(bench, size, count):
    paths = write_photos(bench.scratch / f"photos-{size[0]}", size, count)
    every = write_rows(bench.scratch / "photos.jsonl", list(map(image_row, paths)))
    one = write_rows(bench.scratch / "one.jsonl", [image_row(paths[0])])
    bench.command(one)
    pixels = mmprep.PackedDataset(bench.out).media(0)[0].data[0].copy()
    shape = list(pixels.shape[:2])

    def peer():
        for path in paths:
            with_torchvision(path, shape)

    builds = [partial(bench.command, manifest, workers=workers) for workers in (1, 2) for manifest in (every, one)]
    theirs, whole, start, whole_of_two, start_of_two = bench.medians(lambda: timed(peer), *builds)
    return (
        f"{count:,} of {size[0]}×{size[1]}, to {shape[1]}×{shape[0]}",
        1000 * (whole.cpu - start.cpu) / count,
        1000 * theirs.cpu / count,
        (whole.cpu - start.cpu) / theirs.cpu,
        (whole.wall - start.wall) / (whole_of_two.wall - start_of_two.wall),
        np.abs(pixels - with_torchvision(paths[0], shape).permute(1, 2, 0).int().numpy()).max(),
    )


def run(bench):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    rows = [measure(bench, size, bench.count or count) for size, count in COUNTS.items()]
    torch.set_num_threads(threads)
    columns = ("", "mmprep: CPU ms", "torchvision: CPU ms", "Ratio", "Two workers' speed-up", "Largest difference")
    show("JPEGs, for each image", columns, rows)
