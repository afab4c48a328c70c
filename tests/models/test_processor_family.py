"""The processor family against each checkpoint's own processor, and against a small model of its config."""

import json
import subprocess
import sys

import av
import numpy as np
import pytest
import torch
from PIL import Image

import mmprep
from mmprep.errors import UsageError
from mmprep.models.processor.tiny_model import tiny_model
from tests.support import default_checkpoints, processor_checkpoints, reference
from tests.support.building import run
from tests.support.media import scene, write_video
from tests.support.rows import chat, reasons
from tests.support.strict_text import StrictComparison

pytestmark = pytest.mark.slow

# Each model's layout, whether it takes video, and whether its settings are the real checkpoint's files.
MODELS = {
    "gemma3": ("padded", False, False),  # In a pack, its sliding mask takes the images of one sample for another's.
    "gemma4": ("packed", True, True),
    "glm4v": ("packed", True, True),
    "minicpmv4_6": ("padded", True, True),
    "internvl": ("packed", True, False),
    "mistral3": ("packed", False, False),
    "llava_onevision": ("packed", True, False),
}


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    scene(500, 168, 1).save(wide := str(folder / "wide.jpg"), quality=90)
    scene(130, 333, 2).save(tall := str(folder / "tall.png"))
    clip = str(write_video(folder / "clip.mp4", 37, (160, 96), fps=12))
    return [
        chat("What is 2 + 2?", "4", "And 3 + 3?", "It's 6."),
        chat("<image>What is this?", "A wide picture.", images=[wide]),
        chat("<image>And now?", "The same.", images=[wide]),
        chat("<image><image>Compare them.", "They differ.", "Which is taller?", "The second.", images=[wide, tall]),
        chat("<video>What happens?", "Bars count up.", videos=[clip]),
    ]


def their_inputs(processor, row):
    """The processor gets whole pictures and every frame of a start-to-end decode, and chooses among those itself."""
    messages = reference.with_parts(row)
    if "'type': 'text'" in processor.apply_chat_template(messages, tokenize=False):  # Its answers must be strings.
        messages[1::2] = row["messages"][1::2]
    text = processor.apply_chat_template(messages, tokenize=False)
    arguments = {"images": [[Image.open(path) for path in row["images"]]]} if "images" in row else {}
    for path in row.get("videos", ()):
        with av.open(path) as video:
            frames = np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)])
        about = {"total_num_frames": len(frames), "fps": 12.0, "duration": len(frames) / 12, "height": 96, "width": 160}
        if not processor.video_processor.do_sample_frames:
            frames = frames[np.linspace(0, len(frames) - 1, 16).round().astype(int)]
        arguments |= {"videos": [frames], "video_metadata": [about]}
    has_bos = text.startswith(processor.tokenizer.bos_token or "\0")
    return processor(text=[text], add_special_tokens=not has_bos, return_tensors="pt", **arguments)


