"""`mmprep.generate`, against the model with its own processor, sample by sample."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import mmprep
from tests.support.checkpoints import SMOLVLM, WHISPER
from tests.support.media import plain_sound, scene, write_sound, write_video
from tests.support.reference import qwen_inputs, smolvlm_inputs
from tests.support.rows import chat


@torch.no_grad()
def answer(network, tokenizer, inputs, **options):
    new_ids = network.generate(**inputs, **options)[0, inputs["input_ids"].shape[1] :]
    return tokenizer.decode(new_ids, skip_special_tokens=True).strip()


def asking(row):
    """Return a row up to its last question that has an answer."""
    last = max(at for at, turn in enumerate(row["messages"]) if turn["role"] == "assistant")
    return row | {"messages": row["messages"][:last]}


@pytest.fixture
def rows(tmp_path):
    scene(256, 256, 1).save(square := str(tmp_path / "a.png"))
    scene(320, 256, 2).save(wide := str(tmp_path / "b.png"))
    return [
        chat("2 + 2?", "4", "And 3 + 3?", "It's 6.", id="sums"),
        chat("<image>What?", "A square.", images=[square], id="one"),
        chat("<image>This?", "Wide.", "<image>And this?", "Not.", images=[wide, square], id="two"),
    ]


@pytest.mark.parametrize(("task", "options"), [("sft", {}), ("prompt", {}), ("sft", {"num_beams": 2})])
def test_conversations_and_prompts_in_batches(task, options, build, rows, model, processor, capsys):
    rows[0]["messages"][1]["weight"] = 2
    build(rows, task=task)
    dataset, network = mmprep.PackedDataset(build.out, augment_pixels=lambda frames, _: frames * 0), model().train()
    table = mmprep.generate(network, processor(), dataset, max_new_tokens=4, **options).to_pydict()
    assert network.training and "Generating: 3 samples" in capsys.readouterr().err
    inputs = [qwen_inputs(processor(), asking(row), add_generation_prompt=True)[0] for row in rows]
    assert table == {
        "id": ["sums", "one", "two"],
        "source_name": ["train.jsonl"] * 3,
        "reference": ["It's 6.", "A square.", "Not."],
        "prediction": [answer(model(), processor().tokenizer, each, max_new_tokens=4, **options) for each in inputs],
    }


def test_a_pair_is_asked_its_prompt_and_later_media_is_left_out(build, rows, model, processor):
    inputs = qwen_inputs(processor(), asking(rows[1]), add_generation_prompt=True)[0]
    expected = {
        "reference": "A square.",
        "prediction": answer(model(), processor().tokenizer, inputs, max_new_tokens=3),
    }
    longer = chat("<image>What?", "A square.", "<image>This?", "Wide.", images=rows[2]["images"][::-1])
    longer["messages"][3]["train"] = False
    pair = {"prompt": "<image>What?", "chosen": "A square.", "rejected": "No.", "images": rows[1]["images"]}
    for row, task in ((longer, "sft"), (pair, "preference")):
        table = mmprep.generate(model(), processor(), build([row], task=task), max_new_tokens=3)
        assert table.select(expected).to_pylist() == [expected]
    with pytest.raises(mmprep.DatasetError, match="no questions to answer"):
        mmprep.generate(model(), processor(), build([{"text": "A document."}], task="pretrain"))


@pytest.mark.slow
def test_the_real_smolvlm(build, processor, tmp_path):
    Image.new("RGB", (400, 300), "red").save(red := str(tmp_path / "red.png"))
    video = str(write_video(tmp_path / "a.mp4", 10, (512, 512), fps=10))
    rows = [
        chat("<image>Which colour is this? Answer in one word.", "Red.", images=[red]),
        chat("<video>Describe it.", "Bars.", videos=[video]),
        chat("What is the capital of France?", "Paris."),
    ]
    dataset = build(rows, "smolvlm", image__max_pixels=512**2)
    network = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    found = mmprep.generate(network, processor("smolvlm"), dataset, max_new_tokens=8)["prediction"].to_pylist()
    own = transformers.AutoProcessor.from_pretrained(SMOLVLM, size={"longest_edge": 512})
    inputs = [smolvlm_inputs(own, asking(row), add_generation_prompt=True)[0] for row in rows]
    assert found == [answer(network, own.tokenizer, each, max_new_tokens=8) for each in inputs]
    assert "red" in found[0].lower()


@pytest.mark.slow
def test_the_real_whisper(build, model, processor, corpus, tmp_path):
    (said, _), rate = plain_sound(next(corpus.glob("whisper/**/jfk.flac")))
    rows, expected, network = [], [], model(WHISPER)
    for number, (start, stop, language) in enumerate([(0, 3, "en"), (5, 11, "en"), (0, 8, "de")]):
        piece = np.interp(np.arange(start * 16_000, stop * 16_000) * rate / 16_000, np.arange(len(said)), said)
        write_sound(path := tmp_path / f"{number}.wav", [piece := np.rint(piece * 32_768) / 32_768])
        rows.append({"audio": str(path), "text": f"Part {number}.", "language": language})
        inputs = processor(WHISPER)(piece, sampling_rate=16_000, return_tensors="pt")
        ids = network.generate(**inputs, language=language, task="transcribe", max_new_tokens=24)
        expected.append(processor(WHISPER).decode(ids[0], skip_special_tokens=True).strip())
    table = mmprep.generate(network, processor(WHISPER), build(rows, WHISPER), max_new_tokens=24)
    assert table["prediction"].to_pylist() == expected and "fellow Americans" in expected[0]
    assert table["reference"].to_pylist() == ["Part 0.", "Part 1.", "Part 2."]
