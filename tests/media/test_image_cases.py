import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps

from tests.support.media import psnr, resized, scene, write_video
from tests.support.rows import chat, image_row, reasons, video_row, warning_codes

AS_IS = {"image__min_pixels": 1024}


def stored(dataset, sample=0):
    return dataset.media(sample)[0].data[0]


@pytest.mark.parametrize(
    ("suffix", "size"), [("jpg", (1003, 701)), ("png", (96, 64)), ("webp", (96, 64)), ("tif", (96, 64))]
)
def test_every_exif_orientation_is_upright(suffix, size, build, tmp_path):
    paths = [tmp_path / f"{orientation}.{suffix}" for orientation in range(9)]
    for orientation, path in enumerate(paths):
        exif = Image.Exif()
        exif[0x0112] = orientation
        scene(*size).save(path, exif=exif)
    dataset = build([image_row(path) for path in paths], image__max_pixels=20_000, **AS_IS)
    for number, path in enumerate(paths):
        with open(path, "rb") as file:
            upright, ours = np.asarray(ImageOps.exif_transpose(Image.open(file))), stored(dataset, number)
        assert (ours.shape[0] > ours.shape[1]) == (number >= 5)
        assert psnr(ours, resized(upright, ours)) > 45


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "L"])
def test_transparency_is_on_white(mode, build, tmp_path):
    picture = Image.new(mode, (64, 64))
    picture.paste({"RGBA": (90, 90, 90, 255), "LA": (90, 255), "P": 1, "L": 90}[mode], (32, 0, 64, 64))
    if mode == "P":
        picture.putpalette([0, 0, 0, 90, 90, 90])
    picture.save(tmp_path / "a.png", **({} if "A" in mode else {"transparency": 0}))
    ours = stored(build([image_row("a.png")], **AS_IS))
    assert (ours[:, :32] == 255).all() and (ours[:, 32:] == 90).all()


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_16_bit_grey_is_scaled(suffix, build, tmp_path):
    levels = np.tile(np.arange(0, 256, 4), (64, 1))
    Image.fromarray((levels * 257).astype(np.uint16)).save(tmp_path / f"a.{suffix}")
    assert (stored(build([image_row(f"a.{suffix}")], **AS_IS)) == levels[..., None]).all()


def test_cmyk_heic_avif_and_the_first_frame_of_an_animation(build, tmp_path):
    picture = scene(128, 96)
    picture.convert("CMYK").save(tmp_path / "cmyk.jpg", quality=98)
    pillow_heif.from_pillow(picture).save(tmp_path / "a.heic", quality=95)
    picture.save(tmp_path / "a.avif", quality=95)
    picture.save(tmp_path / "a.gif", save_all=True, append_images=[scene(128, 96, 1)])
    picture.save(tmp_path / "png.jpg", "PNG")
    dataset = build([image_row(name) for name in ("cmyk.jpg", "a.heic", "a.avif", "a.gif", "png.jpg")], **AS_IS)
    assert [psnr(stored(dataset, number), picture) > 30 for number in range(5)] == [True] * 5


def test_a_very_thin_image_keeps_one_token_a_side(build, tmp_path):
    scene(31, 639).save(tmp_path / "thin.png")
    scene(2, 900).save(tmp_path / "line.png")
    dataset = build([image_row("thin.png"), image_row("line.png")], "qwen2_vl", image__max_pixels=15_680)
    assert stored(dataset).shape == (560, 28, 3) and reasons(dataset) == {2: "media_shape"}


def test_a_broken_image_rejects_its_row_with_its_path(build, tmp_path):
    scene(200, 200).save(tmp_path / "good.jpg")
    scene(200, 200).save(tmp_path / "good.png")
    files = {"empty.jpg": b"", "page.jpg": b"<!DOCTYPE html><h1>404</h1>", "noise.jpg": bytes(range(256))}
    files |= {f"half.{kind}": (tmp_path / f"good.{kind}").read_bytes()[:3000] for kind in ("jpg", "png")}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    dataset = build([image_row(name) for name in ("good.jpg", *files)])
    assert list(reasons(dataset).values()) == ["media_unreadable"] * 3 + ["media_damaged"] * 2
    assert all(
        message.startswith(f"../{name}: ")
        for name, message in zip(files, dataset.rejects["message"].to_pylist(), strict=True)
    )


