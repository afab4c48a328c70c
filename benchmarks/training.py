"""A DataLoader's rate, the balance between ranks, and resuming a large sampler."""

import itertools

import numpy as np
import pyarrow as pa
from torch.utils.data import DataLoader, Dataset, Subset
from transformers import AutoProcessor

import mmprep
from benchmarks.common import SETTINGS, VIDEO, qwen_vl_utils, show, timed
from tests.support.reference import qwen_inputs
from tests.support.rows import video_row

WORKERS = 2


class Online(Dataset):
    def __init__(self, rows, model):
        self.rows, self.processor = rows, AutoProcessor.from_pretrained(model)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, number):
        return dict(qwen_inputs(self.processor, self.rows[number], video=VIDEO)[0])


def samples_a_second(dataset, epochs, samples):
    repeated = Subset(dataset, list(range(len(dataset))) * epochs)
    loader = DataLoader(repeated, batch_size=None, num_workers=WORKERS, multiprocessing_context="fork")
    return samples * epochs / timed(lambda: sum(1 for _ in loader)).wall


def with_packs(bench, count):
    """Return the dataset with a made-up list of packs in place of its own: a sampler reads nothing else."""
    random = np.random.default_rng(0)
    kinds, visual = random.choice(4, count, p=[0.1, 0.4, 0.3, 0.2]), random.integers(300, 7500, count)
    images = np.select([kinds == 1, kinds == 3], [visual, visual // 3])
    columns = {"group": pa.repeat("", count), "image_tokens": images, "audio_tokens": np.zeros(count, np.int64)}
    columns["video_tokens"] = np.where(kinds > 1, visual - images, 0)
    dataset, packs = mmprep.PackedDataset(bench.out), pa.table(columns)
    dataset.stored.reader.catalog.pack_list, dataset.stored.packs.rows = lambda _: packs, count
    return dataset, images + columns["video_tokens"]


def run(bench):
    rows = [video_row(path) for path in bench.videos]
    bench.build(rows, SETTINGS | {"pack.seq_len": 16_384, "pack.max_samples": 1}, workers=2, until="pack")
    qwen_vl_utils()
    online = samples_a_second(Online(rows, bench.model), 2, len(rows))
    rates = {
        kind: samples_a_second(mmprep.PackedDataset(bench.out, pixels=kind), 20, len(rows))
        for kind in ("float32", "uint8")
    }
    table = [
        ("Decoding online", online, 1.0),
        *((f"PackedDataset, {kind}", rate, rate / online) for kind, rate in rates.items()),
    ]
    show(f"Through a DataLoader with {WORKERS} workers", ("", "Samples a second", "Ratio"), table)

    dataset, visual = with_packs(bench, 10_000)
    ours = np.array([list(mmprep.PackSampler(dataset, rank, 8)) for rank in range(8)]).T
    waits = []
    for steps in (ours, np.random.default_rng(0).permutation(10_000).reshape(-1, 8)):
        loads = visual[steps][visual[steps].any(axis=1)]
        waits.append(f"{(loads.max(axis=1) / loads.mean(axis=1) - 1).mean():.1%}")
    show("The slowest of 8 ranks' visual tokens over its step's mean", ("PackSampler", "Shuffled"), [waits])

    dataset, _ = with_packs(bench, 10_000_000)
    sampler = mmprep.PackSampler(dataset, 0, 8)
    sum(itertools.islice(sampler, 500_000))

    def resume(world_size):
        resumed = mmprep.PackSampler(dataset, 0, world_size)
        resumed.load_state_dict(sampler.state_dict())
        next(iter(resumed))

    seconds = [timed(lambda size=size: resume(size)).wall for size in (8, 6)]
    show("Resuming over ten million packs: s", ("At the same world size", "At another"), [seconds])
