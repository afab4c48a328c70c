"""The compact store is held to the raw one, and its streams to decoders of their own."""

import io
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import torch
from PIL import ExifTags, Image

import mmprep
from mmprep.dataset.codecs import h264
from mmprep.dataset.codecs.base import StoredItem
from mmprep.dataset.codecs.h264 import RgbConverter
from mmprep.dataset.codecs.registry import CODECS
from mmprep.dataset.reader import Reader, open_folder
from mmprep.media import image
from mmprep.media.types import Plan, View
from mmprep.pipeline.gc import collect
from mmprep.terminal.summary import print_summary
from tests.release.stored import pack_arguments
from tests.release.test_release import copy_of_dataset, copy_of_inputs
from tests.support.building import run, run_json
from tests.support.checkpoints import WHISPER
from tests.support.media import chirp, psnr, scene, write_sound, write_video
from tests.support.rows import chat, image_row, video_row

COMPACT = {"decode__store": "compact"}


def stored_and_loaded(data, plan, file=None):
    stored = CODECS["compact"].encode_item(data, plan, file)
    return stored, load(stored, data.shape)


def load(stored, shape, tensor=None):
    tensor = stored.tensor if tensor is None else np.frombuffer(tensor, np.uint8)
    return CODECS[stored.encoding].decode(StoredItem(tensor, stored.frame_ends), shape)


def footage(frames, height, width):
    wide = np.asarray(scene(width + frames, height))
    return np.stack([wide[:, shift : shift + width] for shift in range(frames)])


def noise(*shape, spread=256):
    return np.random.default_rng(0).integers(0, spread, shape, np.uint8)


def items_of(out):
    reader = Reader(open_folder(out))
    return [reader.media(number) for number in range(reader.items.rows)]


def assert_faithful(out, raw_out):
    """Video must be within 40 dB of the raw store's, and all else equal to it."""
    ours, theirs = items_of(out), items_of(raw_out)
    assert len(ours) == len(theirs) > 0
    for (plan, data), (raw_plan, raw) in zip(ours, theirs, strict=True):
        assert (plan, data.shape, data.dtype) == (raw_plan, raw.shape, raw.dtype)
        assert psnr(data, raw) >= 40 if plan.kind == "video" else np.array_equal(data, raw)


def encodings(build):
    return build.table("media")["encoding"].to_pylist()


@pytest.mark.parametrize("shape", [(1, 64, 96), (7, 33, 47), (300, 28, 28), (40, 1, 301), (40, 301, 1), (2, 1, 1)])
def test_frames_of_any_size(shape):
    data = footage(*shape)
    stored, loaded = stored_and_loaded(data, Plan("video"))
    assert psnr(loaded, data) >= 40
    assert stored.encoding == ("raw" if shape == (2, 1, 1) else "h264") and stored.tensor.nbytes <= data.nbytes


def test_a_stream_plays_in_a_stock_decoder_in_its_order_and_range():
    data = footage(12, 48, 64).copy()
    data[3], data[8] = 0, 255
    stored = CODECS["h264"].encode(data)
    with av.open(io.BytesIO(stored.tensor.tobytes()), format="h264") as container:
        played = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode()])
    assert min(map(psnr, played, data)) >= 37


def test_colours_are_those_of_the_standard():
    yuv, planes = noise(3, 301, 500), np.empty((3, 301, 500), np.uint8)
    RgbConverter(301, 500).write(list(yuv), planes)
    y, u, v = yuv - np.array([0.0, 128, 128])[:, None, None]
    exact = np.stack([y + 1.402 * v, y - 0.344136 * u - 0.714136 * v, y + 1.772 * u]).clip(0, 255)
    assert np.abs(planes - exact).max() < 1


@pytest.mark.slow
@pytest.mark.parametrize("model", ["qwen3_vl", "smolvlm", "llava_next", None])
def test_a_batch_holds_the_stored_frames(model, build, tmp_path):
    write_video(tmp_path / "a.mp4")
    rows = [video_row("a.mp4") if model else {"video": "a.mp4", "caption": "A scene."}]
    settings = {"video__num_frames": 2} if model else {"task": "clips"}
    raw = build(rows, model, out=tmp_path / "raw", **settings)[0]
    compact = build(None, model, reuse=str(tmp_path / "raw"), **settings, **COMPACT)[0]
    assert encodings(build) == ["h264"]
    tensors = {key: value for key, value in raw.items() if torch.is_tensor(value) and value.numel() > 10_000}
    for key, theirs in tensors.items():
        ours, peak = compact[key].float().numpy(), float(theirs.max()) - float(theirs.min()) or 1
        assert compact[key].is_contiguous() and psnr(ours, theirs.float().numpy(), peak) >= 38
    assert tensors


