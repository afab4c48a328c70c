"""The table of arguments is whole, and what it allows gives the loss of the same samples, each run alone."""

import dataclasses
import json
import re
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer, MixtralConfig, MixtralForCausalLM, TrainingArguments

import mmprep
from mmprep.errors import UsageError
from mmprep.integrations._arguments import ARGUMENTS
from mmprep.integrations._checks import judge_arguments
from mmprep.integrations.transformers import PackTrainer
from tests.integrations.environments import environment, run_in
from tests.integrations.expected import dft, mean_over_tokens, smoothed
from tests.integrations.test_pack_trainer import ONE_STEP, counting_rows, watch_lengths
from tests.support.checkpoints import VOCABULARY, WHISPER, tiny_text
from tests.support.media import chirp, write_sound
from tests.support.omni_checkpoints import OMNI, make_omni

TOUCHES_THE_RESULT = re.compile(
    "loss|label|logits|mask|attn|attention|sampl|shuffl|batch|pack|padding|pad_|parallel|length|truncat|accumulat"
    "|average|liger|unsloth|kernel|neftune|dataloader|dataset|stream|interleave|mix_|template|think|_prompt|_cache"
    "|checkpointing|static_graph|unused|^(data_)?seed"
)
CLASSES = {
    "transformers": ["transformers:Seq2SeqTrainingArguments"],
    "trl_sft": ["trl:SFTConfig"],
    "trl_dpo": ["trl:DPOConfig"],
    "swift": ["swift.arguments:SftArguments"],
    "llamafactory": [f"llamafactory.hparams:{kind}Arguments" for kind in ("Model", "Data", "Finetuning", "Training")],
}
QUIET = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}


@pytest.mark.parametrize(
    "trainer", [name if name.startswith("tr") else pytest.param(name, marks=pytest.mark.slow) for name in CLASSES]
)
def test_the_table_has_every_argument_that_may_touch_the_result(trainer):
    if trainer.startswith("tr"):
        names = [field.name for name in CLASSES[trainer] for field in dataclasses.fields(resolve_name(name))]
    else:
        printed = run_in(environment(trainer), Path(__file__).parent / "scripts/list_arguments.py", *CLASSES[trainer])
        names = json.loads(printed.splitlines()[-1])
    touching = set(filter(TOUCHES_THE_RESULT.search, names))
    assert len(touching) > 20 and touching - ARGUMENTS[trainer].keys() - ARGUMENTS["transformers"].keys() == set()


@pytest.fixture(scope="module")
def packs(make_builder, mixed_rows):
    dataset = make_builder()([*mixed_rows, *counting_rows(3, start=20)], pack__max_samples=2)
    assert len(dataset) == ONE_STEP["gradient_accumulation_steps"]
    return dataset


def plain(logits, labels):
    return cross_entropy(logits, labels, reduction="none")


WORKERS = {"dataloader_num_workers": 1, "dataloader_prefetch_factor": 1, "dataloader_persistent_workers": True}
OTHERS = {"average_tokens_across_devices": False, "use_cache": True, "remove_unused_columns": False, "data_seed": 3}
OTHERS |= {"label_names": ["labels"], "prediction_loss_only": True, "dataloader_drop_last": True}


def assert_loss_and_step(made, packs, network, by_token):
    """One step of gradient descent at a rate of 1 subtracts the gradient itself."""
    loss = mean_over_tokens(network, packs, by_token)
    assert made.evaluate(packs)["eval_loss"] == pytest.approx(loss, abs=1e-4)
    assert made.train().training_loss == pytest.approx(loss, abs=1e-4)
    for before, after in zip(network.parameters(), made.model.parameters(), strict=True):
        gradient = torch.zeros_like(before) if before.grad is None else before.grad
        assert torch.allclose(before - after, gradient, atol=1e-4 + 1e-3 * gradient.abs().max())


@pytest.mark.parametrize(
    ("arguments", "by_token"),
    [
        ({"label_smoothing_factor": 0.2}, smoothed),
        pytest.param({"gradient_checkpointing": True} | WORKERS | OTHERS, plain, marks=pytest.mark.slow),
        pytest.param({"activation_checkpointing": True}, plain, marks=pytest.mark.slow),
    ],
    ids=["smoothing", "others", "activation_checkpointing"],
)
def test_transformers(arguments, by_token, packs, model, tmp_path):
    made = PackTrainer(model(), TrainingArguments(tmp_path, **QUIET | ONE_STEP | arguments), train_dataset=packs)
    assert_loss_and_step(made, packs, model(), by_token)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "by_token"),
    [
        ({"label_smoothing_factor": 0.2}, smoothed),
        (
            {"loss_type": "dft", "assistant_only_loss": True, "completion_only_loss": True},
            dft,
        ),
    ],
    ids=["smoothing", "dft"],
)
def test_trl(arguments, by_token, packs, model, processor, tmp_path):
    from trl import SFTConfig

    from mmprep.integrations.trl import PackSFTTrainer

    config = SFTConfig(tmp_path, **QUIET | ONE_STEP | arguments)
    made = PackSFTTrainer(model(), config, train_dataset=packs, eval_dataset=packs, processing_class=processor())
    assert_loss_and_step(made, packs, model(), by_token)


