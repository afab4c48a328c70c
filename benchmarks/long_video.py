"""64 frames from a long video."""

from functools import partial

import av

from benchmarks.common import qwen_vl_utils, show, timed
from tests.support.media import write_video
from tests.support.rows import video_row

FRAMES = {"video.num_frames": 64, "video.max_pixels": 131_072, "video.total_pixels": 2**27}


def repeated(clip, path, times):
    """Copy a clip's packets `times` over, which is far quicker than encoding as much."""
    with av.open(str(path), "w") as target:
        for turn in range(times):
            with av.open(str(clip)) as source:
                stream = source.streams.video[0]
                copy = target.streams[0] if turn else target.add_stream_from_template(stream)
                for packet in source.demux(stream):
                    if packet.size:
                        packet.pts, packet.dts = (time + turn * stream.duration for time in (packet.pts, packet.dts))
                        packet.stream = copy
                        target.mux(packet)
    return str(path)


def run(bench):
    reference, rows = qwen_vl_utils(), []
    for gop in (250, 120):  # x264's default, and about half of it
        options = {"g": str(gop), "sc_threshold": "0"}
        clip = write_video(bench.scratch / "clip.mp4", 2 * gop, (1280, 720), fps=30, options=options)
        short, long = (
            repeated(clip, bench.scratch / f"{minutes}.mp4", round(minutes * 900 / gop)) for minutes in (2, 20)
        )
        snapped = FRAMES | {"video.snap_seconds": gop / 60 + 0.1}
        request = {"video": long, "nframes": 64, "min_pixels": 4096, "max_pixels": 131_072}
        ours, exact, at_two, theirs = bench.medians(
            partial(bench.build, [video_row(long)], snapped),
            partial(bench.build, [video_row(long)], FRAMES),
            partial(bench.build, [video_row(short)], snapped),
            partial(timed, partial(reference.fetch_video, request, image_patch_size=16)),
        )
        peaks = [cost.worker_peak_bytes / 2**20 for cost in (at_two, ours)]
        rows.append((gop, ours.cpu, exact.cpu, theirs.cpu, theirs.cpu / ours.cpu, *peaks))
    columns = ("GOP", "Snapped", "Exact frames", "qwen-vl-utils", "× snapped", "Peak MiB, 2 min", "Peak MiB, 20 min")
    show("64 frames from 20 minutes of 720p: CPU s", columns, rows)