@pytest.fixture
def coarse_encoder(monkeypatch):
    """Not even noise falls short at the usual qp."""
    monkeypatch.setattr(h264, "_FIRST_QP", 26)


def test_frames_that_fall_short_are_stored_better(coarse_encoder):
    data = noise(4, 64, 64, 3, spread=64)
    first_try = h264._encode(data, h264._FIRST_QP)
    assert psnr(CODECS["h264"].decode(first_try, data.shape), data) < 40
    stored, loaded = stored_and_loaded(data, Plan("video"))
    assert stored.encoding == "h264" and psnr(loaded, data) >= 40


def test_one_poor_frame_does_not_hide_among_good_ones(coarse_encoder):
    data = np.zeros((40, 64, 64, 3), np.uint8)
    data[21] = noise(64, 64, 3)
    assert min(map(psnr, stored_and_loaded(data, Plan("video"))[1], data)) >= 37


@pytest.mark.parametrize("data", [noise(1, 16, 16, 3), noise(1, 2, 16_400, 3), noise(8000).view(np.int16)])
def test_what_no_codec_shrinks_stays_raw(data):
    stored, loaded = stored_and_loaded(data, Plan("audio" if data.ndim == 1 else "video", sample_rate=16_000))
    assert stored.encoding == "raw" and np.array_equal(loaded, data)


@pytest.mark.parametrize(("samples", "rate"), [(1, 16_000), (1153, 16_000), (40_001, 22_051), (9000, 192_000)])
def test_audio_is_a_flac_file_with_every_sample(samples, rate):
    data = np.rint(chirp(samples / 16_000, 16_000) * 32768).astype(np.int16)
    data[-1], data[0] = 32767, -32768
    stored, loaded = stored_and_loaded(data, Plan("audio", sample_rate=rate))
    assert loaded.dtype == np.int16 and np.array_equal(loaded, data)
    if samples > 1:
        assert np.array_equal(soundfile.read(io.BytesIO(stored.tensor.tobytes()), dtype="int16")[0], data)


def png_item():
    scene(60, 40).save(file := io.BytesIO(), "PNG")
    plan = Plan("image", (40, 60), (View(((80, 120),)),))
    data = image.decode_image(file.getvalue(), plan)
    return CODECS["compact"].encode_item(data, plan, file.getvalue()), data


def test_a_loader_that_makes_other_pixels_says_so(monkeypatch):
    (stored, data), render = png_item(), image.render_image
    assert stored.encoding == "source" and np.array_equal(load(stored, data.shape), data)
    monkeypatch.setattr(image, "render_image", lambda *arguments: render(*arguments) | 1)
    with pytest.warns(UserWarning, match="slightly other pixels.*pillow=="):
        load(stored, data.shape)
    monkeypatch.setattr(image, "render_image", lambda *arguments: render(*arguments)[:, ::-1])
    with pytest.raises(mmprep.DatasetError, match="other pixels than it did in the build"):
        load(stored, data.shape)


