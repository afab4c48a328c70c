"""A video build through the processor family, and an epoch from it, against that processor with its own decoding."""

import torch
from transformers import AutoProcessor

import mmprep
from benchmarks.common import show, timed
from tests.support import processor_checkpoints
from tests.support.reference import with_parts
from tests.support.rows import video_row

FPS = 2
EPOCHS = 5


def run(bench):
    model = processor_checkpoints.make("internvl", bench.scratch / "internvl", None)
    processor, rows = AutoProcessor.from_pretrained(model), [video_row(path) for path in bench.videos]
    settings = {"video.fps": FPS, "video.max_frames": 128, "pack.seq_len": 65_536}
    preload = ("mmprep.build.processor_trial.trial", type(processor).__module__)
    counts = []

    def build():
        cost = bench.build(rows, settings, until="pack", model=model, preload=preload, after_trial=True)
        counts[:] = [
            len(item.frame_indices) for row in range(len(rows)) for item in mmprep.PackedDataset(bench.out).media(row)
        ]
        return cost

    def online():
        for row, count in zip(rows, counts, strict=True):
            options = {"num_frames": count, "do_sample_frames": True}
            inputs = processor.apply_chat_template(
                with_parts(row), tokenize=True, return_dict=True, return_tensors="pt", processor_kwargs=options
            )
            assert len(inputs["pixel_values"]) == count

    def stored():
        for _ in range(EPOCHS):
            assert sum(len(batch["pixel_values"]) for batch in mmprep.PackedDataset(bench.out)) == sum(counts)

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as in a worker
    ours, theirs, epochs = bench.medians(build, lambda: timed(online), lambda: timed(stored))
    torch.set_num_threads(threads)
    costs = {"The processor, decoding online": theirs.cpu, "The build": ours.cpu, "An epoch": epochs.cpu / EPOCHS}
    show(
        f"{len(rows)} videos and {sum(counts)} frames, with InternVL's processor",
        ("", "CPU s", "Share of the processor's"),
        [(name, cpu, f"{cpu / theirs.cpu:.3f}") for name, cpu in costs.items()],
    )
