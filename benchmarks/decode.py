"""Decode and resize. Ours includes probing, hashing and writing the shards; the peers only return frames."""

from functools import partial

import av

import mmprep
from benchmarks.common import SETTINGS, VIDEO, Cost, qwen_vl_utils, show, timed
from tests.support.rows import video_row


def needed_runs(stream, frame_indices):
    """Return the times of the wanted frames, and the packets from each keyframe to the last wanted frame after it."""
    packets = [packet for packet in stream.container.demux(stream) if packet.size]
    times = sorted(packet.pts for packet in packets if not packet.is_discard)
    wanted, runs, unfed = {times[index] for index in frame_indices}, [], []
    for packet in packets:
        if packet.is_keyframe:
            runs.append([])
            unfed = []
        unfed.append(packet)
        if packet.pts in wanted:
            runs[-1] += unfed
            unfed = []
    return wanted, [run for run in runs if run]


def bare_ffmpeg(paths, items):
    """Time the decoder alone, on one thread. It skips frames that nothing refers to, and its packets are in memory."""
    cpu = wall = 0.0
    for path, item in zip(paths, items, strict=True):
        with av.open(path) as container:
            stream = container.streams.video[0]
            stream.codec_context.thread_count = 1
            cost = timed(partial(decode_runs, stream.codec_context, *needed_runs(stream, item.frame_indices)))
        cpu, wall = cpu + cost.cpu, wall + cost.wall
    return Cost(cpu, wall)


def decode_runs(decoder, wanted, runs):
    seen = set()
    for run in runs:
        for packet in [*run, None]:
            decoder.skip_frame = "DEFAULT" if packet is None or packet.pts in wanted else "NONREF"
            seen.update(frame.pts for frame in decoder.decode(packet))
        decoder.flush_buffers()
    assert wanted <= seen, "The bare decoder is for videos with closed GOPs."


def torchcodec_peer(paths, items):
    try:
        from torchcodec.decoders import VideoDecoder
        from torchcodec.transforms import Resize

        VideoDecoder(paths[0])  # Only now does it look for FFmpeg.
    except (ImportError, RuntimeError, OSError):
        print("torchcodec is left out: it needs the system's FFmpeg libraries (Debian: apt-get install ffmpeg).")
        return None

    def decode():
        for path, item in zip(paths, items, strict=True):
            decoder = VideoDecoder(path, num_ffmpeg_threads=1, transforms=[Resize(item.data.shape[1:3])])
            assert len(decoder.get_frames_at(item.frame_indices).data) == len(item.data)

    return lambda: timed(decode)


def whole_command(bench, workers):
    flags = [word for key, value in SETTINGS.items() for word in ("--set", f"{key}={value}")]
    return bench.command(bench.scratch / "manifest.jsonl", *flags, workers=workers, stage="decode")


def run(bench):
    rows, reference = [video_row(path) for path in bench.videos], qwen_vl_utils()
    bench.build(rows, SETTINGS | {"pack.seq_len": 16_384}, workers=2, until="pack")
    dataset = mmprep.PackedDataset(bench.out)
    items = [dataset.media(sample)[0] for sample in range(len(rows))]

    def fetch():
        for path, item in zip(bench.videos, items, strict=True):
            frames = reference.fetch_video({"video": path, **VIDEO}, image_patch_size=16)
            assert frames.permute(0, 2, 3, 1).shape == item.data.shape

    measures = {
        "mmprep": lambda: bench.build(rows, SETTINGS),
        "FFmpeg's bare decode of the needed packets": lambda: bare_ffmpeg(bench.videos, items),
        "qwen-vl-utils on decord": lambda: timed(fetch),
    }
    if peer := torchcodec_peer(bench.videos, items):
        measures["torchcodec with its Resize, one thread"] = peer
    costs = bench.medians(*measures.values())
    one, two = bench.medians(*(partial(bench.build, rows, SETTINGS, workers=count) for count in (1, 2)))
    command_one, command_two = bench.medians(*(partial(whole_command, bench, count) for count in (1, 2)))
    show(
        f"Decode: {len(rows)} videos, {sum(len(item.data) for item in items)} frames kept",
        ("", "CPU s", "× mmprep", "mmprep's share"),
        [
            (name, cost.cpu, cost.cpu / costs[0].cpu, costs[0].cpu / cost.cpu)
            for name, cost in zip(measures, costs, strict=True)
        ],
    )
    show(
        "Workers",
        ("Wall s", "One", "Two", "Speed-up"),
        [
            ("The build, after imports", one.wall, two.wall, one.wall / two.wall),
            ("The whole command", command_one.wall, command_two.wall, command_one.wall / command_two.wall),
        ],
    )