def test_an_item_that_is_cut_short_is_refused():
    frames, samples = footage(6, 48, 64), np.rint(chirp(1, 16_000) * 32768).astype(np.int16)
    plan = Plan("audio", sample_rate=16_000)
    cases = [png_item(), (stored_and_loaded(frames, Plan("video"))[0], frames)]
    for stored, data in [*cases, (stored_and_loaded(samples, plan)[0], samples)]:
        half = stored.tensor.tobytes()[: stored.tensor.nbytes // 2]
        with pytest.raises(mmprep.DatasetError, match="mmprep verify"):
            load(stored, data.shape, half.ljust(stored.tensor.nbytes, b"\0"))


def awkward_images(folder):
    """Return the names of images that grow, each of which takes another way through the decoder."""
    picture, exif = scene(90, 60), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    picture.save(folder / "turned.jpg", exif=exif)
    scene(1600, 1200).reduce(8).resize((1600, 1200)).save(folder / "shrunk.jpg", quality=20)
    picture.convert("CMYK").save(folder / "cmyk.jpg")
    picture.quantize(16).save(folder / "palette.gif", transparency=3)
    Image.fromarray(np.asarray(picture.convert("L"), np.uint16) * 257).save(folder / "deep.png")
    picture.putalpha(Image.linear_gradient("L").resize(picture.size))
    picture.save(folder / "alpha.png")
    picture.save(folder / "alpha.webp")
    return sorted(path.name for path in folder.iterdir() if path.suffix in (".jpg", ".gif", ".png", ".webp"))


@pytest.mark.slow
@pytest.mark.parametrize("model", ["qwen3_vl", "llava_next"])
def test_images_that_would_grow_give_the_raw_pixels(model, build, tmp_path):
    names = awkward_images(tmp_path)
    settings = {"image__max_pixels": 70_000} if model == "qwen3_vl" else {}
    build(list(map(image_row, names)), model, out=tmp_path / "raw", **settings)
    build(None, model, **settings, **COMPACT)
    for name in names:
        (tmp_path / name).unlink()
    assert encodings(build) == ["raw" if name.endswith(".gif") else "source" for name in names]  # It is not stripped.
    assert_faithful(build.out, tmp_path / "raw")


def test_images_in_an_archive_and_in_parquet_and_one_that_shrinks(build, tmp_path):
    scene(90, 60).save(small := io.BytesIO(), "PNG")
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("small.png", small.getvalue())
    scene(400, 400).save(tmp_path / "large.bmp")
    scene(100, 70).save(other := io.BytesIO(), "PNG")
    row = {"question": "<image>What?", "answer": "This.", "image": {"bytes": other.getvalue(), "path": None}}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "a.parquet")
    options = {"manifests": [build.manifest, tmp_path / "a.parquet"], "media_roots": (str(tmp_path / "a.zip"),)}
    options |= {"image__max_pixels": 70_000}
    build([image_row("small.png"), image_row("large.bmp")], out=tmp_path / "raw", **options)
    build(None, **options, **COMPACT)
    assert encodings(build) == ["source", "raw", "source"]
    assert_faithful(build.out, tmp_path / "raw")


@pytest.mark.slow
def test_speech(build, tmp_path):
    write_sound(tmp_path / "a.wav", chirp(2, 16_000))
    raw = build([{"audio": "a.wav", "text": "A tone.", "language": "en"}], WHISPER, out=tmp_path / "raw")
    compact = build(None, WHISPER, reuse=str(tmp_path / "raw"), **COMPACT)
    assert encodings(build) == ["flac"] and build.last.media_decoded == 0
    assert torch.equal(compact[0]["input_features"], raw[0]["input_features"])


@pytest.fixture
def both(build, mixed_rows, tmp_path):
    """Build the rows raw in `raw`, and compact in the builder's own folder, each from their sources."""
    build(mixed_rows, out=tmp_path / "raw")
    raw = build.last
    build(None, **COMPACT)
    return raw, build.last


def test_a_compact_dataset(both, build):
    raw, compact = both
    assert_faithful(build.out, raw.out)
    assert set(encodings(build)) == {"h264", "source"} and compact.fingerprint != raw.fingerprint
    stated = json.loads((build.out / "dataset.json").read_text())
    assert stated["format_version"] == 3 and {"codec:h264", "codec:source"} <= set(stated["requires"])


def test_a_raw_dataset_is_converted_with_no_decoding(both, build, tmp_path):
    raw, compact = both
    build(None, out=tmp_path / "reusing", reuse=raw.out, **COMPACT)
    assert (build.last.media_decoded, build.last.media_reused) == (0, compact.media_decoded)
    assert build.last.fingerprint == compact.fingerprint
    assert_faithful(tmp_path / "reusing", raw.out)
    assert {path.name for path in tmp_path.glob("raw/media/*")}.isdisjoint(
        path.name for path in tmp_path.glob("reusing/media/*")
    )

    shutil.rmtree(tmp_path / "raw/work/media")  # The published version is enough.
    build(None, out=raw.out, **COMPACT)
    assert (build.last.media_decoded, build.last.fingerprint) == (0, compact.fingerprint)
    build(None, out=raw.out, decode__store="jpeg")
    assert build.last.media_decoded == compact.media_decoded  # Nothing is made of a lossy item.


def test_a_damaged_raw_item_is_decoded_again(build, mixed_rows, tmp_path):
    build(mixed_rows)
    shutil.copytree(build.out, tmp_path / "raw")
    item = build.table("media").to_pylist()[-1]
    with open(build.out / item["shard"], "r+b") as shard:
        shard.seek(item["offset"])
        shard.write(bytes(item["nbytes"]))
    build(None, **COMPACT)
    assert build.last.media_decoded == 1
    assert_faithful(build.out, tmp_path / "raw")


