"""Pictures and videos are stored in the colours that a viewer shows."""

import io

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, PngImagePlugin

from mmprep.dataset.codecs.source import SOURCE
from mmprep.media.image import decode_image
from mmprep.media.types import Plan, View
from tests.support import colours
from tests.support.colours import HLG, PQ, hdr_signal, in_space, rgb_profile, srgb_light, write_hdr
from tests.support.media import psnr, scene
from tests.support.rows import image_row, video_row, warning_codes

SHOWN = (200, 60, 40)
ORIGINAL = np.asarray(scene(96, 64))
LIGHT = (ORIGINAL / 255) ** 2.4
pillow_heif.register_heif_opener()


def in_profile(space, gamma):
    """Return a picture that shows as SHOWN under the profile that it carries."""
    code = np.rint(255 * in_space(srgb_light(SHOWN), space) ** (1 / gamma)).astype(int)
    picture = Image.new("RGB", (96, 64), tuple(code.tolist()))
    picture.info["icc_profile"] = rgb_profile(space, gamma)
    return picture


def save(picture, path, **options):
    picture.save(path, **{"icc_profile": picture.info.get("icc_profile"), "quality": 100} | options)
    return path


def images(build, paths, **settings):
    """Return the stored pixels of small images, which keep their size."""
    return stored(build(list(map(image_row, paths)), image__min_pixels=1024, **settings))


def stored(dataset):
    return [dataset.media(number)[0].data for number in range(dataset.samples.num_rows)]


@pytest.mark.parametrize("transfer", [PQ, HLG])
def test_hdr_video_looks_like_its_sdr_original(transfer, build, tmp_path):
    path = write_hdr(tmp_path / "a.mp4", LIGHT, transfer)
    for backend in ("auto", "decord"):
        dataset = build([video_row(path)], decode__backend=backend)
        assert psnr(stored(dataset)[0][0], ORIGINAL) > 33 and not warning_codes(dataset, 0)
    clip = build([{"video": "a.mp4", "caption": "a"}], None, task="clips", out=tmp_path / "clips")
    assert psnr(stored(clip)[0][0], ORIGINAL) > 33


@pytest.mark.parametrize("transfer", [PQ, HLG])
def test_highlights_keep_their_order_and_their_hue(transfer, build, tmp_path):
    patches = [(nits / 203,) * 3 for nits in (100, 203, 300, 500, 950)] + [(3, 1.5, 0.3)]
    write_hdr(tmp_path / "a.mp4", np.repeat(patches, 16, axis=0)[None].repeat(64, axis=0), transfer)
    *greys, orange = stored(build([video_row("a.mp4")]))[0][0, 32, 8::16].astype(int)
    levels = [grey[1] for grey in greys]
    assert levels[1] >= 238 and min(np.diff(levels)) >= 3
    assert (orange / orange[0]) ** 2.4 == pytest.approx([1, 0.5, 0.1], abs=0.03)


@pytest.mark.parametrize("transfer", [PQ, HLG])
def test_hdr_stills(transfer, build, tmp_path):
    signal = Image.fromarray(np.rint(hdr_signal(LIGHT, transfer) * 255).astype(np.uint8))
    tags = {"color_primaries": 9, "transfer_characteristics": transfer, "matrix_coefficients": 9, "full_range_flag": 1}
    signal.save(tmp_path / "a.heic", quality=-1, chroma=444, **tags)
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"cICP", bytes([9, transfer, 0, 1]))
    signal.save(tmp_path / "a.png", pnginfo=chunks)
    write_hdr(tmp_path / "a.avif", LIGHT, transfer, frames=1, codec="libsvtav1")
    names = ("a.heic", "a.png", "a.avif")
    raw = images(build, names)
    assert all(psnr(each[0], ORIGINAL) > 32 for each in raw)
    compact = images(build, names, out=tmp_path / "compact", decode__store="compact")
    assert all(map(np.array_equal, raw, compact))