def test_the_same_bytes_in_another_shape_are_another_tensor(build, tmp_path):
    for size in ((128, 64), (64, 128)):
        Image.new("RGB", size, "grey").save(tmp_path / f"{size[0]}.png")
    dataset = build([image_row("128.png"), image_row("64.png")], **AS_IS)
    assert [stored(dataset, number).shape[:2] for number in range(2)] == [(64, 128), (128, 64)]
    assert len(set(build.table("media")["tensor"].to_pylist())) == 2


def test_media_past_the_limits_is_rejected_before_it_is_decoded(build, tmp_path):
    scene(64, 64).save(tmp_path / "small.png")
    data = (tmp_path / "small.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 20_000, 20_000) + data[24:29]
    (tmp_path / "huge.png").write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    (tmp_path / "huge.y4m").write_bytes(b"YUV4MPEG2 W12000 H12000 F25:1 C420\nFRAME\n" + bytes(100))
    rows = [chat("a", "b"), image_row("huge.png"), video_row("huge.y4m"), video_row(["small.png"] * 20_000)]
    rows.append(chat("<image>" * 3, "b", images=["small.png"] * 3))
    dataset = build(rows, video__max_frames=50_000, image__min_pixels=2**29)
    assert list(reasons(dataset).values()) == ["media_too_large"] * 4 and build.last.media_decoded == 0


@pytest.mark.parametrize("name", ["qwen3_vl", "smolvlm"])
def test_a_rows_media_shrinks_together_to_its_budget(name, build, tmp_path):
    scene(640, 480).save(tmp_path / "a.jpg")
    write_video(tmp_path / "a.mp4", 100, (320, 192))
    rows = [
        chat("<image>" * 8, "Yes.", images=["a.jpg"] * 8),
        chat("<video><video><image>", "No.", videos=["a.mp4"] * 2, images=["a.jpg"]),
    ]
    dataset = build(
        [*rows, chat("<image>" * 800, "No.", images=["a.jpg"] * 800)], name, media__max_tokens_per_sample=700
    )
    for row in dataset.samples.to_pylist():
        assert 400 < row["image_tokens"] + row["video_tokens"] <= 700
    assert all("media_shrunk" in warning_codes(dataset, number) for number in range(2))
    assert reasons(dataset) == {3: "media_over_budget"}


def test_the_jpeg_store_is_smaller_and_loads_alike(build, mixed_rows, tmp_path):
    raw, jpeg = build(mixed_rows), build(None, decode__store="jpeg", out=tmp_path / "jpeg")
    for key, value in raw[0].items():
        assert (
            psnr(jpeg[0][key], value, peak=2) > 38 if key.startswith("pixel") else np.array_equal(jpeg[0][key], value)
        )
    sizes = [sum(path.stat().st_size for path in folder.glob("media/*")) for folder in (build.out, tmp_path / "jpeg")]
    assert sizes[0] > 3 * sizes[1]


def test_a_list_of_frames_warns_without_a_rate_and_names_a_bad_frame(build, tmp_path):
    for number in range(4):
        scene(128 + 64 * (number == 2), 64, number).save(tmp_path / f"{number}.jpg")
    frames = [f"{number}.jpg" for number in range(4)]
    dataset = build(
        [video_row(frames), video_row({"video": frames, "sample_fps": 4}), video_row([*frames, "gone.jpg"])]
    )
    assert [warning_codes(dataset, number) for number in range(2)] == [{"frame_rate_assumed"}, set()]
    assert dataset.media(1)[0].timestamps_seconds == [0, 0.25, 0.5, 0.75]
    assert dataset.rejects["message"][0].as_py().startswith("gone.jpg: no such file")
