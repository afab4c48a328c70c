"""64 frames from a long video."""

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
    clip = write_video(bench.scratch / "20s.mp4", 600, (1280, 720), fps=30, options={"g": "120", "sc_threshold": "0"})
    short, long = (repeated(clip, bench.scratch / f"{minutes}min.mp4", 3 * minutes) for minutes in (2, 20))
    snapped, reference = FRAMES | {"video.snap_seconds": 2}, qwen_vl_utils()
    request = {"video": long, "nframes": 64, "min_pixels": 4096, "max_pixels": 131_072}
    measures = {
        "mmprep, snap_seconds = 2": lambda: bench.build([video_row(long)], snapped),
        "mmprep, the exact frames": lambda: bench.build([video_row(long)], FRAMES),
        "qwen-vl-utils on decord": lambda: timed(lambda: reference.fetch_video(request, image_patch_size=16)),
    }
    *costs, at_two = bench.best(*measures.values(), lambda: bench.build([video_row(short)], snapped))
    show(
        "64 frames from 20 minutes of 720p, with a keyframe every 4 s",
        ("", "CPU s", "× the first"),
        [(name, cost.cpu, cost.cpu / costs[0].cpu) for name, cost in zip(measures, costs, strict=True)],
    )
    peaks = [cost.worker_peak_bytes / 2**20 for cost in (at_two, costs[0])]
    show("The worker's peak memory", ("2 minutes: MiB", "20 minutes: MiB", "Ratio"), [(*peaks, peaks[1] / peaks[0])])