def test_a_profile_is_converted_to_srgb_in_every_format_and_store(build, tmp_path):
    spaces = [(colours.ADOBE_RGB, 563 / 256), (colours.DISPLAY_P3, 563 / 256), (colours.PROPHOTO, 461 / 256)]
    paths = [save(in_profile(*space), tmp_path / f"{number}.jpg") for number, space in enumerate(spaces)]
    adobe = in_profile(*spaces[0])
    paths += [save(adobe, tmp_path / f"a.{suffix}") for suffix in ("png", "webp", "tif", "heic", "avif")]
    paths += [save(adobe.quantize(), tmp_path / "palette.png", icc_profile=adobe.info["icc_profile"])]
    half_clear = adobe.convert("RGBA")
    half_clear.paste((0, 0, 0, 0), (0, 0, 96, 8))
    paths.append(save(half_clear, tmp_path / "clear.png"))
    for store in ("raw", "compact"):
        pictures = images(build, paths, out=tmp_path / store, decode__store=store)
        for path, picture in zip(paths, pictures, strict=True):
            assert picture[0, 32, 48].tolist() == pytest.approx(SHOWN, abs=3), path
        assert (pictures[-1][0, :8] == 255).all()


def test_cmyk_and_grey_follow_their_profiles(build, tmp_path):
    paths = [
        save(Image.fromarray(ORIGINAL).convert("CMYK"), tmp_path / "a.jpg", icc_profile=colours.cmyk_profile()),
        save(Image.fromarray(ORIGINAL).convert("L"), tmp_path / "a.png", icc_profile=colours.grey_profile(1.0)),
    ]
    for path, ours in zip(paths, images(build, paths), strict=True):
        with Image.open(path) as picture:
            profile = io.BytesIO(picture.info["icc_profile"])
            shown = ImageCms.profileToProfile(picture, profile, ImageCms.createProfile("sRGB"), outputMode="RGB")
            assert np.array_equal(ours[0], shown) and psnr(shown, picture.convert("RGB")) < 25


def test_each_frame_of_a_list_a_folder_or_an_animation_follows_its_profile(build, tmp_path):
    (tmp_path / "frames").mkdir()
    wide = in_profile(colours.ADOBE_RGB, 563 / 256)
    frames = [
        save(each, tmp_path / f"frames/{n}.png") for n, each in enumerate([Image.new("RGB", (96, 64), SHOWN), wide])
    ]
    save(wide, tmp_path / "a.png", save_all=True, append_images=[wide.rotate(1)], duration=500)
    for video in stored(build([video_row(list(map(str, frames))), video_row("frames"), video_row("a.png")])):
        assert np.abs(video[:, 32, 48] - np.array(SHOWN)).max() <= 2


def test_an_srgb_or_unusable_profile_changes_neither_pixels_nor_plan(build, tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profiles = [None, srgb, srgb[:200], colours.cmyk_profile()]
    paths = [
        save(Image.fromarray(ORIGINAL), tmp_path / f"{n}.png", icc_profile=each) for n, each in enumerate(profiles)
    ]
    assert all(np.array_equal(each[0], ORIGINAL) for each in images(build, paths))
    assert len(set(build.table("media")["plan"].to_pylist())) == 1


def test_a_file_that_a_release_stored_keeps_its_pixels(tmp_path):
    """A release converted no colours, and its plans ask for none."""
    path = save(in_profile(colours.ADOBE_RGB, 563 / 256), tmp_path / "a.png")
    plan, unconverted = Plan("image", (64, 96), (View(((64, 96),)),)), np.asarray(Image.open(path))[None]
    assert np.array_equal(decode_image(path.read_bytes(), plan), unconverted)
    item = SOURCE.encode_item(unconverted, plan, path.read_bytes())
    assert np.array_equal(SOURCE.decode(item, plan.shape), unconverted)
