"""Every window of every video, with a context frame."""

import decord

import mmprep
from benchmarks.common import show, timed

WINDOW = 64
SETTINGS = {
    "task": "clips",
    "clips.windows": "all",
    "clips.num_frames": 16,
    "clips.resolution": "256",
    "clips.context_frame": True,
}


def run(bench):
    rows = []
    for path in bench.videos:
        frames = len(decord.VideoReader(path))
        bounds = [{"start_frame": at, "end_frame": at + WINDOW} for at in range(0, frames, WINDOW)]
        rows.append({"video": path, "caption": "A clip.", "t2w_windows": bounds})
    bench.build(rows, SETTINGS, model=False, until="pack")
    dataset, requests = mmprep.PackedDataset(bench.out), []
    for sample, line in enumerate(dataset.samples["line"].to_pylist()):
        clip, context = dataset.media(sample)
        requests.append((bench.videos[line - 1], clip.data.shape[1:3], clip.frame_indices + context.frame_indices))

    def each_window():
        for path, (height, width), indices in requests:
            decord.VideoReader(path, width=width, height=height, num_threads=1).get_batch(indices).asnumpy()

    ours, theirs = bench.medians(lambda: bench.build(rows, SETTINGS, model=False), lambda: timed(each_window))
    show(
        f"{len(requests)} windows of {WINDOW} frames: 16 frames and a context frame from each",
        ("mmprep: CPU s", "decord, a reader for each window: CPU s", "Ratio"),
        [(ours.cpu, theirs.cpu, theirs.cpu / ours.cpu)],
    )
