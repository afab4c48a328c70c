"""Each kind of change redoes exactly what depends on it."""

import json
import os
import shutil

import av
import numpy as np
import pytest
import torch

import mmprep
from mmprep.pipeline.work.context import ALGORITHMS
from tests.support.media import scene, write_video
from tests.support.rows import chat, image_row, reasons, video_row

ROWS = [chat("a", "b"), image_row("m/0.png"), image_row("m/1.png"), video_row("m/a.mp4")]


def work(build, rows=None, model="qwen3_vl", **settings):
    """Return the files probed, the media decoded, the samples tokenized, and whether packs were written."""
    build(rows, model, **settings)
    done = build.last
    return done.files_probed, done.media_decoded, done.samples_tokenized, done.packs_written > 0


@pytest.fixture
def built(build, tmp_path):
    (tmp_path / "m").mkdir()
    for number in range(3):
        scene(320, 256, number).save(tmp_path / f"m/{number}.png")
    write_video(tmp_path / "m/a.mp4", 40)
    assert work(build, ROWS) == (3, 3, 4, True)
    return build


def test_nothing_changed(built):
    before, stamp = (built.out / "dataset.json").read_bytes(), (built.out / "dataset.json").stat().st_mtime_ns
    assert work(built) == (0, 0, 0, False) and (built.last.rows_read, built.last.changes) == (0, [])
    assert (built.out / "dataset.json").read_bytes() == before
    assert (built.out / "dataset.json").stat().st_mtime_ns > stamp  # for Make


def test_rows_added_removed_reordered_or_edited(built):
    assert work(built, [image_row("m/2.png"), *ROWS]) == (1, 1, 0, True)
    assert built.last.changes == ["the manifest changed", "the set of media files changed"]
    assert work(built, ROWS[::-1]) == (0, 0, 0, True)
    assert work(built, [chat("a", "c"), *ROWS[2:]]) == (0, 0, 1, True)


def test_a_changed_file_even_with_its_old_size_and_time(built, tmp_path):
    path = tmp_path / "m/0.png"
    scene(320, 256, 5).save(path, "BMP")
    assert work(built) == (1, 1, 0, True)
    old, before = path.stat(), built().media(1)[0].data
    scene(320, 256, 6).save(path, "BMP")
    os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))
    assert work(built) == (1, 1, 0, True) and not np.array_equal(built().media(1)[0].data, before)
    scene(640, 256).save(path)
    assert work(built) == (1, 1, 1, True)


def test_a_moved_or_copied_media_root(built, tmp_path):
    fingerprint = built.last.fingerprint
    shutil.copytree(tmp_path / "m", tmp_path / "elsewhere/m", copy_function=shutil.copyfile)
    shutil.rmtree(tmp_path / "m")
    assert work(built, media_roots=(str(tmp_path / "elsewhere"),))[:3] == (0, 0, 0)
    assert built.last.fingerprint == fingerprint


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ({"pack__seq_len": 4096}, (0, 0, 0, True)),
        ({"seed": 1}, (0, 0, 0, True)),
        ({"video__fps": 1}, (0, 1, 1, True)),
        ({"image__max_pixels": 20_000}, (0, 2, 2, True)),
        ({"image__max_pixels": 500_000}, (0, 0, 0, True)),
        ({"decode__store": "jpeg"}, (0, 0, 0, True)),
    ],
)
def test_a_recipe_value(setting, expected, built):
    assert work(built, **setting) == expected
    assert built.last.changes[0].startswith(next(iter(setting)).replace("__", ".") + " changed from")


def test_a_changed_template_or_tokenizer(built, checkpoint, tmp_path):
    model = shutil.copytree(checkpoint("qwen3_vl"), tmp_path / "model")
    assert work(built, model=model)[:3] == (0, 0, 0)
    (model / "chat_template.jinja").write_text("Hello" + (model / "chat_template.jinja").read_text())
    assert work(built, model=model) == (0, 0, 4, True) and built.last.changes == ["the chat template changed"]
    definition = json.loads((model / "tokenizer.json").read_text())
    del definition["model"]["merges"][100:]
    (model / "tokenizer.json").write_text(json.dumps(definition))
    tokens = built.last.tokens
    assert work(built, model=model) == (0, 0, 4, True) and built.last.changes == ["the tokenizer changed"]
    assert built.last.tokens > tokens


