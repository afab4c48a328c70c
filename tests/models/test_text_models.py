"""Text-only models, against their tokenizers and their models."""

import json
import os

import pytest
import torch
import transformers
from tokenizers.processors import TemplateProcessing

from mmprep.errors import DatasetError, UsageError
from mmprep.models import transformers_versions
from mmprep.models.text_llm import TextLLM
from tests.support import reference
from tests.support.building import run, run_json
from tests.support.checkpoints import VOCABULARY
from tests.support.media import scene
from tests.support.rows import chat, image_row, reasons, write_rows
from tests.support.text_models import leak_of_a_pack, save_text_checkpoint, tiny_model

pytestmark = pytest.mark.slow
ROWS = [
    chat("What is 2 + 2?", "4", "And 3 + 3?", "It's 6."),
    chat("What is the capital of France?", "The capital of France is Paris."),
    chat("Say hello.", "Hello!"),
]


def assert_equals_the_tokenizer(dataset, tokenizer):
    for number, row in enumerate(ROWS):
        theirs = tokenizer.apply_chat_template(row["messages"], return_dict=True, return_tensors="pt")
        reference.assert_same_inputs(dataset.sample(number), theirs, std=1)
        answers = [turn["content"] + "<|im_end|>" for turn in row["messages"] if turn["role"] == "assistant"]
        assert reference.trained_texts(tokenizer, dataset.sample(number)["labels"]) == answers


@pytest.mark.parametrize("model_type", TextLLM.model_types)
def test_each_claimed_type_keeps_packed_samples_apart(model_type):
    assert leak_of_a_pack(model_type) < 1e-4


def test_the_measure_sees_a_type_that_leaks():
    assert leak_of_a_pack("bloom") > 0.1


@pytest.fixture(scope="module")
def built(make_builder):
    build = make_builder()
    scene(90, 60).save(build.folder / "a.png")
    return build, build([*ROWS, image_row("a.png")], None, recipe="text")


def test_the_real_smollm2_gives_a_pack_the_loss_of_its_samples_alone(built):
    _, dataset = built
    assert_equals_the_tokenizer(dataset, transformers.AutoTokenizer.from_pretrained(VOCABULARY))
    assert len(dataset) == 1 and "attention_mask" not in dataset[0]
    model = transformers.AutoModelForCausalLM.from_pretrained(VOCABULARY, dtype=torch.float32)
    together, alone = reference.pack_and_sample_losses(model, dataset)
    assert together == pytest.approx(alone, abs=1e-4) and together < 3


def test_a_row_with_media_is_rejected(built):
    _, dataset = built
    assert reasons(dataset) == {4: "unsupported_media"}
    assert "llama models take only text" in dataset.rejects["message"][0].as_py()


def test_the_commands_work_or_refuse(built, tmp_path):
    build, dataset = built
    findings = run_json("verify", build.out, "--reference", 3)["reference"]
    assert [finding["verdict"] for finding in findings] == ["same"] * 3
    assert all("pack logits" in finding["checked"] for finding in findings)
    assert "⟦Hello!<|im_end|>⟧" in run("show", build.out, 2).stdout
    assert "no processor to save" in run("processor", build.out, "--out", tmp_path / "served", code=2).stderr

    tokenizer = transformers.AutoTokenizer.from_pretrained(VOCABULARY)
    dataset.check_processor(tokenizer)
    tokenizer.add_tokens(["<new>"])
    with pytest.raises(DatasetError, match="another tokenizer"):
        dataset.check_processor(tokenizer)


def test_the_build_needs_no_torch(build, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/torch.py").write_text("raise SystemExit('torch was imported')")
    path = os.pathsep.join([str(tmp_path / "site"), os.environ.get("PYTHONPATH", "")])
    write_rows(build.manifest, ROWS)
    run(*build.command(model=VOCABULARY), env=os.environ | {"PYTHONPATH": path})


@pytest.mark.parametrize(("model_type", "more"), [("llama", {}), ("gpt2", {}), ("mamba", {"state_size": 4})])
def test_any_llm_gets_its_tokenizers_ids_and_the_logits_of_samples_alone(model_type, more, build, tmp_path):
    """This tokenizer adds a first token to plain text, as Llama's does, but never to a chat template's."""
    folder = save_text_checkpoint(tmp_path / "model", model_type, **more)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, bos_token="<|endoftext|>")
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<|endoftext|> $A", None, [("<|endoftext|>", 0)])
    tokenizer.save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert tokenizer("a").input_ids[0] == 0

    dataset = build(ROWS, folder)
    family = json.loads((build.out / "dataset.json").read_text())["layout"]["family"]
    assert family["name"] == ("text_llm" if model_type == "llama" else "processor")
    assert ("attention_mask" in dataset[0]) == (model_type == "mamba")
    assert_equals_the_tokenizer(dataset, tokenizer)
    reference.assert_packs_equal_samples_alone(tiny_model(transformers.AutoConfig.from_pretrained(folder)), dataset)


def test_a_bidirectional_checkpoint_of_a_claimed_type_is_refused(build, tmp_path):
    folder = save_text_checkpoint(tmp_path / "model", "gemma3_text", use_bidirectional_attention=True)
    with pytest.raises(UsageError, match="attend to those after them"):
        build(ROWS, folder)


def test_an_encoder_is_refused(build, tmp_path):
    with pytest.raises(UsageError, match="is refused"):
        build(ROWS, save_text_checkpoint(tmp_path / "model", "bert"))


def test_packs_are_refused_on_a_transformers_that_leaks(build, tmp_path, monkeypatch):
    dataset = build(ROWS, save_text_checkpoint(tmp_path / "model", "gpt_oss"))
    monkeypatch.setattr(transformers_versions, "installed_release", lambda: (5, 19))
    with pytest.raises(DatasetError, match=r"gpt_oss can let packed samples see each other.*pack\.layout=padded"):
        dataset[0]


@pytest.mark.parametrize(
    ("model_type", "rope", "more"),
    [
        ("llama", {"rope_type": "dynamic", "factor": 4.0}, {"max_position_embeddings": 96}),
        (
            "phi3",
            {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8},
            {"original_max_position_embeddings": 96},
        ),
    ],
)
def test_a_sample_that_would_rescale_its_pack_is_kept_out(model_type, rope, more, build, tmp_path):
    folder = save_text_checkpoint(tmp_path / "model", model_type, rope_parameters=rope | {"rope_theta": 1e4}, **more)
    short = {"messages": [{"role": "system", "content": "Hi"}, *chat("a", "b")["messages"]]}
    rows, config = [short, *ROWS, chat("Count.", "one two " * 90)], transformers.AutoConfig.from_pretrained(folder)
    with pytest.raises(UsageError, match=r"over 96 tokens.*--seq-len 96"):
        build(rows, folder)
    reference.assert_packs_equal_samples_alone(tiny_model(config), build(rows, folder, seq_len=96))
    assert len(build(rows, folder, pack__max_samples=1)) == len(rows)
    with pytest.raises(AssertionError, match=r"< 0\.0001"):  # The logits differ, so the refusal is needed.
        reference.assert_packs_equal_samples_alone(tiny_model(config), build(rows, VOCABULARY))
