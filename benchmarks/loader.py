"""An epoch from the shards, against decoding and processing online."""

import torch
from transformers import AutoProcessor

import mmprep
from benchmarks.common import SETTINGS, VIDEO, qwen_vl_utils, show, timed
from tests.support.reference import qwen_inputs
from tests.support.rows import video_row

EPOCHS = 20


def run(bench):
    rows = [video_row(path) for path in bench.videos]
    bench.build(rows, SETTINGS | {"pack.seq_len": 16_384}, workers=2, until="pack")
    qwen_vl_utils()
    processor = AutoProcessor.from_pretrained(bench.model)

    def stored():
        return sum(len(batch["pixel_values_videos"]) for batch in mmprep.PackedDataset(bench.out))

    def online():
        patches = sum(len(qwen_inputs(processor, row, video=VIDEO)[0]["pixel_values_videos"]) for row in rows)
        assert patches == expected

    expected, threads = stored(), torch.get_num_threads()
    torch.set_num_threads(1)  # as in a DataLoader's worker
    # One epoch alone is so short that it mostly measures how a virtual machine hands out memory after a pause.
    many, theirs = bench.medians(lambda: timed(lambda: [stored() for _ in range(EPOCHS)]), lambda: timed(online))
    ours = many.cpu / EPOCHS
    torch.set_num_threads(threads)
    show(
        f"One epoch of {len(rows)} videos, to float32 model inputs",
        ("", "CPU s", "× mmprep"),
        [("PackedDataset", ours, 1.0), ("qwen-vl-utils and the processor", theirs.cpu, theirs.cpu / ours)],
    )