@pytest.mark.parametrize(
    ("stage", "expected"),
    [("probe", (3, 0, 0)), ("decode", (0, 3, 0)), ("tokenize", (0, 0, 4)), ("pack", (0, 0, 0)), ("read", (0, 0, 0))],
)
def test_a_new_version_of_an_algorithm(stage, expected, built, monkeypatch):
    monkeypatch.setitem(ALGORITHMS, stage, ALGORITHMS[stage] + 1)
    assert work(built) == (*expected, True) and built.last.changes == [f"mmprep's {stage} algorithm changed"]


def test_a_missing_file_is_tried_again_and_a_broken_one_is_not(built, tmp_path):
    (tmp_path / "m/bad.png").write_bytes((tmp_path / "m/2.png").read_bytes()[:999])
    rows = [*ROWS, image_row("m/late.png"), image_row("m/bad.png")]
    assert reasons(built(rows)) == {5: "media_missing", 6: "media_damaged"} and built.last.new_rejects == 2
    assert work(built) == (0, 0, 0, False) and built.last.new_rejects == 0
    shutil.copy(tmp_path / "m/2.png", tmp_path / "m/late.png")
    assert work(built) == (1, 1, 0, True) and built.last.rejected == 1


def test_reuse_links_another_datasets_media(built, tmp_path):
    other = tmp_path / "other"
    assert work(built, None, "qwen3_5", out=other, reuse=str(built.out), seq_len=512)[1] == 0
    assert all(path.stat().st_nlink == 2 for path in other.glob("media/*"))
    expected = built().media(3)[0].data
    shutil.rmtree(built.out)
    assert np.array_equal(mmprep.PackedDataset(other).media(3)[0].data, expected)


def test_without_its_work_files_a_dataset_decodes_nothing_again(built, tmp_path):
    fingerprint = built.last.fingerprint
    for name in ("media", "files", "probes", "tokens"):
        shutil.rmtree(built.out / "work" / name)
    assert work(built, out=tmp_path / "other", reuse=str(built.out))[1] == 0
    assert work(built)[1] == 0 and built.last.fingerprint == fingerprint


@pytest.mark.slow
@pytest.mark.parametrize(
    "pattern",
    ["media/*", "packs/*", "index/samples-*", "index/list-*", "tokenizer/*", "work/*/*.arrow", "dataset.json"],
)
def test_a_truncated_file_is_made_again(pattern, built):
    fingerprint = built.last.fingerprint
    for path in built.out.glob(pattern):
        path.write_bytes(path.read_bytes()[:-9])
    assert "pixel_values_videos" in built()[0] and built.last.fingerprint == fingerprint


def large_video(path):
    """Its content hash covers only some blocks."""
    noise = np.random.default_rng(0).integers(0, 256, (12, 512, 768, 3), np.uint8)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(
            "libx264", rate=2, width=768, height=512, options={"qp": "1", "preset": "ultrafast"}
        )
        stream.pix_fmt = "yuv444p"
        for frame in (*map(av.VideoFrame.from_ndarray, noise), None):
            container.mux(stream.encode(frame))
    assert path.stat().st_size > 10 << 20
    return path


@pytest.mark.parametrize("at", [100_000, 5_000_000], ids=["in the first frame", "in a later frame"])
def test_a_large_video_that_is_fixed_in_place_is_tried_again(at, build, tmp_path):
    whole = (path := large_video(tmp_path / "a.mp4")).read_bytes()
    path.write_bytes(whole[:at] + bytes(20_000) + whole[at + 20_000 :])
    assert reasons(build([chat("a", "b"), video_row(path)])) == {2: "media_damaged"}
    assert work(build) == (0, 0, 0, False)
    path.write_bytes(whole)
    assert reasons(build()) == {}


@pytest.mark.slow
def test_a_video_keeps_its_side_under_another_name_and_as_saved_frames(build, tmp_path):
    (tmp_path / "b.mp4").symlink_to(large_video(tmp_path / "a.mp4"))
    torch.save({"frames": torch.zeros(2, 3, 64, 64), "metadata": {"fps": 1}}, tmp_path / "a.pt")
    rows = [video_row("a.mp4"), video_row("b.mp4"), video_row("a.mp4", preprocessed_video="a.pt")]
    for share in np.arange(0.05, 1, 0.1).tolist():
        assert set(build.summary(rows, split__validation=share).splits.values()) == {0, 3}
