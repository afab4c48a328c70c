"""Videos with cuts, black stretches and frozen ones."""

from itertools import islice

import av
import numpy as np

from tests.support.media import scene


def panning(seed, frames, size=(96, 64)):
    """A camera moves slowly over a picture. Each seed has a tint of its own."""
    tint = np.roll([1.0, 0.6, 0.2], seed)
    picture = (np.asarray(scene(size[0] + frames, size[1], seed)) * tint).astype(np.uint8)
    return [picture[:, step // 2 :][:, : size[0]] for step in range(frames)]


def opening_of(path, frames, size):
    with av.open(str(path)) as container:
        decoded = islice(container.decode(video=0), frames)
        return [frame.to_ndarray(width=size[0], height=size[1], format="rgb24") for frame in decoded]


def write_frames(path, frames, fps=24):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=fps, options={"preset": "veryfast", "crf": "18"})
        stream.height, stream.width, _ = frames[0].shape
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24")))
        container.mux(stream.encode())
    return path
