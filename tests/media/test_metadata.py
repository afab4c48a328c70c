"""The oracle is Pillow's own reading of the file before and after."""

import io

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

from mmprep.media.metadata import without_metadata
from tests.support.marks import GPS_MARK, phone_photo
from tests.support.media import scene
from tests.support.rows import image_row

PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
(NOTES := PngImagePlugin.PngInfo()).add_text("Location", GPS_MARK.decode())


def upright(file):
    return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(file))))


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("JPEG", {}),
        ("JPEG", {"progressive": True, "restart_marker_rows": 1, "icc_profile": PROFILE}),
        ("JPEG", {"keep_rgb": True}),
        ("MPO", {"save_all": True, "append_images": [scene(64, 64)]}),
        ("PNG", {"pnginfo": NOTES, "icc_profile": PROFILE}),
        ("WEBP", {"icc_profile": PROFILE}),
        ("WEBP", {"lossless": True}),
    ],
)
def test_a_file_loses_its_metadata_and_keeps_its_pixels(form, options, orientation):
    file = phone_photo(form, orientation, size=(96, 64), **options) + GPS_MARK  # as a motion photo's video follows
    stripped = without_metadata(file)
    assert GPS_MARK in file[:-20] and GPS_MARK not in stripped and without_metadata(stripped) == stripped
    assert np.array_equal(upright(stripped), upright(file))
    after = Image.open(io.BytesIO(stripped))
    assert after.info.get("icc_profile") == options.get("icc_profile") and len(after.getexif()) == (orientation != 1)


@pytest.mark.parametrize("form", ["AVIF", "TIFF", "GIF"])
def test_a_file_that_cannot_be_stripped_is_stored_as_its_pixels(form, build, tmp_path):
    (tmp_path / "a").write_bytes(file := phone_photo(form, 1, size=(64, 64)))
    assert GPS_MARK in file
    raw = build([image_row("a")], out=tmp_path / "raw")
    assert np.array_equal(build(decode__store="compact").media(0)[0].data, raw.media(0)[0].data)
    assert build.table("media")["encoding"].to_pylist() == ["raw"]
