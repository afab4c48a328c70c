"""Odd videos, each against a start-to-end decode."""

import shutil
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from tests.support.media import number_in, numbered, plain_decode, psnr, resized, scene, write_video
from tests.support.rows import reasons, video_row, warning_codes

B_FRAMES = {"g": "12", "bf": "3", "b_strategy": "0", "sc_threshold": "0"}


def assert_right_frames(item, path, *, decibels=40):
    plain = plain_decode(path)
    assert (item.frame_indices[0], item.frame_indices[-1]) == (0, len(plain) - 1)
    for index, frame in zip(item.frame_indices, item.data, strict=True):
        assert psnr(frame, resized(plain[index], frame)) >= decibels, index


def remux(source, target, *, shift_seconds=0.0, stamps_in_decoding_order=False, prepare=None, **options):
    with av.open(str(source)) as old, av.open(str(target), "w", **options) as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        if prepare:
            prepare(stream)
        for packet in old.demux(video=0):
            if packet.size:
                shift = round(shift_seconds / packet.time_base)
                packet.pts = (packet.dts if stamps_in_decoding_order else packet.pts) + shift
                packet.dts += shift
                packet.stream = stream
                new.mux(packet)
    return target


def source_clip(folder):
    return write_video(folder / "source.mp4", 50, options=B_FRAMES)


def joined(folder, second_size):
    halves = [write_video(folder / f"{n}.ts", 20, size, seed=n) for n, size in enumerate([(96, 64), second_size])]
    (folder / "joined.ts").write_bytes(b"".join(half.read_bytes() for half in halves))
    return folder / "joined.ts"


def bad_tags(folder):
    path = remux(source_clip(folder), folder / "tags.mp4", prepare=lambda s: s.metadata.update(handler_name="QQQQQQ"))
    path.write_bytes(path.read_bytes().replace(b"QQQQQQ", b"\xff\xfe\xe9\xe9\xc3("))
    return path


