"""Real files from public repositories."""

import csv
import re

import numpy as np
import pytest
from PIL import Image, ImageOps

from mmprep.io.types import MediaFile
from mmprep.media.probe import probe
from tests.support.checkpoints import WHISPER
from tests.support.decoding import frames_at_full_size
from tests.support.media import plain_decode, plain_sound, psnr, resized
from tests.support.rows import image_row, reasons, video_row

HDR = ("bt2020_10bit.mp4", "nasa_13013_hdr.mp4")  # A plain decode shows these flat.


def listed(corpus, kind):
    with open(corpus / "FILES.tsv") as file:
        rows = [
            row | {"path": corpus / row["path"]} for row in csv.DictReader(file, delimiter="\t") if row["kind"] == kind
        ]
    for row in rows:
        found = probe(MediaFile(kind, str(row["path"]), row["path"].stat().st_size), "pyav")
        assert "{1}x{0}".format(*found.size) == row["upright_size"], row["path"]
        assert kind == "image" or found.frames == int(row["frames"]), row["path"]
    return [row["path"] for row in rows]


@pytest.mark.slow
def test_every_video(build, corpus):
    paths = listed(corpus, "video")
    dataset = build([video_row(path) for path in paths], video__max_frames=8, video__max_pixels=131_072)
    assert not reasons(dataset)
    for number, path in enumerate(paths):
        item = dataset.media(number)[0]
        plain = plain_decode(path, item.frame_indices)
        for index, frame in zip(item.frame_indices, item.data, strict=True):
            assert path.name in HDR or psnr(frame, resized(plain[index], frame)) > 40, (path, index)
        # In a still scene a neighbouring frame would pass that too, so at full size the frames must be the same.
        [(indices, full)] = frames_at_full_size(path, lambda _, item=item: [item.frame_indices])[1]
        assert all(np.array_equal(frame, plain[index]) for index, frame in zip(indices, full.data, strict=True)), path


def test_every_image(build, corpus):
    paths = listed(corpus, "image")
    dataset = build([image_row(path) for path in paths], image__max_pixels=100_000)
    for number, path in enumerate(paths):
        ours, picture = dataset.media(number)[0].data[0], ImageOps.exif_transpose(Image.open(path))
        if picture.mode.startswith("I"):
            picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
        white = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA")).convert("RGB")
        assert psnr(ours, resized(np.asarray(white), ours)) > 40, path


@pytest.mark.parametrize(
    ("manifest", "root", "rows", "rejects"),
    [
        ("llamafactory/data/mllm_demo.json", None, 6, {}),
        ("llamafactory/data/mllm_video_demo.json", None, 3, {}),
        ("llamafactory/data/v1_multimodal_demo.jsonl", "llamafactory", 24, {}),
        ("llamafactory/data/reason_tool_use_demo_50.jsonl", None, 50, {}),
        ("qwen3-vl/qwen-vl-finetune/demo/single_images.json", "qwen3-vl/qwen-vl-finetune", 3, {}),
        ("qwen3-vl/qwen-vl-finetune/demo/video.json", "qwen3-vl/qwen-vl-finetune/demo/videos", 3, {1: "media_missing"}),
    ],
)
def test_a_manifest_packs_unedited(manifest, root, rows, rejects, build, corpus):
    options = {
        "recipe": "tool-use" if "tool" in manifest else None,
        "media_roots": (str(corpus / root),) if root else (),
    }
    assert reasons(build(manifests=[corpus / manifest], **options)) == rejects
    assert build.last.samples == rows - len(rejects)


@pytest.mark.parametrize(
    ("name", "model", "recipe"), [("audio", "qwen2_audio", None), ("video_audio", None, "composed")]
)
def test_a_manifest_with_sound_packs_unedited(name, model, recipe, build, corpus):
    dataset = build(None, model, manifests=[corpus / f"llamafactory/data/mllm_{name}_demo.json"], recipe=recipe)
    assert dataset.samples.num_rows == 3 and min(dataset.samples["audio_tokens"].to_pylist()) > 0


def test_every_sound_file(build, corpus):
    with open(corpus / "FILES.tsv") as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if row["kind"] == "audio"]
    dataset = build(
        [{"audio_filepath": str(corpus / row["path"]), "text": "a", "language": "en"} for row in rows], WHISPER
    )
    for number, row in enumerate(rows):
        samples, rate = plain_sound(corpus / row["path"])
        assert len(dataset.media(number)[0].data) == round(samples.shape[1] * 16_000 / rate), row["path"]


def test_whisper_transcribes_stored_speech(build, corpus, processor, model):
    dataset = build(
        [{"audio_filepath": str(corpus / "whisper/tests/jfk.flac"), "text": "a", "language": "en"}], WHISPER
    )
    features = dataset[0]["input_features"]
    theirs = processor(WHISPER)(dataset.media(0)[0].data, sampling_rate=16_000, return_tensors="pt")["input_features"]
    assert (features - theirs).abs().max() < 0.01
    heard = processor(WHISPER).batch_decode(model(WHISPER).generate(features, language="en"), skip_special_tokens=True)
    words = "and so my fellow americans ask not what your country can do for you ask what you can do for your country"
    assert re.findall(r"\w+", heard[0].lower()) == words.split()


@pytest.mark.slow
def test_the_clips_and_chunks_recipes_on_the_benchmark_clips(build, corpus, tmp_path):
    with open(corpus / "FILES.tsv") as file:
        paths = [corpus / row["path"] for row in csv.DictReader(file, delimiter="\t") if row["benchmark"] == "yes"]
    dataset = build([{"video": str(path), "caption": "A clip."} for path in paths], None, recipe="clips")
    for number, path in enumerate(paths):
        item = dataset.media(number)[0]
        plain = plain_decode(path, item.frame_indices[::8])
        assert all(
            psnr(frame, resized(plain[index], frame)) > 45
            for index, frame in zip(item.frame_indices[::8], item.data[::8], strict=True)
        )
    dataset = build([video_row(path) for path in paths], recipe="chunks", out=tmp_path / "chunks")
    assert [dataset.chunks(number)[-1].end for number in range(len(paths))] == dataset.samples["length"].to_pylist()
