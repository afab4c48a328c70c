from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import Image

from mmprep.config.recipe import ClipSettings
from mmprep.errors import UsageError, settings_in
from mmprep.media import decode
from mmprep.tasks.clip_sizes import clip_view
from tests.support.evaluate import InThisProcess
from tests.support.media import number_in, numbered, plain_decode, psnr, resized, scene, write_interlaced, write_video
from tests.support.rows import reasons, warning_codes

BOUNDS = [(0, 30), (30, 65), (65, 70), (70, 100), (100, 120)]
WINDOWS = [{"start_frame": start, "end_frame": end, "caption": f"from {start}"} for start, end in BOUNDS]


@pytest.fixture
def clips(build, tmp_path):
    write_video(tmp_path / "a.mp4", 120, (192, 108), options={"g": "25", "bf": "3"})
    default = [{"video": "a.mp4", "t2w_windows": WINDOWS}]

    def make(rows=default, **settings):
        return build(
            rows,
            None,
            task="clips",
            **{key if "__" in key or key == "seed" else f"clips__{key}": value for key, value in settings.items()},
        )

    return make


def frames_of(dataset):
    return [[number_in(frame) for frame in dataset.media(n)[0].data] for n in range(dataset.samples.num_rows)]


def test_all_windows_but_the_last_with_centred_frames(clips, build, tmp_path):
    dataset = clips(windows="all", num_frames=8, context_frame=True)
    assert frames_of(dataset) == [list(range(3, 27, 3)), list(range(31, 63, 4)), list(range(73, 97, 3))]
    assert dataset.samples["part"].to_pylist() == [0, 1, 3]
    assert dataset.rejects.select(["part", "reason"]).to_pylist() == [{"part": 2, "reason": "window_too_short"}]
    assert build.last.left_out == {"beyond_windows": 1}
    batch, plain = dataset[0], np.stack(plain_decode(tmp_path / "a.mp4"))
    assert batch["video"].dtype == torch.uint8 and batch["image_context"].shape == (3, 3, 1, 108, 192)
    assert batch["captions"] == [f"from {BOUNDS[window][0]}" for window in batch["window"]]
    assert np.array_equal(batch["video"].permute(0, 2, 3, 4, 1), plain[batch["frame_indices"]])
    assert torch.equal(batch["frame_indices"][:, [0, -1]], torch.stack([batch["first_frame"], batch["last_frame"]], 1))
    assert (batch["source_fps"] == 10).all()
    assert batch["achieved_fps"].tolist() == pytest.approx((10 / batch["frame_indices"].diff()[:, 0]).tolist())
    for window, context in zip(
        batch["window"], batch["image_context"][:, :, 0].permute(0, 2, 3, 1).numpy(), strict=True
    ):
        assert number_in(context) not in range(*BOUNDS[window]) and np.array_equal(context, plain[number_in(context)])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"num_frames": 4, "max_stride": 2}, [11, 13, 15, 17]),
        ({"num_frames": 4, "skip_first_frames": 9}, [9, 14, 19, 24]),
        ({"num_frames": 4, "every_frame": True}, list(range(30))),
        ({"skip_first_frames": 27}, [27, 28, 29]),
    ],
)
def test_frame_settings(settings, expected, clips):
    assert frames_of(clips(windows="all", **settings))[0] == expected


def test_one_window_is_a_seeded_choice_unless_the_row_fixes_it(clips):
    """The draws depend on the video's bytes, so there are enough of them to reach every window whatever those are."""
    rows = [{"video": "a.mp4", "t2w_windows": [w | {"caption": f"Row {n}."} for w in WINDOWS]} for n in range(80)]

    def windows(**settings):
        dataset = clips(rows, num_frames=8, **settings)
        return [dataset.sample(number)["window"].item() for number in range(len(rows))]

    chosen = windows(seed=5)
    assert set(chosen) == {0, 1, 3} and windows(seed=6) != chosen == windows(seed=5)
    assert set(windows(keep_last_window=True)) == {0, 1, 3, 4}
    dataset = clips(
        [{"video": "a.mp4", "t2w_windows": WINDOWS, "chunk_index": index} for index in (4, 2, 9)], num_frames=8
    )
    assert dataset.sample(0)["window"].item() == 4 and reasons(dataset) == {2: "window_too_short", 3: "bad_field"}