def begins_within_a_gop(folder):
    data = write_video(folder / "whole.ts", 50, options={"g": "12", "bf": "0"}).read_bytes()
    (folder / "late.ts").write_bytes(data[len(data) // 188 // 3 * 188 :])
    return folder / "late.ts"


def tagged(colorspace, color_range=1, transfer=2):
    def prepare(stream):
        context = stream.codec_context
        context.colorspace, context.color_range, context.color_trc = colorspace, color_range, transfer

    return prepare


KINDS = {
    "a stream-copied cut": lambda f: remux(source_clip(f), f / "cut.mp4", shift_seconds=-0.7),
    "a late start": lambda f: remux(source_clip(f), f / "late.mkv", shift_seconds=8.3),
    "no duration": lambda f: write_video(f / "live.webm", 40, codec="libvpx", container_options={"live": "1"}),
    "fragments": lambda f: remux(
        source_clip(f), f / "f.mp4", container_options={"movflags": "frag_keyframe+empty_moov"}
    ),
    "AVI with B-frames": lambda f: write_video(f / "b.avi", 50, options=B_FRAMES),
    "MPEG-4 AVI": lambda f: write_video(f / "m.avi", 50, codec="mpeg4", options={"bf": "2"}),
    "stamped in decoding order": lambda f: remux(source_clip(f), f / "dts.mp4", stamps_in_decoding_order=True),
    "a bare stream": lambda f: write_video(f / "bare.h264", 40, fps=25, options=B_FRAMES),
    "interlaced": lambda f: write_video(f / "i.mts", 30, options={"flags": "+ildct+ilme"}, format="mpegts"),
    "intra refresh": lambda f: write_video(f / "r.mp4", 60, options={"intra-refresh": "1", "g": "15", "bf": "0"}),
    "a recording that begins within a GOP": begins_within_a_gop,
    "timestamps that start again": lambda f: joined(f, (96, 64)),
    "a size that changes": lambda f: joined(f, (160, 120)),
    "tags that are not UTF-8": bad_tags,
    "AV1": lambda f: write_video(f / "a.mkv", 20, codec="libsvtav1", options={"preset": "12"}),
    "VP9 of odd size": lambda f: write_video(f / "odd.webm", 20, (97, 65), codec="libvpx-vp9"),
    "10-bit HEVC": lambda f: write_video(f / "ten.mp4", 30, codec="libx265", pix_fmt="yuv420p10le"),
    "full-range BT.709": lambda f: write_video(f / "709.mp4", 20, prepare=tagged(1, 2)),
    "MPEG-2 program stream": lambda f: write_video(f / "p.mpg", 50, fps=25, codec="mpeg2video", options={"bf": "2"}),
    "a misleading name": lambda f: shutil.copy(source_clip(f), f / "concat:100%d [é] -i.jpg"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_frames_are_those_of_a_plain_decode(kind, build, tmp_path):
    path = KINDS[kind](tmp_path)
    dataset = build([video_row(path)], video__fps=7)
    item = dataset.media(0)[0]
    assert_right_frames(item, tmp_path / "source.mp4" if "name" in kind else path)
    assert item.timestamps_seconds[0] == 0 and not warning_codes(dataset, 0)


def test_the_media_table_says_which_path_served_each_file(build, tmp_path):
    build([video_row(source_clip(tmp_path)), video_row(KINDS["AVI with B-frames"](tmp_path))])
    assert build.table("media")["method"].to_pylist() == ["sparse", "sequential"]
    assert set(build.table("media")["backend"].to_pylist()) == {"pyav"}


def test_decord_outright_gives_the_right_frames(build, tmp_path):
    pytest.importorskip("decord")
    paths = [source_clip(tmp_path), KINDS["AVI with B-frames"](tmp_path)]
    dataset = build([video_row(path) for path in paths], decode__backend="decord")
    assert build.table("media")["backend"].to_pylist() == ["decord"] * 2
    for number, path in enumerate(paths):
        assert_right_frames(dataset.media(number)[0], path)


def test_decord_takes_what_the_first_backend_does_not_read(build, tmp_path):
    pytest.importorskip("decord")
    path = source_clip(tmp_path)
    path.write_bytes(path.read_bytes().replace(b"btrt", b"SA3D"))  # A malformed box that older FFmpeg skips.
    item = build([video_row(path)]).media(0)[0]
    assert build.table("media")["backend"].to_pylist() == ["decord"]
    assert [number_in(frame) for frame in item.data] == item.frame_indices
    assert not build.summary(decode__backend="pyav").published


def test_a_variable_rate_is_sampled_evenly_in_time(build, tmp_path):
    times = [*range(0, 1000, 20), *range(1000, 10_001, 250)]
    path = write_video(tmp_path / "vfr.mkv", milliseconds=times)
    dataset = build(
        [video_row(path), video_row({"video": str(path), "video_start": 5, "video_end": 8})], video__num_frames=6
    )
    whole, window = (dataset.media(number)[0] for number in range(2))
    assert whole.timestamps_seconds == pytest.approx([0, 2, 4, 6, 8, 10])
    assert [times[number_in(frame)] / 1000 for frame in whole.data] == whole.timestamps_seconds
    assert (window.timestamps_seconds[0], window.timestamps_seconds[-1]) == (5, 8)
    assert "variable_frame_rate" in warning_codes(dataset, 0)
    assert [index / whole.metadata["fps"] for index in whole.metadata["frames_indices"]] == whole.timestamps_seconds


@pytest.mark.parametrize("size", [(96, 64), (800, 448)])
@pytest.mark.parametrize(("degrees", "mirror"), [(90, False), (180, False), (-90, False), (0, True), (90, True)])
def test_a_rotated_video_is_upright(degrees, mirror, size, build, tmp_path):
    plain = write_video(tmp_path / "plain.mp4", 4, size)
    path = remux(plain, tmp_path / "turned.mov", prepare=lambda s: s.set_display_rotation(degrees, hflip=mirror))
    frame = build([video_row(path)], video__max_pixels=100_000).media(0)[0].data[0]
    expected = np.rot90(plain_decode(plain)[0], degrees // 90)[:, :: -1 if mirror else 1]
    assert (frame.shape[0] > frame.shape[1]) == (abs(degrees) == 90)
    assert psnr(frame, resized(expected, frame)) > 40


def test_colours_follow_the_streams_tags(build, tmp_path):
    with av.open(str(tmp_path / "709.mp4"), "w") as container:
        stream = container.add_stream("libx264", rate=5, width=640, height=480)
        tagged(1, 2)(stream)
        # The BT.709 full-range code for (200, 60, 40).
        planes = np.concatenate(
            [np.full(640 * 480 // share, value, np.uint8) for share, value in ((1, 88), (4, 102), (4, 199))]
        )
        for _ in range(4):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(planes.reshape(-1, 640), "yuv420p")))
        container.mux(stream.encode())
    rows = [video_row({"video": "709.mp4", "max_pixels": most}) for most in (10_000, 400_000)]
    dataset = build(rows)
    for number in range(2):
        assert dataset.media(number)[0].data.mean(axis=(0, 1, 2)) == pytest.approx([200, 60, 40], abs=3)


def test_pixels_that_are_not_square_are_corrected_on_request(build, tmp_path):
    path = write_video(
        tmp_path / "wide.mp4", 6, prepare=lambda s: setattr(s.codec_context, "sample_aspect_ratio", Fraction(2))
    )
    assert build([video_row(path)]).media(0)[0].data.shape[1:3] == (64, 96)
    assert build(None, video__square_pixels=True).media(0)[0].data.shape[1:3] == (64, 192)


def test_the_best_of_several_streams_is_taken_and_cover_art_is_no_video(build, tmp_path):
    with av.open(str(tmp_path / "two.mkv"), "w") as container:
        streams = [container.add_stream("libx264", rate=10, width=width, height=64) for width in (64, 128)]
        streams[0].disposition, streams[1].disposition = 0, av.stream.Disposition.default
        for number in range(10):
            for stream in streams:
                frame = numbered(number, np.asarray(scene(stream.codec_context.width, 64)))
                container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        for stream in streams:
            container.mux(stream.encode())
    with av.open(str(tmp_path / "song.mp3"), "w") as container:
        sound = container.add_stream("libmp3lame", rate=44_100, layout="mono")
        cover = container.add_stream("png", width=32, height=32, pix_fmt="rgb24")
        container.mux(cover.encode(av.VideoFrame.from_image(scene(32, 32))) + cover.encode())
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 44_100), np.int16), "s16p", "mono")
        silence.rate = 44_100
        container.mux(sound.encode(silence) + sound.encode())
    dataset = build([video_row("two.mkv"), video_row("song.mp3")])
    assert_right_frames(dataset.media(0)[0], tmp_path / "two.mkv")
    assert dataset.media(0)[0].data.shape[2] == 128
    assert "cover art" in dataset.rejects["message"][0].as_py()


@pytest.mark.parametrize(("frames", "indices"), [(1, [0, 0]), (3, [0, 2])])
def test_too_few_frames_are_clamped_and_padded(frames, indices, build, tmp_path):
    dataset = build([video_row(write_video(tmp_path / "few.mp4", frames))])
    assert dataset.media(0)[0].frame_indices == indices and warning_codes(dataset, 0) == {"frames_clamped"}


def test_a_frame_cap_lowers_the_stated_rate(build, tmp_path):
    dataset = build([video_row(write_video(tmp_path / "a.mp4", 200))], "qwen2_5_vl", video__max_frames=8)
    assert dataset[0]["second_per_grid_ts"].tolist() == [5.0] and warning_codes(dataset, 0) == {"frames_capped"}


@pytest.mark.parametrize("suffix", ["gif", "webp", "png"])
def test_an_animation_is_a_video_with_all_its_frames(suffix, build, tmp_path):
    frames = [Image.fromarray(numbered(number, np.asarray(scene(96, 64)))) for number in range(20)]
    frames[0].save(tmp_path / f"a.{suffix}", save_all=True, append_images=frames[1:], duration=200)
    item = build([video_row(f"a.{suffix}")]).media(0)[0]
    assert [number_in(frame) for frame in item.data] == item.frame_indices and len(item.data) == 8
    assert item.timestamps_seconds[-1] == pytest.approx(3.8)


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.mp4", {}), ("a.mp4", {"movflags": "faststart"}), ("a.mkv", {}), ("a.avi", {}), ("a.flv", {})],
)
def test_a_file_cut_off_halfway_is_used_only_for_a_range_that_it_holds(name, options, build, tmp_path):
    whole = write_video(tmp_path / name, 100, options=B_FRAMES, container_options=options)
    (tmp_path / "cut").write_bytes(whole.read_bytes()[: whole.stat().st_size // 2])
    rows = [video_row({"video": str(path), "video_end": 2}) for path in (whole, tmp_path / "cut")]
    dataset = build([*rows, video_row("cut"), video_row({"video": "cut", "video_end": 9})], video__fps=10)
    assert "../cut" in dataset.rejects["message"][0].as_py()
    if name == "a.mp4":
        assert set(reasons(dataset)) == {2, 3, 4}
    else:
        assert reasons(dataset) == {3: "ends_early", 4: "ends_early"}
        assert np.array_equal(dataset.media(0)[0].data, dataset.media(1)[0].data)


def test_a_range_may_pass_the_end_only_a_little(build, tmp_path):
    write_video(tmp_path / "a.mp4", 100)
    ranges = [(2, 10.7), (2, 12), (9, 10.7)]
    dataset = build([video_row({"video": "a.mp4", "video_start": start, "video_end": end}) for start, end in ranges])
    assert reasons(dataset) == {2: "ends_early", 3: "ends_early"} and not warning_codes(dataset, 0)
    assert [number_in(frame) for frame in dataset.media(0)[0].data[[0, -1]]] == [20, 99]


def test_a_video_that_is_its_rows_range_already_is_taken_whole(build, tmp_path):
    write_video(tmp_path / "a.mp4", 50)
    times = [(60, 65), (1, 3), (60, 90)]
    dataset = build([video_row("a.mp4", start_time=start, end_time=end) for start, end in times])
    ends = [[number_in(frame) for frame in dataset.media(number)[0].data[[0, -1]]] for number in range(2)]
    assert ends == [[0, 49], [10, 30]] and reasons(dataset) == {3: "empty_window"}


def test_frames_are_timed_at_their_stated_rate(build, tmp_path):
    (tmp_path / "frames").mkdir()
    for number in range(30):
        Image.fromarray(numbered(number, np.asarray(scene(96, 64)))).save(tmp_path / f"frames/{number}.png")
    rows = [video_row({"video": "frames", "video_start": 1} | rate) for rate in ({"sample_fps": 15}, {})]
    dataset = build([*rows, video_row("frames", processed_fps=15)])
    assert dataset.media(1)[0].timestamps_seconds[:2] == pytest.approx([0, 1 / 15])
    item = dataset.media(0)[0]
    assert number_in(item.data[0]) == 15 and item.timestamps_seconds[:2] == pytest.approx([1, 16 / 15])
    assert reasons(dataset) == {2: "bad_media_entry"}


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.avi", "hevc.mp4"])
def test_damage_within_never_gives_wrong_frames_in_silence(name, build, tmp_path):
    encoding = {"codec": "libx265"} if "hevc" in name else {"options": B_FRAMES}
    whole = write_video(tmp_path / name, 60, (320, 192), **encoding)
    data, sound = whole.read_bytes(), plain_decode(whole)
    for number in range(8):
        start = len(data) * (number + 1) // 11
        (tmp_path / f"{number}.bin").write_bytes(data[:start] + bytes(1500) + data[start + 1500 :])
    dataset = build([video_row(whole), *(video_row(f"{n}.bin") for n in range(8))], video__fps=10)
    assert dataset.rejects.num_rows
    for sample in range(dataset.samples.num_rows):
        item = dataset.media(sample)[0]
        assert all(psnr(frame, sound[number_in(frame)]) > 50 for frame in item.data)
        assert warning_codes(dataset, sample) or [number_in(frame) for frame in item.data] == list(range(60))


def test_a_path_is_only_ever_a_file(build, tmp_path):
    clip = write_video(tmp_path / "a.ts", 10)
    (tmp_path / "list.m3u8").write_text("#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\na.ts\n#EXT-X-ENDLIST\n")
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile a.ts\n")
    paths = [
        clip,
        "list.m3u8",
        "list.mp4",
        f"concat:{clip}|{clip}",
        "rtsp://127.0.0.1:9/a",
        "pipe:0",
        tmp_path,
        "/dev/zero",
    ]
    expected = ["protocol_refused"] * 2 + ["media_missing", "protocol_refused", "media_missing"] + ["not_a_file"] * 2
    assert list(reasons(build([video_row(path) for path in paths])).values()) == expected


def test_snapping_moves_frames_to_keyframes_without_repeats(build, tmp_path):
    path = write_video(tmp_path / "a.mp4", 200, options={"g": "20", "sc_threshold": "0"})
    for count, reach in ((6, 1.0), (6, 0.15), (40, 5.0)):
        exact = build([video_row(path)], video__num_frames=count).media(0)[0]
        item = build(None, video__num_frames=count, video__snap_seconds=reach).media(0)[0]
        numbers = [number_in(frame) for frame in item.data]
        assert numbers == sorted(set(numbers)) and item.timestamps_seconds == [number / 10 for number in numbers]
        moved = [(new, old) for new, old in zip(numbers, exact.frame_indices, strict=True) if new != old]
        assert moved and all(new % 20 == 0 and abs(new - old) <= 10 * reach for new, old in moved)


def test_clips_of_one_file_share_one_probe(build, tmp_path):
    write_video(tmp_path / "a.mp4", 100)
    starts = (0, 2, 3, 7, 50)
    dataset = build([video_row({"video": "a.mp4", "video_start": start, "video_end": start + 2}) for start in starts])
    assert (build.last.files_probed, build.last.media_decoded, reasons(dataset)) == (1, 4, {5: "empty_window"})
    for number, start in enumerate(starts[:4]):
        assert [number_in(frame) for frame in dataset.media(number)[0].data[[0, -1]]] == [10 * start, 10 * start + 20]
