"""No media stands in both splits."""

import shutil
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mmprep
from mmprep.media.files import content_id
from mmprep.media.types import MediaFile
from mmprep.work.splits import conflicting_uses, split_point_of
from tests.support.media import scene, write_video
from tests.support.rows import chat, image_row, reasons, video_row

TALK = Path(__file__).parents[1] / "release/0.1.0/media/talk.mkv"


def point(path, kind):
    return split_point_of(content_id(MediaFile(kind, str(path), path.stat().st_size)))


@pytest.fixture
def image(tmp_path):
    """Return a function that makes a new image whose rows are held out, or not, at a share of 0.5."""
    seeds = count()

    def make(*, held_out):
        for seed in seeds:
            scene(64, 64, seed).save(path := tmp_path / f"{seed}.png")
            if (point(path, "image") < 0.5) == held_out:
                return str(path)

    return make


def test_the_row_that_bridges_is_rejected_in_any_order(build, image, tmp_path):
    video = write_video(tmp_path / "v.mp4", 12, (64, 64))
    copy = str(shutil.copy(video, tmp_path / "copy.mp4"))
    side = point(video, "video") < 0.5
    rows = [
        video_row(video, id="video"),
        chat(
            "<image><video>", "A.", images=[image(held_out=not side)], videos=[{"video": copy, "fps": 4}], id="bridge"
        ),
        chat("<image><video>", "B.", images=[image(held_out=side)], videos=[copy], id="same side"),
        chat("<image><image>", "C.", images=[image(held_out=True), image(held_out=False)], id="own files"),
        chat("Text?", "Yes.", id="text"),
    ]
    for ordered in (rows, rows[::-1]):
        (reject,) = build(ordered, split__validation=0.5).rejects.to_pylist()
        assert (reject["id"], reject["reason"]) == ("bridge", "split_conflict") and "copy.mp4" in reject["message"]
    assert not build(rows[1:2] + rows[3:], split__validation=0.5).rejects  # The folder's history plays no part.
    assert not build(rows).rejects


def test_a_frame_of_a_list_counts_and_a_rejected_row_does_not(build, image):
    held_out, trained, other = image(held_out=True), image(held_out=False), image(held_out=False)
    rows = [video_row([trained, held_out]), image_row(held_out), image_row(other)]
    assert reasons(build(rows, split__validation=0.5, seq_len=500)) == {1: "split_conflict"}
    rows[1] = chat("<image>", "Too long. " * 500, images=[held_out])
    assert reasons(build(rows, split__validation=0.5, seq_len=500)) == {2: "overlong"}


@pytest.mark.parametrize("name", ["talk.mkv", "copy.mkv"])
def test_a_video_and_its_audio_track_are_one_file(name, build, tmp_path):
    for each in {"talk.mkv", name}:
        shutil.copy(TALK, tmp_path / each)
    share = (point(TALK, "video") + point(TALK, "audio")) / 2
    rows = [video_row("talk.mkv"), chat("<audio>What is said?", "Little.", audios=[name])]
    for _ in range(2):  # The second build finds the copy's hash in its cache.
        summary = build.summary(rows, split__validation=share, recipe="composed")
        assert summary.rejects == {"split_conflict": 1} and summary.splits == {"train": 1, "validation": 0}


def test_the_releases_dataset_had_a_file_in_both_splits():
    """This is why building it again rejects one row more."""
    folder = TALK.parents[1] / "datasets/qwen2_vl-split-groups"
    train, validation = (mmprep.PackedDataset(folder, split=split) for split in ("train", "validation"))
    items = [{item for row in each.samples["media"].to_pylist() for item in row} for each in (train, validation)]
    assert items[0] & items[1]


@given(st.lists(st.lists(st.integers(0, 7), min_size=1, max_size=3), min_size=1, max_size=9), st.randoms())
def test_only_true_conflicts_are_rejected_and_none_is_left(rows, random):
    def side(row):
        return row[0] % 2 == 1

    def kept_of(rows):
        uses = [(number, file, side(row), file == row[0]) for number, row in enumerate(rows) for file in row]
        columns = [np.array(column) for column in zip(*uses, strict=True)]
        rejected = set(columns[0][conflicting_uses(*columns)].tolist())
        return sorted(row for number, row in enumerate(rows) if number not in rejected)

    kept = kept_of(rows)
    for row in rows:
        clashes = any(side(other) != side(row) and set(other) & set(row) for other in kept)
        assert clashes == (row not in kept)
        assert len(row) > 1 or row in kept
    assert kept_of(random.sample(rows, len(rows))) == kept
