"""One relative path may be found under several media roots."""

import numpy as np

from tests.support.media import scene
from tests.support.rows import image_row, reasons


def test_a_path_that_names_different_files_under_two_roots_is_rejected(build, tmp_path):
    for root, seeds in {"one": (1, 3, 4), "two": (2, 3), ".": (5, 6, 7)}.items():
        (tmp_path / root / "images").mkdir(parents=True)
        for number, seed in enumerate(seeds):
            scene(64, 64, seed).save(tmp_path / root / f"images/{number}.bmp")
    rows = [*(image_row(f"images/{number}.bmp") for number in range(3)), image_row(tmp_path / "two/images/0.bmp")]
    roots = (str(tmp_path / "one"), str(tmp_path / "two"))
    dataset = build(rows, media_roots=roots)
    assert reasons(dataset) == {1: "media_ambiguous"}
    message = dataset.rejects["message"][0].as_py()
    assert all(part in message for part in ("one/images/0.bmp", "two/images/0.bmp", "absolute paths", "[[sources]]"))
    assert reasons(build(media_roots=roots[:1])) == {}


def test_a_name_with_no_suffix_finds_its_one_file(build, tmp_path):
    for seed, name in enumerate(("v1.0.png", "upper.PNG", "two.png", "two.bmp")):
        scene(320, 256, seed).save(tmp_path / name)
    dataset = build(list(map(image_row, ("v1.0", "upper", "two", "none", "two.jpg"))))
    assert reasons(dataset) == {3: "media_ambiguous", 4: "media_missing", 5: "media_missing"}
    assert all(np.array_equal(dataset.media(seed)[0].data[0], scene(320, 256, seed)) for seed in range(2))