@pytest.mark.slow
def test_experts_are_balanced_over_a_pack_as_over_a_batch(build, tmp_path):
    from trl import SFTConfig

    from mmprep.integrations.trl import PackSFTTrainer

    dataset, tokenizer = build(counting_rows(3), VOCABULARY), AutoTokenizer.from_pretrained(VOCABULARY)
    config = MixtralConfig(**tiny_text(tokenizer), router_aux_loss_coef=0.5)
    network, samples = MixtralForCausalLM(config), [dataset.sample(number) for number in range(3)]
    padded = {
        key: pad_sequence([sample[key][0] for sample in samples], batch_first=True, padding_value=filling)
        for key, filling in {"input_ids": 0, "attention_mask": 0, "labels": -100}.items()
    }
    expected = network(**padded, output_router_logits=True)
    settings = SFTConfig(tmp_path, router_aux_loss_coef=0.5, max_steps=1, **QUIET)
    made = PackSFTTrainer(network, settings, train_dataset=dataset, processing_class=tokenizer)
    assert len(dataset) == 1 and expected.aux_loss > 1
    assert made.train().training_loss == pytest.approx(expected.loss.item(), abs=1e-4)


@pytest.mark.slow
def test_whisper_is_smoothed_without_a_shift(build, model, tmp_path):
    sound = str(write_sound(tmp_path / "a.wav", [chirp(1, 16_000)]))
    dataset = build([{"audio": sound, "text": text, "language": "en"} for text in ("Hi", "Hello there")], WHISPER)
    network, batch = model(WHISPER), dataset[0]
    expected = smoothed(network(**batch).logits[batch["labels"] >= 0], batch["labels"][batch["labels"] >= 0]).mean()
    made = PackTrainer(network, TrainingArguments(tmp_path, label_smoothing_factor=0.2, **QUIET))
    assert made.evaluate(dataset)["eval_loss"] == pytest.approx(expected.item(), abs=1e-4)


@pytest.mark.parametrize(
    ("trainer", "name", "value", "recipe"),
    [
        ("transformers", "neftune_noise_alpha", 5.0, {"pack__layout": "padded"}),
        ("transformers", "train_sampling_strategy", "sequential", {"pack__order": "manifest"}),
        ("swift", "tuner_backend", "unsloth", {"pack__layout": "padded"}),
        ("swift", "loss_scale", "last_round+ignore_empty_think", {"prompt__train_on": "last"}),
        ("llamafactory", "use_unsloth", True, {"pack__layout": "padded"}),
        ("llamafactory", "mask_history", True, {"prompt__train_on": "last"}),
        ("llamafactory", "disable_shuffling", True, {"pack__order": "manifest"}),
        ("llamafactory", "max_samples", 2, {"limit": 2}),
    ],
)
def test_an_argument_is_refused_until_the_shards_agree_with_it(trainer, name, value, recipe, build):
    with pytest.raises(UsageError, match=name):
        judge_arguments(trainer, {name: value}, build(counting_rows(3)))
    judge_arguments(trainer, {name: value}, build(**recipe))


def test_a_curriculum_keeps_its_order(build, model, tmp_path):
    dataset = build(counting_rows(6), pack__max_samples=1, pack__order="manifest")
    lengths = watch_lengths(network := model())
    PackTrainer(network, TrainingArguments(tmp_path, num_train_epochs=2, **QUIET), train_dataset=dataset).train()
    assert lengths == dataset.samples["length"].to_pylist() * 2


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"gradient_accumulation_steps": 2}, "accumulation"),
        ({"label_smoothing_factor": 0.1, "dataloader_num_workers": 1}, "label smoothing"),
        ({}, "weights of a mix"),
    ],
)
def test_the_stock_trainer_is_refused_where_it_would_be_wrong(arguments, words, packs, model, tmp_path):
    from transformers import Trainer

    options = QUIET | {"per_device_train_batch_size": 1, "remove_unused_columns": False} | arguments
    dataset = packs if arguments else mmprep.MixedDataset([packs, packs], [1, 3])
    with pytest.raises(UsageError, match=f"{words}.*PackTrainer"):
        Trainer(model(), TrainingArguments(tmp_path, **options), mmprep.single_pack, dataset).train()


@pytest.mark.slow
def test_trl_on_a_model_whose_encoders_its_fused_head_would_skip(build, mixed_rows, model, tmp_path):
    from trl import SFTConfig

    from mmprep.integrations.trl import PackSFTTrainer

    make_omni(OMNI[0], folder := tmp_path / "omni")
    dataset = build(mixed_rows[:4], folder, pack__max_samples=1)
    made = PackSFTTrainer(model(folder), SFTConfig(tmp_path, **QUIET | ONE_STEP), train_dataset=dataset)
    assert_loss_and_step(made, dataset, model(folder), plain)
