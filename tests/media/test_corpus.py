"""Real files from public repositories."""

import csv

import numpy as np
import pytest
from PIL import Image, ImageOps

from mmprep.media.probe import probe
from mmprep.media.types import MediaFile
from tests.support.media import plain_decode, psnr, resized
from tests.support.rows import image_row, reasons, video_row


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


def test_every_video(build, corpus):
    paths = listed(corpus, "video")
    dataset = build([video_row(path) for path in paths], video__max_frames=8, video__max_pixels=131_072)
    assert not reasons(dataset)
    for number, path in enumerate(paths):
        item = dataset.media(number)[0]
        plain = plain_decode(path, {index + step for index in item.frame_indices for step in (-1, 0, 1)})
        for index, frame in zip(item.frame_indices, item.data, strict=True):
            scores = [psnr(frame, resized(near, frame)) for near in plain[max(index - 1, 0) : index + 2]]
            # Colour bars differ at their edges, by how chroma is interpolated; see docs/media.md.
            floor = 33 if "testsrc" in path.name or "bt709" in path.name else 39
            assert floor < scores[min(index, 1)] >= max(scores) - 0.5, (path, index, scores)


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
