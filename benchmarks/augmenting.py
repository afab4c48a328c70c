"""An epoch with `augment_pixels`, against a plain one."""

from functools import partial

import torch

import mmprep
from benchmarks.common import SETTINGS, show, timed
from benchmarks.images import write_photos
from tests.support import processor_checkpoints
from tests.support.checkpoints import SMOLVLM
from tests.support.rows import image_row, video_row

FUNCTIONS = (None, lambda frames, _: frames, lambda frames, _: frames[:, :, ::-1])


def epochs(dataset, count=3):
    return timed(lambda: [len(batch) for _ in range(count) for batch in dataset])


def run(bench):
    photos = list(map(image_row, write_photos(bench.scratch / "photos", (1024, 768), bench.count or 40)))
    videos = list(map(video_row, bench.videos))
    cases = {
        "Qwen3-VL, videos": (videos, SETTINGS | {"pack.seq_len": 16_384}, True),
        "Qwen3-VL, photos": (photos, {}, True),
        "SmolVLM2, photos": (photos, {}, SMOLVLM),
        "InternVL's processor, photos": (
            photos,
            {},
            processor_checkpoints.make("internvl", bench.scratch / "internvl"),
        ),
    }
    threads, table = torch.get_num_threads(), []
    torch.set_num_threads(1)  # as in a DataLoader's worker
    for title, (rows, settings, model) in cases.items():
        bench.build(rows, settings, workers=2, until="pack", model=model)
        datasets = [mmprep.PackedDataset(bench.out, augment_pixels=function) for function in FUNCTIONS]
        for dataset in datasets:
            epochs(dataset, 1)
        plain, identity, flip = bench.medians(*(partial(epochs, dataset) for dataset in datasets))
        table.append((title, plain.cpu / 3, identity.cpu / plain.cpu, flip.cpu / plain.cpu))
    torch.set_num_threads(threads)
    show("An epoch, to float32 model inputs", ("", "Plain: CPU s", "Identity: ratio", "Flip: ratio"), table)