def without_added_ends(sample, processor):
    """GLM's template ends an answer with no token, so mmprep adds one, which the processor's ids lack."""
    kept = sample["labels"][0] != processor.tokenizer.eos_token_id
    return {key: value[:, kept] if value.shape == sample["labels"].shape else value for key, value in sample.items()}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_gets_what_its_processor_gives(name, rows, build, processor, tmp_path, request):
    layout, takes_video, is_real = MODELS[name]
    real = request.getfixturevalue("corpus").parent / "checkpoints" if is_real else None
    folder = processor_checkpoints.make(name, tmp_path / name, real)
    dataset, theirs = build(rows, folder, seq_len=16_384), processor(folder)
    stored = json.loads((build.out / "dataset.json").read_text())["layout"]
    assert stored["kind"] == layout and stored["family"]["media"]["image"]["channels"]  # It is spared its floats.
    assert reasons(dataset) == ({} if takes_video else {5: "unsupported_media"})
    dataset.check_processor(theirs)

    for number, row in enumerate(rows[: dataset.samples.num_rows]):
        ours, expected = dataset.sample(number), their_inputs(theirs, row)
        answers = [turn["content"] for turn in row["messages"] if turn["role"] == "assistant"]
        trained = reference.trained_texts(theirs.tokenizer, ours["labels"])
        assert [text.partition("<")[0].strip() for text in trained] == answers and all("<" in text for text in trained)
        ours = without_added_ends(ours, theirs) if name == "glm4v" else ours
        reference.assert_same_inputs(ours, expected, std=max(theirs.image_processor.image_std))

    model = tiny_model(folder)
    assert len(dataset) < dataset.samples.num_rows
    for pack in range(len(dataset)):
        batch = dataset[pack]
        together = model(**{key: value for key, value in batch.items() if key != "labels"}).logits
        for sample, span in reference.sample_spans(dataset, pack, batch):
            alone = model(**{key: value for key, value in dataset.sample(sample).items() if key != "labels"}).logits[0]
            assert (together[span] - alone).abs().max() < 1e-3 * alone.abs().max()

    # A picture is stored once, at a byte a value. OneVision tiles it only when it is alone, so there it is two items.
    media = build.table("media").to_pylist()
    assert [item["kind"] for item in media].count("image") == (3 if name == "llava_onevision" else 2)
    assert media[0]["nbytes"] < 1.1 * dataset.sample(1)["pixel_values"].numel() + 100_000


def test_the_rest_of_mmprep_works_as_elsewhere(rows, build, tmp_path):
    folder = processor_checkpoints.make("internvl", tmp_path / "model", None)
    first = build(rows, folder, video__num_frames=3)
    estimate = build.summary(None, folder, dry_run=True, video__num_frames=3)
    assert (estimate.tokens, estimate.packs) == (first.samples["length"].to_numpy().sum(), len(first))
    assert estimate.bytes == pytest.approx(json.loads(run("info", build.out, "--json").stdout)["bytes"], rel=0.1)
    padded = build(None, folder, video__num_frames=3, pack__layout="padded")
    assert build.last.media_decoded == 0 and "attention_mask" in padded[0]
    assert first.media(4)[0].data.shape == (3, 48, 80, 3)
    assert "<video 3×96×160: 768 tokens>" in run("show", build.out, 4, "--frames", tmp_path / "frames.png").stdout
    findings = StrictComparison(str(build.out), model=None, recipe_template=False).check(5)
    assert [(finding.verdict, "pack logits" in finding.checked) for finding in findings] == [("same", True)] * 5

    build(None, folder, video__num_frames=3, pack__max_samples=1)
    with_dummy = mmprep.PackedDataset(build.out, dummy_media=True)
    batch = with_dummy[with_dummy.samples["pack"][0].as_py()]
    assert tiny_model(folder)(**{key: value for key, value in batch.items() if key != "labels"}).logits.any()
    assert len(batch["pixel_values"]) == 1 and torch.equal(
        batch["labels"][batch["labels"] >= 0], (own := first.sample(0)["labels"])[own >= 0]
    )
    loading = (
        f"import mmprep, sys; list(mmprep.PackedDataset({str(build.out)!r})); assert 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", loading], check=True)

    with pytest.raises(UsageError, match=r"decode\.store has no meaning"):
        build(None, folder, decode__store="jpeg")


def test_a_template_that_drops_the_media_is_refused_with_the_cause(rows, build, tmp_path):
    folder = processor_checkpoints.make("mistral3", tmp_path / "model", None)
    template = (
        "{% for turn in messages %}[{{ turn.role }}]{% for part in turn.content %}{{ part.text }}{% endfor %}"
        "{{ eos_token }}{% endfor %}"
    )
    with pytest.raises(UsageError, match="for image, its chat template writes no placeholder for image"):
        build(rows, folder, prompt__chat_template=template)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("instructblipvideo", "qformer_input_ids has other values"),  # It tokenizes the text a second time.
        ("mllama", "cross_attention_mask has the shape"),
        ("diffusion_gemma", "writes text token by token"),
    ],
)
def test_what_cannot_be_reproduced_is_refused_with_what_differed(name, words, rows, build, tmp_path):
    with pytest.raises(UsageError, match=words):
        build(rows, default_checkpoints.make(name, tmp_path / name))
