"""Clips at a fixed rate, in buckets, and cut at scenes."""

import av
import numpy as np
import pytest
import scenedetect
from hypothesis import given
from hypothesis import strategies as st

from mmprep.config.recipe import ClipSettings
from mmprep.errors import UsageError
from mmprep.tasks.clip_sizes import clip_view
from tests.support.footage import opening_of, panning, write_frames
from tests.support.media import number_in, psnr, scene, write_video
from tests.support.rows import reasons

CLIPS = {"model": None, "task": "clips", "clips__windows": "all"}


def row(path, caption="A picture moves."):
    return {"video": str(path), "caption": caption}


def frames_of(dataset):
    return [dataset.media(sample)[0].frame_indices for sample in range(dataset.samples.num_rows)]


@pytest.mark.parametrize(
    "timing",
    [
        {"frames": 130, "fps": "30000/1001"},
        {"frames": 50, "fps": 12},
        {"milliseconds": np.cumsum([0, *[20] * 60, *[90] * 30, *[33] * 20]).tolist()},
        {"milliseconds": np.cumsum([0, *[25] * 10, *[45] * 10] * 6 + np.r_[0, [1] * 125]).tolist()},
    ],
    ids=["steady", "slow", "variable", "nearly steady"],
)
def test_frames_are_those_nearest_to_the_asked_times(build, tmp_path, timing):
    path = write_video(tmp_path / "a.mp4", **timing)
    with av.open(str(path)) as container:
        times = np.array([frame.time for frame in container.decode(video=0)])
    times -= times[0]
    dataset = build([row(path)], **CLIPS, clips__fps=16, clips__num_frames=[9, 17])
    shown = [[number_in(frame) for frame in dataset.media(sample)[0].data] for sample in range(len(dataset.samples))]
    assert shown == frames_of(dataset) and set(map(len, shown)) <= {9, 17}
    taken = np.concatenate(shown)
    assert len(taken) > 16 * times[-1] - 9

    def is_nearest_from(step):
        distances = np.abs(times - (step + np.arange(len(taken)))[:, None] / 16)
        return (distances[np.arange(len(taken)), taken] <= distances.min(axis=1) + 1e-5).all()

    assert any(map(is_nearest_from, range(5)))
    assert dataset[0]["achieved_fps"][0] == 16


def test_cuts_agree_with_scenedetect_and_no_clip_crosses_one(build, corpus, tmp_path):
    paths = [*sorted(corpus.glob("intel-sample-videos/*.mp4")), *sorted(corpus.glob("sam2/**/*.mp4"))]
    shots = [opening_of(path, 30 + 7 * number, (320, 180)) for number, path in enumerate(paths[:8])]
    joined = write_frames(tmp_path / "joined.mp4", [frame for shot in shots for frame in shot])
    theirs = [start.frame_num for start, _ in scenedetect.detect(str(joined), scenedetect.AdaptiveDetector())]
    assert theirs == np.cumsum([0, *map(len, shots[:-1])]).tolist() and len(theirs) > 4
    settings = CLIPS | {"clips__scenes": True, "clips__keep_frozen": True, "clips__pixels": 1024}
    assert [frames[0] for frames in frames_of(build([row(joined)], **settings))] == theirs
    clips = frames_of(build(None, **settings, clips__fps=16, clips__num_frames=[9, 17]))
    scenes = [set(np.searchsorted(theirs, frames, "right")) for frames in clips]
    assert set(map(len, scenes)) == {1} and len(set.union(*scenes)) == len(theirs) < len(clips)


def test_black_frozen_and_short_scenes_are_left_out_one_by_one(build, tmp_path):
    black, frozen = [np.zeros((64, 96, 3), np.uint8)] * 20, panning(1, 1) * 20
    path = write_frames(tmp_path / "a.mp4", [*panning(0, 20), *black, *frozen, *panning(2, 6), *panning(3, 20)])
    settings = CLIPS | {"clips__scenes": True, "clips__fps": 24, "clips__num_frames": [17]}
    assert [frames[0] for frames in frames_of(build([row(path)], **settings))] == [1, 67]
    assert (build.last.left_out, build.last.rejected) == ({"too_short": 1, "black": 1, "frozen": 1}, 0)
    assert build.last.warnings == {"caption_shared": 2}
    assert [frames[0] for frames in frames_of(build(None, **settings, clips__keep_frozen=True))] == [1, 41, 67]
    assert build.last.files_probed == 0


def test_rows_that_lose_a_scene_still_count_as_good_ones(build, tmp_path):
    path = write_frames(tmp_path / "a.mp4", [*panning(0, 20), *panning(1, 4)])
    rows = [row(path, f"Number {number}.") for number in range(30)] + [row("gone.mp4")]
    assert build.summary(rows, **CLIPS, clips__scenes=True, clips__num_frames=17, max_rejects=0.05).published


def test_stills_are_mixed_with_clips_and_a_batch_holds_one_bucket(build, tmp_path):
    (folder := tmp_path / "data").mkdir()
    for name, size, frames in (("a", (160, 90), 20), ("b", (320, 180), 20), ("c", (160, 90), 7), ("d", (64, 96), 20)):
        write_video(folder / f"{name}.mp4", frames, size)
    scene(200, 200).save(folder / "e.png")
    for name in "abcde":
        (folder / f"{name}.txt").write_text(name)
    settings = CLIPS | {"manifests": [folder], "clips__pixels": 64 * 64, "clips__multiple": 16}
    dataset = build(None, **settings, clips__num_frames=[1, 5, 17])
    assert {"".join(sorted(batch["captions"])): tuple(batch["video"].shape) for batch in dataset} == {
        "ab": (2, 3, 17, 48, 80),
        "c": (1, 3, 5, 48, 80),
        "d": (1, 3, 17, 80, 48),
        "e": (1, 3, 1, 64, 64),
    }
    assert psnr(dataset.media(4)[0].data[0], scene(200, 200).resize((64, 64))) > 40
    assert reasons(build(None, **settings, clips__num_frames=17)) == {5: "window_too_short"}
    assert build.last.settings == {"clips.num_frames": [1, 17]} and build.last.left_out == {"too_short": 1}


@given(st.integers(120, 2000), st.floats(0.4, 2.5), st.sampled_from([8, 16, 32]))
def test_a_bucket_has_about_the_area_and_the_clips_own_ratio(height, ratio, multiple):
    view = clip_view((height, round(height * ratio)), ClipSettings(pixels=399_360, multiple=multiple))
    (_, *sides), scaled = view.shape, view.sizes[0]
    assert sides[0] % multiple == sides[1] % multiple == 0 and 0.88 < np.prod(sides) / 399_360 <= 1
    assert scaled[0] >= sides[0] and scaled[1] >= sides[1] and np.prod(sides) / np.prod(scaled) > 0.93


def test_wide_video_gets_the_size_that_wan_is_trained_on():
    assert clip_view((1080, 1920), ClipSettings(pixels=399_360, multiple=16)).shape[1:] == (480, 832)


def test_a_resolution_that_is_no_multiple_is_refused(build):
    with pytest.raises(UsageError, match="1280×720, and each side must be a multiple of 32"):
        build([row("a.mp4")], **CLIPS, clips__resolution="720p", clips__fit="crop", clips__multiple=32)
