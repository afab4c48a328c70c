"""Idefics3, against the real processors and weights of SmolVLM-256M and granite-docling."""

import json

import pytest
import torch
import transformers
from PIL import Image, ImageDraw, ImageFont

from mmprep.config.checkpoint import find_checkpoint
from mmprep.errors import UsageError
from tests.support import reference
from tests.support.building import run, run_json
from tests.support.rows import chat, reasons

pytestmark = pytest.mark.slow
SMOLVLM_1 = "HuggingFaceTB/SmolVLM-256M-Instruct"
DOCLING = "ibm-granite/granite-docling-258M"


def real_model(name):
    return transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)


@pytest.mark.parametrize("name", [SMOLVLM_1, DOCLING])
def test_inputs_equal_the_processors_and_video_is_rejected(name, build, mixed_rows, processor):
    dataset = build(mixed_rows[:4], name)
    assert reasons(dataset) == {4: "unsupported_media"}
    for number, row in enumerate(mixed_rows[:3]):
        theirs, _ = reference.smolvlm_inputs(processor(name), row)
        reference.assert_same_inputs(dataset.sample(number), theirs, std=0.5)
        trained = reference.trained_texts(processor(name).tokenizer, dataset.sample(number)["labels"])
        answers = [turn["content"] for turn in row["messages"] if turn["role"] == "assistant"]
        end = "<|end_of_text|>" if name == DOCLING else "<end_of_utterance>"
        assert [text.strip() for text in trained] == [answer + end for answer in answers]
    dataset.check_processor(processor(name))


@pytest.fixture
def flat_rows(tmp_path):
    """Black and mid-grey come nearest to the all-zero tile, which the model would drop as padding."""
    for name, colour in (("black", (0, 0, 0)), ("grey", (128, 128, 128))):
        Image.new("RGB", (64, 64), colour).save(tmp_path / f"{name}.png")
    pictured = [chat("<image>What colour is this?", f"{name}.", images=[f"{name}.png"]) for name in ("black", "grey")]
    return [*pictured, chat("What is 2 + 2?", "4")]


@pytest.mark.slow
def test_the_real_smolvlm_gives_a_pack_the_loss_of_its_samples_alone(build, flat_rows):
    dataset = build(flat_rows, None, recipe="idefics3", image__max_pixels=512**2)
    together, alone = reference.pack_and_sample_losses(real_model(SMOLVLM_1), dataset)
    assert together == pytest.approx(alone, abs=1e-4) and together < 5


def test_a_padded_dataset_is_verified_and_its_processor_saved(build, flat_rows, tmp_path):
    build(flat_rows, DOCLING, image__max_pixels=512**2, pack__layout="padded")
    findings = run_json("verify", build.out, "--reference", 3)["reference"]
    assert all(finding["verdict"] == "same" and "pack logits" in finding["checked"] for finding in findings)
    run("processor", build.out, "--out", tmp_path / "served")
    assert transformers.AutoProcessor.from_pretrained(tmp_path / "served").image_processor.size["longest_edge"] == 512


def test_granite_docling_reads_a_stored_page(build, processor, tmp_path):
    page, line = Image.new("RGB", (512, 512), "white"), "Annual Report"
    ImageDraw.Draw(page).text((40, 60), line, "black", ImageFont.load_default(28))
    page.save(tmp_path / "page.png")
    row = {"messages": [{"role": "user", "content": "<image>Convert this page to docling."}], "images": ["page.png"]}
    batch = build([row], DOCLING, task="prompt", image__max_pixels=512**2)[0]
    written = real_model(DOCLING).generate(**batch, max_new_tokens=28, do_sample=False, use_cache=True)
    assert line in processor(DOCLING).decode(written[0, batch["input_ids"].shape[1] :])


def test_settings_that_make_a_black_tile_padding_are_refused(build, tmp_path):
    source = find_checkpoint(SMOLVLM_1)
    source.copy_files(["config.json", "processor_config.json"], tmp_path)
    settings = source.json("preprocessor_config.json") | {"do_normalize": False}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    with pytest.raises(UsageError, match="drops a tile of that colour as padding"):
        build([chat("a", "b")], tmp_path)
