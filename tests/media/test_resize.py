"""Pixels against the models' own processors, on the kinds of picture that show a resize's faults."""

from functools import partial

import numpy as np
import pytest
import torch
from cykooz_resizer import CpuExtensions, Resizer
from PIL import ExifTags, Image
from torchvision.transforms.v2 import InterpolationMode, functional

from mmprep.media import resize
from mmprep.media.image import decode_image
from mmprep.media.types import Plan, View
from tests.support.media import line_art, page_of_text, psnr, scene
from tests.support.rows import image_row

KINDS = {"photo": scene, "text": page_of_text, "lines": line_art}
# The first is large enough for libjpeg to shrink it. The last two tempt a library to start with the height.
SIZES = {"large.jpg": (1600, 1200), "wide.jpg": (700, 400), "tall.png": (330, 900), "small.png": (100, 75)}
MAX_PIXELS = 150_000


@pytest.mark.parametrize(
    "model", ["qwen3_vl", *(pytest.param(name, marks=pytest.mark.slow) for name in ("smolvlm", "llava_next"))]
)
def test_photos_text_and_line_art_are_within_45_decibels_of_the_processor(model, build, processor, tmp_path):
    paths = []
    for kind, draw in KINDS.items():
        for name, size in SIZES.items():
            paths.append(tmp_path / f"{kind}-{name}")
            draw(*size).save(paths[-1])
    ours, theirs, images = {}, {}, processor(model).image_processor
    if model == "qwen3_vl":
        ours = {"image__max_pixels": MAX_PIXELS}
        theirs = {"size": {"shortest_edge": images.size["shortest_edge"], "longest_edge": MAX_PIXELS}}
    dataset = build(list(map(image_row, paths)), model, **ours)
    for number, path in enumerate(paths):
        expected = images(images=[Image.open(path)], return_tensors="pt", **theirs)["pixel_values"]
        assert psnr(dataset.sample(number)["pixel_values"], expected, peak=1 / max(images.image_std)) >= 45, path.name


def resizer_with(extensions):
    resizer = Resizer()
    resizer.cpu_extensions = extensions
    return resizer


@pytest.mark.parametrize("filter_name", ["bicubic", "lanczos", "bilinear"])
def test_every_instruction_set_gives_the_same_pixels(filter_name, monkeypatch):
    best, random = Resizer().cpu_extensions, np.random.default_rng(0)
    others = [CpuExtensions.none, *([CpuExtensions.sse4_1] if best == CpuExtensions.avx2 else [])]
    for _ in range(30):
        height, width, *size = np.exp(random.uniform(0, 6, 4)).astype(int).tolist()
        pixels, results = random.integers(0, 256, (height, width, 3), np.uint8), set()
        for extensions in (best, *others):
            monkeypatch.setattr(resize, "Resizer", partial(resizer_with, extensions))
            results.add(resize.resized(pixels, tuple(size), filter_name).tobytes())
        assert len(results) == 1, (height, width, size)


def test_a_huge_picture_is_resized_in_bands_to_torchvisions_pixels():
    pixels = np.random.default_rng(0).integers(0, 256, (3001, 4000, 3), np.uint8)
    theirs = functional.resize(torch.from_numpy(pixels).permute(2, 0, 1), [864, 1152], InterpolationMode.BICUBIC)
    assert psnr(resize.resized(pixels, (864, 1152), "bicubic"), theirs.permute(1, 2, 0).numpy()) > 70


@pytest.mark.parametrize(
    "options",
    [
        *({"subsampling": each} for each in ("4:4:4", "4:2:2", "4:2:0")),
        *({"progressive": True}, {"keep_rgb": True}, {"restart_marker_rows": 1}, {"quality": 100}),
    ],
)
@pytest.mark.parametrize("size", [(1, 1), (17, 9), (333, 250)])
def test_a_jpeg_that_keeps_its_size_has_pillows_pixels(size, options, tmp_path):
    line_art(*size).save(path := tmp_path / "a.jpg", **options)
    plan = Plan("image", size[::-1], (View((size[::-1],)),))
    assert np.array_equal(decode_image(path.read_bytes(), plan)[0], Image.open(path))


def test_a_jpeg_with_stray_bytes_between_its_segments_is_read_as_pillow_reads_it(tmp_path):
    scene(64, 48).save(path := tmp_path / "a.jpg")
    clean = path.read_bytes()
    plan = Plan("image", (48, 64), (View(((48, 64),)),))
    assert np.array_equal(decode_image(clean.replace(b"\xff\xda", b"\0\0\xff\xda", 1), plan)[0], Image.open(path))


def test_a_turned_photo_is_resized_as_the_upright_one_is(tmp_path):
    upright, exif = line_art(300, 200), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright.save(tmp_path / "upright.png")
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    plan = Plan("image", (200, 300), (View(((128, 192),)),))
    assert np.array_equal(
        *(decode_image((tmp_path / f"{name}.png").read_bytes(), plan) for name in ("upright", "turned"))
    )
