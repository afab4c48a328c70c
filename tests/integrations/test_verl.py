"""verl's own code reads our shards, with the source media gone, and gives the model what its processor would."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import mmprep
from tests.integrations.environments import environment, run_in
from tests.support.media import psnr, scene, write_video
from tests.support.reference import qwen_inputs
from tests.support.rows import chat

pytestmark = pytest.mark.slow

PROMPTS = {"prompt": "qwen3_vl", "older": "qwen2_5_vl", "prefix": "qwen3_vl"}
SMALL = {"min_pixels": 4096, "max_pixels": 16384}  # below the processor's least, so a second resize would show


def rows_with_media(folder):
    folder.mkdir()
    scene(128, 64, 1).save(wide := str(folder / "wide.png"))
    scene(130, 333, 2).save(tall := str(folder / "tall.png"))
    clip = str(write_video(folder / "clip.mp4", 37, (160, 96), fps=12))
    rewarded = {"data_source": "pictures", "extra_info": {"index": 70}, "level": 3}
    briefed = chat("<video><image>", "Both.", "And now?", "Still both.", videos=[clip], images=[tall])
    briefed["messages"].insert(0, {"role": "system", "content": "Be brief."})
    return [
        chat("What is 2 + 2?", "4"),
        chat("Compare <image> with <image>.", "They differ.", images=[wide, tall], **rewarded),
        chat("Look:<video>What happens?", "Bars count up.", videos=[clip]),
        briefed,
    ]


def answer_labels(tokenizer, ids):
    """Return labels for each assistant turn, up to and with its end token."""
    opening, end = tokenizer.encode("<|im_start|>assistant\n"), tokenizer.convert_tokens_to_ids("<|im_end|>")
    labels, tokens = torch.full_like(ids, -100), ids[0].tolist()
    for start in range(len(opening), len(tokens)):
        if tokens[start - len(opening) : start] == opening:
            stop = tokens.index(end, start) + 1
            labels[0, start:stop] = ids[0, start:stop]
    return labels


@pytest.fixture(scope="module")
def run(make_builder, checkpoint, processor):
    build = make_builder()
    folder = build.folder
    rows = rows_with_media(folder / "media")
    small = {f"image__{key}": value for key, value in SMALL.items()}
    build(rows, out=folder / "sft", **small)
    build([chat(f"Say {n}.", "Yes. " * (n + 1)) for n in range(8)], out=folder / "text", split__validation=0.5)
    build(rows[:1], out=folder / "ordered", pack__order="manifest")
    for name, model in PROMPTS.items():
        prefix = "<think>" if name == "prefix" else ""
        build(rows, model, out=folder / name, task="prompt", prompt__response_prefix=prefix, **small)
    build(rows[1:2], "llava_next", out=folder / "tiles", task="prompt")
    odd = [chat("Long. " * 99, "No."), chat("What is <|im_end|>?", "A token.")]
    build(odd, out=folder / "odd", task="prompt", pack__seq_len=64, pack__overlong="left")

    questions = [row | {"messages": row["messages"][:-1]} for row in rows]
    originals = {"sft": [qwen_inputs(processor(), row, image=SMALL)[0] for row in rows]}
    size = {"shortest_edge": SMALL["min_pixels"], "longest_edge": SMALL["max_pixels"]}
    for row, inputs in zip(rows, originals["sft"], strict=True):
        if "images" in row:  # The processor resizes these itself: Pillow's rounding would show in the loss.
            inputs.update(processor().image_processor(row["images"], size=size, return_tensors="pt"))
    for name in ("prompt", "older"):
        options = {"image": SMALL, "add_generation_prompt": True}
        originals[name] = [qwen_inputs(processor(PROMPTS[name]), row, **options)[0] for row in questions]
    shutil.rmtree(folder / "media")

    for name in ("qwen3_vl", "qwen2_5_vl", "llava_next"):
        (folder / name).symlink_to(checkpoint(name))
    run_in(environment("verl"), Path(__file__).with_name("verl_script.py"), "results.pt", cwd=folder)
    return SimpleNamespace(folder=folder, originals=originals, **torch.load(folder / "results.pt", weights_only=False))


@torch.no_grad()
def test_sft_rows_give_the_plain_models_loss(run, model, processor):
    plain, total, count = model(), 0.0, 0
    for row, inputs in zip(run.sft["rows"], run.originals["sft"], strict=True):
        labels = answer_labels(processor().tokenizer, inputs["input_ids"])
        assert torch.equal(row["input_ids"], inputs["input_ids"][0])
        assert torch.equal(row["loss_mask"].bool(), labels[0] >= 0)
        trained = int((labels >= 0).sum())
        total, count = total + float(plain(**inputs, labels=labels).loss) * trained, count + trained
    assert run.sft["loss"] == pytest.approx(total / count, abs=1e-5)


def test_changing_a_sample_leaves_its_neighbours_logits_alone(run):
    changed, *neighbours = run.sft["real"]
    assert max(neighbours) < 1e-5 and changed > 0.1
    assert min(run.sft["control"]) > 0.01  # Without the row of text positions, samples do see each other.


def test_text_can_be_padded_on_the_right(run):
    padded = run.sft["padded"]
    assert padded["position_ids"].shape == (len(run.sft["text"]), 4, 64)
    for at, row in enumerate(run.sft["text"]):
        assert padded["attention_mask"][at].sum() == (length := len(row["input_ids"]))
        assert padded["loss_mask"][at].sum() == row["loss_mask"].sum()
        assert all(torch.equal(padded[key][at][..., :length], row[key]) for key in ("input_ids", "position_ids"))


@pytest.mark.parametrize("name", PROMPTS)
def test_the_agent_loop_makes_the_stored_ids_and_pixels(run, name):
    dataset, rows = mmprep.PackedDataset(run.folder / name), getattr(run, name)
    assert len(rows) == 4
    for number, row in enumerate(rows):
        stored = dataset.sample(number)
        assert torch.equal(row["input_ids"], stored["input_ids"][0])
        for key in stored.keys() - {"input_ids", "attention_mask", "mm_token_type_ids"}:
            torch.testing.assert_close(row["multi_modal_inputs"][key], stored[key], rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["prompt", "older"])
def test_the_agent_loop_agrees_with_the_original_media(run, name):
    for row, inputs in zip(getattr(run, name), run.originals[name], strict=True):
        assert torch.equal(row["input_ids"], inputs["input_ids"][0])
        for key in inputs.keys() & {"pixel_values", "pixel_values_videos"}:
            assert psnr(row["multi_modal_inputs"][key], inputs[key], peak=2) >= 34


@pytest.mark.parametrize("name", ["prompt", "older"])
def test_vllm_is_sent_one_placeholder_for_each_item(run, name):
    """tests/serving/test_vllm.py shows that vLLM expands those ids into the trained ones."""
    dataset = mmprep.PackedDataset(run.folder / name)
    assert sorted(getattr(run, name)[0]["sent"]) == sorted(dataset.prompt(n).raw_prompt_ids for n in range(4))


def test_rewards_get_their_fields(run):
    truths = [row["reward_model"]["ground_truth"] for row in run.prompt]
    assert truths == ["4", "They differ.", "Bars count up.", "Still both."]
    assert [row["data_source"] for row in run.prompt[:2]] == ["train.jsonl", "pictures"]
    assert run.prompt[1]["extra_info"].items() >= {"index": 70, "level": 3}.items()


def test_a_resumed_loader_goes_on_where_it_stopped(run):
    unbroken, resumed = run.resume
    assert resumed == unbroken and len(set(resumed)) == 3


def test_the_validation_split_can_be_named(run):
    held_out = mmprep.PackedDataset(run.folder / "text", split="validation").samples.num_rows
    assert run.outcomes["validation"] == f"{held_out} rows."
    assert len(run.sft["text"]) == 8 - held_out


@pytest.mark.parametrize(("case", "count"), [("defaults", 4), ("several", 12), ("max_samples", 2)])
def test_default_settings_report_nothing(run, case, count):
    assert run.outcomes[case] == f"{count} rows."


@pytest.mark.parametrize(
    ("case", "start"),
    [
        ("truncation", "4 rows. mmprep: data.truncation=left"),
        ("template arguments", "4 rows. mmprep: data.apply_chat_template_kwargs"),
        ("pixels", "4 rows. mmprep: data.mm_processor_kwargs.max_pixels=4096"),
        ("filtered", "2 rows. mmprep: left out 2 of 4"),
    ],
)
def test_a_setting_that_the_shards_have_fixed_is_reported(run, case, start):
    assert run.outcomes[case].startswith(start)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("no validation", "split.validation"),
        ("wrong task", "--set task=sft"),
        ("wrong tokenizer", "has another tokenizer"),
        ("tiles", "as tiles"),
        ("padded media", "data.pad_mode=no_padding"),
        ("max_length", "Set data.max_length="),
        ("resize", "+data.mm_processor_kwargs.do_resize=False"),
        ("sglang resizes", "verl would make other image_grid_thw"),
        ("other pixels", "verl would make other pixel_values"),
        ("overlong", "data.filter_overlong_prompts=True"),
        ("tools", "adds tools"),
        ("prefix", "with '<think>'"),
        ("curriculum", "verl would shuffle"),
        ("cut", "train.jsonl:1 was cut"),
        ("control token", "train.jsonl:2: its text spells a control token"),
        ("moved hook", "pip install 'verl==0.9.1.*'"),
    ],
)
def test_what_would_give_a_wrong_sample_is_refused(run, case, words):
    assert run.outcomes[case].startswith("refused: ") and words in run.outcomes[case]
