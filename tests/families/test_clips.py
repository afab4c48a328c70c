import numpy as np
import pytest
import torch

from mmprep.errors import UsageError
from mmprep.media import decode
from mmprep.recipe.schema import ClipSettings
from mmprep.tasks.clip_sizes import clip_view
from tests.support.evaluate import InThisProcess
from tests.support.media import number_in, plain_decode, psnr, resized, write_video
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


def test_all_windows_but_the_last_with_centred_frames(clips, tmp_path):
    dataset = clips(windows="all", num_frames=8, context_frame=True)
    assert frames_of(dataset) == [list(range(3, 27, 3)), list(range(31, 63, 4)), list(range(73, 97, 3))]
    assert dataset.samples["part"].to_pylist() == [0, 1, 3]
    assert dataset.rejects.select(["part", "reason"]).to_pylist() == [{"part": 2, "reason": "window_too_short"}]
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
    rows += [{"video": "a.mp4", "parts": [{"start_frame": 60, "end_frame": 999, "text": "Late."}]}, {"video": "a.mp4"}]
    dataset = clips(rows, num_frames=4, min_fps=5, max_fps=60, min_seconds=2, caption_key="text", windows_key="parts")
    assert reasons(dataset) == {2: "fps_out_of_range", 3: "fps_out_of_range", 4: "window_too_short", 6: "no_caption"}
    assert warning_codes(dataset, 0) == warning_codes(dataset, 1) == {"row_disagrees"}
    assert frames_of(dataset) == [[0, 30, 60, 90], [60, 75, 90, 105]]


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


def test_a_part_in_seconds_is_refused_and_pixels_can_be_made_square(build, corpus):
    row = {"video": str(next(corpus.rglob("sar_2x1.mp4"))), "caption": "a"}
    dataset = build([row, row | {"video_start": 1}], None, task="clips", clips__num_frames=2)
    assert reasons(dataset) == {2: "bad_field"}
    height, width = dataset[0]["video"].shape[-2:]
    square = build(None, None, task="clips", clips__num_frames=2, video__square_pixels=True)
    assert square[0]["video"].shape[-2:] == (height, 2 * width)
