"""Clips with each frame's number drawn in it: the frames that come back must be the ones asked for."""

import io
import random

import av
import pytest

from mmprep.media import container
from mmprep.media.types import Plan, View
from mmprep.media.video import probing
from mmprep.media.video.frame_renderer import FrameRenderer
from tests.support.decoding import frames_at_full_size
from tests.support.media import number_in, plain_decode, psnr, resized, scene, write_video


def random_encoding(draw):
    gop, b_frames, is_open = draw.choice([1, 5, 12, 250]), draw.choice([0, 1, 3]), draw.randrange(2)
    x264 = f"keyint={gop}:bframes={b_frames}:open-gop={is_open}:b-adapt=0:ref={draw.choice([1, 4])}:scenecut=0"
    x265 = f"log-level=0:keyint={gop}:bframes={b_frames}:open-gop={is_open}:temporal-layers={draw.choice([0, 3])}"
    simple = {"g": str(gop), "bf": str(b_frames)}
    return draw.choice(
        [
            *[("libx264", {"x264-params": x264}, ["mp4", "mkv", "ts", "flv", "avi", "mov", "nut"])] * 4,
            *[("libx265", {"x265-params": x265}, ["mp4", "mkv", "ts"])] * 2,
            ("mpeg4", simple, ["mp4", "avi", "mkv"]),
            ("mpeg2video", simple, ["ts", "mkv", "mpg"]),
            ("libvpx", {"g": str(gop), "cpu-used": "8"}, ["webm", "ivf"]),
            ("libvpx-vp9", {"g": str(gop), "cpu-used": "8"}, ["webm", "mp4"]),
        ]
    )


@pytest.mark.parametrize("seed", range(60))
def test_the_frames_that_come_back_are_the_ones_asked_for(seed, tmp_path, monkeypatch):
    draw = random.Random(seed)
    codec, options, suffixes = random_encoding(draw)
    count, suffix = draw.choice([1, 2, 17, 70, 90]), draw.choice(suffixes)
    variable = suffix in ("mp4", "mkv", "webm") and "mpeg" not in codec and draw.random() < 0.3
    times = sorted(draw.sample(range(0, 20_000, 10), count)) if variable else None
    path = write_video(tmp_path / f"clip.{suffix}", count, fps=25, codec=codec, options=options, milliseconds=times)
    monkeypatch.setattr(probing, "_INDEX_ABOVE_FRAMES", draw.choice([0, 2000]))
    plain = plain_decode(path)

    def choose(frames):
        return [sorted(draw.choices(range(frames), k=draw.randint(1, 9))) for _ in range(3)] + [[frames - 1]]

    found, items = frames_at_full_size(path, choose, threads=draw.choice([1, 1, 3]))
    assert found.frames == len(plain) and len(items) == 4
    for indices, item in items:
        assert [number_in(frame) for frame in item.data] == [number_in(plain[index]) for index in indices]
        assert all(psnr(frame, plain[index]) > 90 for frame, index in zip(item.data, indices, strict=True))


def test_a_window_of_a_long_video_reads_only_that_part(tmp_path, monkeypatch):
    path = write_video(
        tmp_path / "long.mp4", 4000, fps=25, options={"g": "50", "preset": "ultrafast", "bf": "2", "crf": "12"}
    )
    read = []

    class Counting(io.FileIO):
        def read(self, size):
            read.append(len(data := super().read(size)))
            return data

    monkeypatch.setattr(container, "open_media", lambda file: Counting(file.location))
    found, [(indices, item)] = frames_at_full_size(path, lambda frames: [[3010, 3033, 3071]])
    assert (found.frames, item.method) == (4000, "sparse")
    assert [number_in(frame) for frame in item.data] == list(indices)
    assert sum(read) < path.stat().st_size / 4


@pytest.mark.parametrize("pix_fmt", ["yuv420p", "yuv444p", "yuv420p10le"])
def test_resizing_equals_pillows_at_every_width(pix_fmt):
    for width in range(90, 114):
        frame = av.VideoFrame.from_image(scene(width, 60 + width % 3)).reformat(format=pix_fmt)
        for size in ((32, 64), (96, 160)):
            ours = FrameRenderer()(frame, Plan("video", views=(View((size,)),)))[0]
            assert psnr(ours, resized(frame.to_ndarray(format="rgb24"), ours)) > 43, (width, size)
