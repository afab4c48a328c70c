"""An epoch from the shards, against decoding and processing online."""

import os
import subprocess
import sys
from functools import partial

import torch
from transformers import AutoProcessor

import mmprep
from benchmarks.common import SETTINGS, VIDEO, Cost, qwen_vl_utils, show, timed
from tests.support.reference import qwen_inputs
from tests.support.rows import video_row

EPOCHS = 20

# A new process opens the dataset and goes through it once. As for the peer, importing is not timed.
_FIRST_EPOCH = """
import sys, time, torch
from mmprep import PackedDataset
torch.set_num_threads(1)
cpu, wall = time.process_time(), time.perf_counter()
patches = sum(len(batch["pixel_values_videos"]) for batch in PackedDataset(sys.argv[1]))
print(patches, time.process_time() - cpu, time.perf_counter() - wall)
"""


def drop_from_page_cache(folder):
    os.sync()
    for path in folder.rglob("*.safetensors"):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def run(bench):
    rows = [video_row(path) for path in bench.videos]
    bench.build(rows, SETTINGS | {"pack.seq_len": 16_384}, workers=2, until="pack")
    qwen_vl_utils()
    processor = AutoProcessor.from_pretrained(bench.model)

    def stored():
        return sum(len(batch["pixel_values_videos"]) for batch in mmprep.PackedDataset(bench.out))

    def first_epoch(*, from_disk):
        if from_disk:
            drop_from_page_cache(bench.out)
        patches, cpu, wall = subprocess.check_output([sys.executable, "-c", _FIRST_EPOCH, bench.out]).split()
        assert int(patches) == expected
        return Cost(float(cpu), float(wall))

    def later_epoch():
        cost = timed(lambda: [stored() for _ in range(EPOCHS)])
        return Cost(cost.cpu / EPOCHS, cost.wall / EPOCHS)

    def online():
        patches = sum(len(qwen_inputs(processor, row, video=VIDEO)[0]["pixel_values_videos"]) for row in rows)
        assert patches == expected

    expected, threads = stored(), torch.get_num_threads()
    measures = {"The first epoch of a new process": partial(first_epoch, from_disk=False)}
    if hasattr(os, "posix_fadvise"):
        measures["The same, with the shards not in the page cache"] = partial(first_epoch, from_disk=True)
    measures[f"A later epoch, the mean of {EPOCHS}"] = later_epoch
    measures["qwen-vl-utils and the processor"] = lambda: timed(online)
    torch.set_num_threads(1)  # as in a DataLoader's worker
    costs = bench.medians(*measures.values())
    torch.set_num_threads(threads)
    show(
        f"One epoch of {len(rows)} videos, to float32 model inputs",
        ("", "CPU s", "Times cheaper than online"),
        [(name, cost.cpu, costs[-1].cpu / cost.cpu) for name, cost in zip(measures, costs, strict=True)],
    )
