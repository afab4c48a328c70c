"""Planted copies of validation media are left out of training, and media that only looks alike is not."""

import numpy as np
import pytest
from PIL import Image

import mmprep
from mmprep.common.hamming import nearest
from mmprep.dataset.reader import Reader, open_folder
from mmprep.inspect.page import render_report
from tests.support.copies import form, write_clip, write_clip_copy, write_picture_copy
from tests.support.media import scene
from tests.support.rows import image_row, video_row


def fixed_camera(seed, *, moves=True):
    """A small thing crosses one scene, on a path of its own, under a sensor's noise."""
    random, background = np.random.default_rng(seed), np.asarray(scene(192, 128))
    (top, left), frames = random.integers(0, 80, 2), []
    for number in range(20):
        frames.append(frame := (background + random.normal(0, 2, background.shape)).clip(0, 255).astype(np.uint8))
        frame[top : top + 10 * moves, left + 4 * number : left + 4 * number + 6] = 255
    return frames


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    """Each kind has a validation row, a copy of it unless it is blank or still, and three others."""
    folder, rows = tmp_path_factory.mktemp("copies"), []
    pictures = {
        "photo": lambda seed: scene(300, 200, seed),
        "page": form,
        "form": lambda seed: form(seed, lines=0),
        "blank": lambda seed: Image.new("RGB", (100 + seed, 100), "black"),
    }
    for kind, make in pictures.items():
        for seed in range(4):
            make(seed).save(path := folder / f"{kind}{seed}.png")
            rows.append(image_row(path, id=f"{kind} {seed}", split="train" if seed else "test"))
        if kind != "blank":
            rows.append(image_row(write_picture_copy(make(0), folder / f"{kind}-copy", len(rows)), id=f"{kind} copy"))
    for kind in ("clip", "still"):
        paths = [
            write_clip(folder / f"{kind}{seed}.mp4", fixed_camera(seed, moves=kind == "clip")) for seed in range(4)
        ]
        rows += [video_row(path, id=f"{kind} {n}", split="train" if n else "test") for n, path in enumerate(paths)]
    return [*rows, video_row(write_clip_copy(str(folder / "clip0.mp4"), folder / "clip-copy", 0), id="clip copy")]


def left_out(rows, dataset):
    return {row["id"] for row in rows if row.get("split") != "test"} - set(dataset.samples["id"].to_pylist())


COPIES = {"photo copy", "page copy", "form copy", "clip copy"}


@pytest.mark.parametrize(
    ("name", "settings"),
    [("qwen3_vl", {}), ("qwen3_vl", {"decode__store": "compact"}), ("smolvlm", {"image__max_pixels": 1024**2})],
    ids=["raw", "compact", "tiles"],
)
def test_only_the_copies_are_left_out(name, settings, build, rows):
    assert left_out(rows, build(rows, name, **settings)) == COPIES and build.last.left_out == {"near_copy": 4}
    assert "photo-copy" in build.last.in_validation_example and "train.jsonl:1 uses" in build.last.in_validation_example


def test_kept_copies_are_shown_in_the_report_and_found_later_in_the_stored_pixels(build, rows):
    assert not left_out(rows, build(rows, split__near_copies="keep"))
    section = render_report(Reader(open_folder(build.out))).partition('id="near-copies"')[2].partition("</section>")[0]
    assert section.count('class="pair"') == section.count("· validation") == 4
    for line in (number for number, row in enumerate(rows, 1) if row["id"] in COPIES):
        assert f"train.jsonl:{line} ·" in section

    first = build()
    assert left_out(rows, first) == COPIES and build.last.media_decoded == 0
    assert build(out=build.folder / "fresh").fingerprint == first.fingerprint
    assert len(mmprep.PackedDataset(build.out, split="validation").samples) == 6


def test_the_search_finds_what_comparing_all_pairs_finds():
    random = np.random.default_rng(0)
    known = random.integers(256, size=(300, 32), dtype=np.uint8)
    flips = np.packbits(random.random((200, 256)) < 0.04, axis=1)
    asked = np.concatenate([known[:200] ^ flips, random.integers(256, size=(500, 32), dtype=np.uint8)])
    distances = np.unpackbits(asked[:, None] ^ known, axis=2).sum(axis=2)
    expected = {(*pair, distances[pair]) for pair in map(tuple, np.argwhere(distances <= 64))}
    assert set(zip(*nearest(asked, known, most_bits=64, count=3), strict=True)) == expected and len(expected) == 200
    within = nearest(np.concatenate([known, asked]), None, most_bits=64, count=3)
    assert {tuple(sorted(pair)) for pair in zip(within.asked, within.known, strict=True)} == {
        (n, 300 + n) for n in range(200)
    }