@pytest.mark.slow
@pytest.mark.parametrize("case", ["llava_next", "clips"])
def test_a_dataset_of_the_release_becomes_compact_with_todays_pixels(case, tmp_path):
    """Its raw items were resized otherwise, so they are not what the new ones are made of."""
    dataset = copy_of_dataset(case, copy_of_inputs(tmp_path))
    summary = run_json(*pack_arguments(tmp_path, case), "--set", "decode.store=compact", cwd=tmp_path)
    assert summary["media_reused"] == 0 < summary["media_decoded"]
    fresh = copy_of_inputs(tmp_path / "fresh")
    run_json(*pack_arguments(fresh, case), cwd=fresh)
    assert_faithful(dataset, fresh / "datasets" / case)


@pytest.mark.slow
@pytest.mark.parametrize("change", ["_FIRST_QP = 9", "_MAX_SIDE = 0"])
def test_another_encoder_gives_the_same_fingerprint(change, build, tmp_path):
    """The second change makes the item raw."""
    write_video(tmp_path / "a.mp4")
    build([video_row("a.mp4")], **COMPACT)
    first, fingerprint = build.table("media")["tensor"], build.last.fingerprint
    copy = shutil.copytree(Path(mmprep.__file__).parent, tmp_path / "copy/mmprep")
    with open(copy / "dataset/codecs/h264.py", "a") as module:
        module.write(change)
    build.out = tmp_path / "other"
    environment = os.environ | {"PYTHONPATH": str(copy.parent)}
    summary = run_json(*build.command("--set", "decode.store=compact"), env=environment)
    assert build.table("media")["tensor"] != first and summary["fingerprint"] == fingerprint


def test_gc_compacts_a_compact_shard(build, mixed_rows, tmp_path):
    write_video(tmp_path / "long.mp4", 200, (160, 96), seed=9)
    scene(300, 300).save(tmp_path / "large.png")
    build([*mixed_rows, video_row("long.mp4"), image_row("large.png")], video__fps=4, **COMPACT)
    for seed in range(3):
        build(mixed_rows[:4], video__fps=4, seed=seed, pack__seq_len=4096 + 8 * seed, **COMPACT)
    before = [np.array(data) for _, data in items_of(build.out)]
    assert collect(open_folder(build.out), keep_days=0, dry_run=False).shards_compacted
    assert all(np.array_equal(old, new) for old, (_, new) in zip(before, items_of(build.out), strict=True))
    build(None, video__fps=4, **COMPACT)
    assert build.last.media_decoded == 0


@pytest.mark.slow
def test_the_commands_that_inspect(both, build, tmp_path):
    findings = run_json("verify", build.out, "--reference", 8)["reference"]
    assert findings and {finding["verdict"] for finding in findings} == {"same"}
    run("show", build.out, 3, "--frames", tmp_path / "frames.png")
    run("report", build.out, "--out", tmp_path / "report.html")
    assert "data:image/jpeg" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_a_loader_imports_a_decoder_only_when_it_needs_one_and_may_fork(both, build):
    script = f"""
import os, sys, mmprep, torch
list(mmprep.PackedDataset({both[0].out!r}))
dataset = mmprep.PackedDataset({str(build.out)!r})
assert "av" not in sys.modules
from PIL import Image
limit = Image.MAX_IMAGE_PIXELS
own = [dict(batch) for batch in dataset]
assert Image.MAX_IMAGE_PIXELS == limit
loader = torch.utils.data.DataLoader(dataset, None, num_workers=2, multiprocessing_context="fork", timeout=120)
for ours, theirs in zip(own, loader, strict=True):
    assert all(torch.equal(ours[key], theirs[key]) for key in ("pixel_values", "pixel_values_videos"))
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
def test_the_dry_run_gives_each_stores_size_and_growth_is_told(build, tmp_path, capsys):
    for number in range(3):
        scene(640, 480, number).save(tmp_path / f"{number}.jpg")
    dry = build.summary([image_row(f"{number}.jpg") for number in range(3)], dry_run=True)
    assert list(dry.bytes_by_store) == ["raw", "jpeg", "compact"] and dry.bytes == dry.bytes_by_store["raw"]
    print_summary(dry)
    assert " compact" in (printed := capsys.readouterr().err) and "decode.store=compact" in printed
    raw, compact = build.summary(), build.summary(**COMPACT)
    assert dry.bytes_by_store["raw"] == pytest.approx(raw.bytes, rel=0.05)
    assert dry.bytes_by_store["compact"] == pytest.approx(compact.bytes, rel=0.1)
    assert "decode.store=compact" in raw.size_advice and compact.size_advice is None

    scene(640, 480).save(tmp_path / "a.bmp")
    assert build.summary([image_row("a.bmp")], force=True).size_advice is None
    assert list(build.summary([chat("a", "b")], dry_run=True).bytes_by_store) == ["raw"]