def test_filters_use_the_files_own_rate_and_warn_where_the_row_disagrees(clips, tmp_path):
    for name, fps, frames in (("slow", 4, 30), ("fast", 90, 30), ("brief", 10, 12)):
        write_video(tmp_path / f"{name}.mp4", frames, fps=fps)
    rows = [{"video": f"{name}.mp4", "text": "A clip.", "framerate": 24} for name in ("a", "slow", "fast", "brief")]
    rows += [{"video": "a.mp4", "parts": [{"start_frame": 60, "end_frame": 123, "text": "Late."}]}, {"video": "a.mp4"}]
    dataset = clips(rows, num_frames=4, min_fps=5, max_fps=60, min_seconds=2, caption_key="text", windows_key="parts")
    assert reasons(dataset) == {2: "fps_out_of_range", 3: "fps_out_of_range", 4: "window_too_short", 6: "no_caption"}
    assert [warning_codes(dataset, number) for number in range(2)] == [{"row_disagrees"}, set()]
    assert frames_of(dataset) == [[0, 30, 60, 90], [60, 75, 90, 105]]
    filters = {"clips.num_frames": 4, "clips.min_fps": 5, "clips.max_fps": 60, "clips.min_seconds": 2}
    for _ in range(2):  # The fast video is also brief.
        for message in dataset.rejects["message"].to_pylist():
            filters |= settings_in(message)
        dataset = clips(rows[:4], caption_key="text", **{key.replace(".", "__"): each for key, each in filters.items()})
    assert frames_of(dataset)[1:] == [[1, 8, 15, 22], [1, 8, 15, 22], [0, 3, 6, 9]]


@pytest.mark.parametrize(
    ("size", "resolution", "inside", "exact"),
    [
        ((1080, 1920), "480p", (468, 832), (480, 832)),
        ((1920, 1080), 720, (1252, 704), (1280, 704)),
        ((480, 640), "256", (240, 320), (256, 320)),
        ((600, 700), "512", (512, 597), (512, 640)),  # midway between 4:3 and 1:1
        ((341, 640), "256", (171, 320), (192, 320)),  # 170.5
    ],
)
def test_sizes(size, resolution, inside, exact):
    shapes = [
        clip_view(size, ClipSettings(resolution=resolution, fit=fit)).shape[1:] for fit in ("inside", "pad", "crop")
    ]
    assert shapes == [inside, exact, exact]


def test_padding_cropping_and_a_table_of_ones_own(clips, build, tmp_path):
    (tmp_path / "mine.toml").write_text('task = "clips"\n[clips.table.mine]\n"1.5:1" = [96, 64]\n')
    write_video(tmp_path / "tall.mp4", 8, (64, 96))
    rows = [{"video": name, "caption": "a"} for name in ("a.mp4", "tall.mp4", "a.mp4")]
    first = plain_decode(tmp_path / "a.mp4")[0]
    settings = {"recipe": str(tmp_path / "mine.toml"), "clips__resolution": "mine", "clips__num_frames": 2}
    dataset = build(rows, None, **settings, clips__fit="pad", clips__context_frame=True, clips__context_size="source")
    padded = dataset.media(0)[0].data[0]
    assert not padded[:5].any() and not padded[59:].any() and psnr(padded[5:59], resized(first, padded[5:59])) > 40
    shapes = {(tuple(batch["video"].shape), batch["image_context"].shape[3:]) for batch in dataset}
    assert shapes == {((2, 3, 2, 64, 96), (108, 192)), ((1, 3, 2, 96, 64), (96, 64))}
    cropped = build(None, None, **settings, clips__fit="crop").media(0)[0].data[0]
    assert psnr(cropped, resized(first, np.empty((64, 114, 3)))[:, 9:105]) > 40
    with pytest.raises(UsageError, match="480p"):
        clips(resolution="4k")


def test_every_window_and_context_frame_comes_from_one_pass(clips, build, monkeypatch):
    opened, real = [], decode.open_container
    monkeypatch.setattr(decode, "open_container", lambda file, **options: opened.append(file) or real(file, **options))
    monkeypatch.setattr(build, "executor", InThisProcess())
    assert clips(windows="all", num_frames=4, context_frame=True).samples.num_rows == 4 and len(opened) == 1


def test_a_short_window_names_the_length_that_fits(clips):
    dataset = clips(windows="all", num_frames=8)
    assert settings_in(dataset.rejects["message"][0].as_py()) == {"clips.num_frames": 5}
    assert frames_of(clips(windows="all", num_frames=5))[2] == list(range(65, 70))


def test_windows_that_are_not_chosen_are_counted(clips, build):
    assert clips(num_frames=8).samples.num_rows == 1 and build.last.left_out == {"beyond_windows": 4}


@pytest.mark.parametrize("fps", [Fraction(25, 2), 24, 30])
def test_the_recipe_keeps_real_motion_and_every_window(fps, build, tmp_path):
    write_video(tmp_path / "a.mp4", 260, fps=fps)
    windows = [{"start_frame": start, "end_frame": end, "caption": "a"} for start, end in ((0, 199), (199, 260))]
    dataset = build([{"video": "a.mp4", "t2w_windows": windows}], None, recipe="clips", clips__resolution=256)
    assert frames_of(dataset) == [list(range(75, 124)), list(range(205, 254))]
    assert dataset[0]["achieved_fps"].tolist() == [fps, fps]
    assert [warning_codes(dataset, number) for number in range(2)] == [{"frames_capped"}, set()]


