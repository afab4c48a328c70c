"""A video build through the processor family, and an epoch from it, against that processor with its own decoding."""

import torch
from transformers import AutoProcessor
from transformers.video_utils import load_video

import mmprep
from benchmarks.common import show, timed
from tests.support import processor_checkpoints
from tests.support.rows import video_row

FPS = 2
EPOCHS = 5


def run(bench):
    model = processor_checkpoints.make("internvl", bench.scratch / "internvl", None)
    processor, rows = AutoProcessor.from_pretrained(model), [video_row(path) for path in bench.videos]
    settings = {"video.fps": FPS, "video.max_frames": 128, "pack.seq_len": 65_536}
    preload = ("mmprep.oracles.trial.trial", type(processor).__module__)
    counts = []

    def build():
        cost = bench.build(rows, settings, until="pack", model=model, preload=preload, after_trial=True)
        counts[:] = [
            len(item.frame_indices) for row in range(len(rows)) for item in mmprep.PackedDataset(bench.out).media(row)
        ]
        return cost

    def online(backend):
        for path, count in zip(bench.videos, counts, strict=True):
            frames, about = load_video(path, num_frames=count, backend=backend)
            inputs = processor(text="<video>", videos=[frames], video_metadata=[about], return_tensors="pt")
            assert len(inputs["pixel_values"]) == count

    def stored():
        for _ in range(EPOCHS):
            assert sum(len(batch["pixel_values"]) for batch in mmprep.PackedDataset(bench.out)) == sum(counts)

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as in a worker
    backends = ["pyav", *(["torchcodec"] if has_torchcodec() else [])]
    peers = [lambda backend=backend: timed(lambda: online(backend)) for backend in backends]
    ours, epochs, *theirs = bench.medians(build, lambda: timed(stored), *peers)
    torch.set_num_threads(threads)
    show(
        f"{len(rows)} videos and {sum(counts)} frames, with InternVL's processor",
        ("The processor, decoding with", "CPU s", f"The build's share ({ours.cpu:.1f} s)", "An epoch's share"),
        [
            (backend, cost.cpu, ours.cpu / cost.cpu, f"1/{cost.cpu * EPOCHS / epochs.cpu:.0f}")
            for backend, cost in zip(backends, theirs, strict=True)
        ],
    )


def has_torchcodec():
    try:
        import torchcodec.decoders  # noqa: F401
    except (ImportError, RuntimeError, OSError):
        print("torchcodec is left out: it needs the system's FFmpeg libraries (Debian: apt-get install ffmpeg).")
        return False
    return True
