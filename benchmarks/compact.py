"""The compact store against the raw one: size, fidelity, the build's cost and an epoch's."""

import os
from functools import partial

import numpy as np
import torch
from transformers import AutoProcessor

import mmprep
from benchmarks.common import SETTINGS, VIDEO, qwen_vl_utils, show, timed
from tests.support.checkpoints import SMOLVLM
from tests.support.media import psnr, scene
from tests.support.reference import qwen_inputs
from tests.support.rows import image_row, video_row

STORES = ("raw", "compact")
EPOCHS = 3


def run(bench):
    clips(bench)
    photos(bench)


def stored(bench, rows, settings, store, **options):
    """Build, and return each row's pixels and the size of the media shards."""
    bench.build(rows, settings | {"decode.store": store}, workers=2, until="pack", **options)
    dataset = mmprep.PackedDataset(bench.out)
    pixels = [np.array(dataset.media(sample)[0].data) for sample in range(len(rows))]
    return pixels, sum(path.stat().st_size for path in bench.out.glob("media/*"))


def clips(bench):
    rows, settings = [video_row(path) for path in bench.videos], SETTINGS | {"pack.seq_len": 16_384}
    raw_build, build = bench.medians(*(partial(bench.build, rows, settings | {"decode.store": s}) for s in STORES))
    (raw, raw_bytes), (compact, compact_bytes) = (stored(bench, rows, settings, store) for store in STORES)
    worst = min(map(psnr, raw, compact))
    worst_frame = min(min(map(psnr, *pair)) for pair in zip(raw, compact, strict=True))
    source_bytes = sum(map(os.path.getsize, bench.videos))
    show(
        f"{len(rows)} videos, {sum(map(len, raw))} frames kept",
        ("Sources: MiB", "Raw: MiB", "Compact: MiB", "Times smaller", "Worst clip: dB", "Worst frame: dB"),
        [
            (
                *(size / 2**20 for size in (source_bytes, raw_bytes, compact_bytes)),
                *(raw_bytes / compact_bytes, float(worst), float(worst_frame)),
            )
        ],
    )

    qwen_vl_utils()
    processor = AutoProcessor.from_pretrained(bench.model)

    def epoch(dataset):
        return sum(len(batch["pixel_values_videos"]) for batch in dataset)

    def first_epochs():
        return timed(lambda: [epoch(mmprep.PackedDataset(bench.out)) for _ in range(EPOCHS)])

    def later_epochs():
        return timed(lambda: [epoch(kept) for _ in range(EPOCHS)])

    def online():
        patches = sum(len(qwen_inputs(processor, row, video=VIDEO)[0]["pixel_values_videos"]) for row in rows)
        assert patches == expected

    kept = mmprep.PackedDataset(bench.out)
    expected, threads = epoch(kept), torch.get_num_threads()
    torch.set_num_threads(1)  # as in a DataLoader's worker
    first, theirs, later = bench.medians(first_epochs, lambda: timed(online), later_epochs)
    torch.set_num_threads(threads)
    show(
        "What the compact store costs",
        ("CPU s", "Compact", "The other", "Compact / other", "Other / compact"),
        [
            (title, ours, other, ours / other, other / ours)
            for title, ours, other in [
                ("Decoding, against the raw store", build.cpu, raw_build.cpu),
                ("A first epoch, against decoding online", first.cpu / EPOCHS, theirs.cpu),
                ("A later epoch, likewise", later.cpu / EPOCHS, theirs.cpu),
            ]
        ],
    )


def photos(bench):
    """These are the JPEGs that lie among the videos, or else generated ones."""
    paths = sorted(bench.video_folder.absolute().rglob("*.jpg")) if bench.video_folder else []
    if not paths:
        paths = [bench.scratch / f"photo-{number}.jpg" for number in range(10)]
        for number, path in enumerate(paths):
            scene(1024, 768, number).save(path, quality=90)
    rows, results = [image_row(str(path)) for path in paths], []
    for store in STORES:
        pixels, size = stored(bench, rows, {}, store, model=SMOLVLM)
        (cost,) = bench.medians(lambda: timed(lambda: sum(map(len, mmprep.PackedDataset(bench.out)))))
        results.append((store, pixels, size, cost.cpu))
    file_bytes, raw = sum(map(len, {path.read_bytes() for path in paths})), results[0][1]
    show(
        f"{len(paths)} photographs of {file_bytes / 2**20:.2f} MiB, for SmolVLM2",
        ("Store", "MiB", "× the files", "With the raw store's pixels", "An epoch: CPU s"),
        [
            (store, size / 2**20, size / file_bytes, sum(map(np.array_equal, raw, pixels)), cpu)
            for store, pixels, size, cpu in results
        ],
    )