def test_frame_numbers_of_another_file_are_rejected(clips):
    window = {"video": "a.mp4", "caption": "a", "start_frame": 30, "end_frame": 60}
    right = [{"fps": 10.01}, {"num_frames": 121}, {"num_frames": 30}, {"fps": 11, "num_frames": 120}]
    wrong = [{"fps": 30}, {"num_frames": 360}, {"end_frame": 150}]
    dataset = clips([window | stated for stated in right + wrong], num_frames=2)
    assert frames_of(dataset) == [[30, 45]] * 4 and reasons(dataset) == dict.fromkeys((5, 6, 7), "row_disagrees")


def test_a_range_in_seconds_is_the_rows_window(clips):
    row = {"video": "a.mp4", "caption": "a", "video_start": 2}
    dataset = clips([row | {"video_end": 4}, row, row | {"video_end": 20}, row | {"end_frame": 50}])
    assert frames_of(dataset) == [list(range(20, 40)), list(range(20, 120))]
    assert reasons(dataset) == {3: "ends_early", 4: "bad_field"}


def test_a_folder_or_a_list_of_frames_has_its_stated_rate(clips, tmp_path):
    (tmp_path / "frames").mkdir()
    names = [f"frames/{number}.png" for number in range(12)]
    for number, name in enumerate(names):
        Image.fromarray(numbered(number, np.asarray(scene(96, 64)))).save(tmp_path / name)
    windows = [{"start_frame": start, "end_frame": start + 6, "caption": "a"} for start in (0, 6)]
    videos = [{"video": "frames", "sample_fps": 15}, {"video": names, "fps": 15}, {"video": "frames"}]
    rows = [video | {"t2w_windows": windows} for video in videos]
    dataset = clips(rows, num_frames=3, context_frame=True, decode__store="compact")
    assert frames_of(dataset) == [[0, 2, 4]] * 2 and reasons(dataset) == {3: "bad_field"}
    assert dataset[0]["source_fps"].tolist() == [15, 15] and dataset[0]["achieved_fps"].tolist() == [7.5, 7.5]
    assert all(number_in(dataset.media(number)[1].data[0]) >= 6 for number in range(2))


def test_a_variable_rate_gives_frames_that_are_even_in_time(clips, tmp_path):
    write_video(tmp_path / "uneven.mp4", milliseconds=[0, 100, 200, 300, 400, 500, 1500])
    assert frames_of(clips([{"video": "uneven.mp4", "caption": "a"}])) == [[0, 2, 5, 5, 5, 5, 6]]


def test_a_clip_has_the_shape_that_a_player_shows(clips, tmp_path):
    """96×96 pixels that are 4:3 each are shown as 128×96."""
    aspect = Fraction(4, 3)
    write_video(
        tmp_path / "b.mp4", 4, (96, 96), prepare=lambda s: setattr(s.codec_context, "sample_aspect_ratio", aspect)
    )
    rows = [{"video": "b.mp4", "caption": "a"}]
    frame = clips(rows).media(0)[0].data[0]
    assert frame.shape == (96, 128, 3) and psnr(frame, resized(plain_decode(tmp_path / "b.mp4")[0], frame)) > 40
    assert clips(rows, resolution="480p").media(0)[0].data.shape[1:3] == (480, 640)


def test_interlaced_video_is_not_combed(clips, tmp_path):
    moments = write_interlaced(tmp_path / "fields.mp4")
    dataset = clips([{"video": "fields.mp4", "caption": "a"}], context_frame=True)
    assert psnr(np.stack(plain_decode(tmp_path / "fields.mp4")), moments) < 15
    assert psnr(dataset.media(0)[0].data, moments) > 30
    assert max(psnr(dataset.media(0)[1].data[0], moment) for moment in moments) > 30


@pytest.mark.parametrize(("size", "code"), [((1280, 720), (92, 105, 191)), ((640, 480), (102, 98, 191))])
def test_video_with_no_colour_tags_is_bt709_if_it_is_hd(size, code, clips, tmp_path):
    """The codes are those of (200, 60, 40) in BT.709 and in BT.601."""
    width, height = size
    planes = [np.full(width * height // share, value, np.uint8) for share, value in zip((1, 4, 4), code, strict=True)]
    with av.open(str(tmp_path / "untagged.mp4"), "w") as container:
        stream = container.add_stream("libx264", rate=5, width=width, height=height)
        frame = av.VideoFrame.from_ndarray(np.concatenate(planes).reshape(-1, width), "yuv420p")
        container.mux(stream.encode(frame) + stream.encode())
    pixels = clips([{"video": "untagged.mp4", "caption": "a"}], resolution=256).media(0)[0].data
    assert pixels.mean(axis=(0, 1, 2)) == pytest.approx([200, 60, 40], abs=3)
