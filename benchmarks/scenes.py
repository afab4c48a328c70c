"""Finding a video's scenes, against decoding it and doing nothing with the frames."""

import av

from benchmarks.common import show, timed
from mmprep.io.media_files import file_at
from mmprep.media.probe import probe


def bare_decode(paths):
    for path in paths:
        with av.open(path) as container:
            container.streams.video[0].thread_count = 1
            for _ in container.decode(video=0):
                pass


def run(bench):
    bare, ours = bench.medians(
        lambda: timed(lambda: bare_decode(bench.videos)),
        lambda: timed(lambda: [probe(file_at("video", path), "auto", scans=True) for path in bench.videos]),
    )
    show(
        "Finding scenes", ("Bare decode: CPU s", "mmprep: CPU s", "Ratio"), [(bare.cpu, ours.cpu, ours.cpu / bare.cpu)]
    )
