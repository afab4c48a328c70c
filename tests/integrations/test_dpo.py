"""PackDPOTrainer, against TRL's own DPOTrainer on the source rows, and against the plain model on each side alone."""

import copy
import json
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from PIL import Image
from transformers import AutoModelForCausalLM, TrainingArguments
from trl import DPOConfig, DPOTrainer, SFTConfig

import mmprep
from mmprep.errors import UsageError
from mmprep.integrations.transformers import PackTrainer
from mmprep.integrations.trl import PackDPOTrainer, PackSFTTrainer
from tests.integrations.expected import moved, plain_dpo
from tests.integrations.test_pack_trainer import ONE_STEP
from tests.support.checkpoints import VOCABULARY
from tests.support.media import chirp, scene, write_sound, write_video
from tests.support.omni_checkpoints import OMNI, make_omni
from tests.support.processes import torchrun
from tests.support.rows import chat

pytestmark = pytest.mark.slow
ON_CPU = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "logging_steps": 1}


@pytest.fixture
def config(tmp_path):
    return lambda **options: DPOConfig(tmp_path / "run", **ON_CPU | options)


def trl_rows(count, **more):
    """Each pair has lengths of its own, and every second has a history."""
    history = chat("Hello.", "Good day.")["messages"]
    return [
        {
            "prompt": [*history * (number % 2), {"role": "user", "content": "Count" + " on" * number + "."}],
            "chosen": [{"role": "assistant", "content": "One" + ", two" * number + "."}],
            "rejected": [{"role": "assistant", "content": "No" + ", no" * (count - number) + "!"}],
        }
        | {key: values[number % len(values)] for key, values in more.items()}
        for number in range(count)
    ]


def one_step(trainer):
    """Return a step's log, and the weights after it."""
    trainer.train()
    return trainer.state.log_history[0], [each.detach() for each in trainer.model.parameters()]


@pytest.mark.parametrize(
    ("media", "layouts", "options"),
    [
        ("text", ["packed", "padded"], {}),
        ("images", ["packed", "padded"], {}),
        ("text", ["packed"], {"loss_type": ["ipo", "hinge"], "ld_alpha": 0.5, "use_weighting": True}),
    ],
)
def test_a_step_over_packs_is_trls_step_over_one_batch(
    media, layouts, options, build, config, model, processor, tmp_path
):
    rows = theirs = trl_rows(3)
    processing = copy.deepcopy(processor())
    processing.image_processor.size["shortest_edge"] = 4096
    if media == "images":  # At these sizes nothing is resized, so the pixels are equal too.
        scene(64, 64, 1).save(square := str(tmp_path / "a.png"))
        scene(96, 64, 2).save(wide := str(tmp_path / "b.png"))
        rows = trl_rows(3, images=[[square], [wide]])
        theirs = [row | {"images": [Image.open(path) for path in row["images"]]} for row in rows]
    options = ONE_STEP | options | {"learning_rate": 0.01}
    whole = config(**options | {"gradient_accumulation_steps": 1, "per_device_train_batch_size": 3})
    table = Dataset.from_list(theirs)
    log, weights = one_step(DPOTrainer(model(), moved(model()), whole, None, table, processing_class=processing))
    assert abs(log["rewards/margins"]) > 1e-3
    for layout in layouts:
        build(rows, task="preference", pack__layout=layout, pack__max_samples=2, image__min_pixels=4096)
        dataset = mmprep.PackedDataset(build.out, pixels="uint8")
        assert len(dataset) == 2
        trainer = PackDPOTrainer(model(), moved(model()), config(**options), train_dataset=dataset)
        ours, our_weights = one_step(trainer)
        assert {name: ours[name] for name in log} == pytest.approx(log, rel=1e-4, abs=1e-4)
        assert ours["loss"] == pytest.approx(log["loss"], abs=1e-4)
        assert all(torch.allclose(one, other, atol=1e-5) for one, other in zip(weights, our_weights, strict=True))


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen2_audio", "qwen2_5_omni_thinker"])
def test_video_and_audio_with_dummies_and_padding(name, build, config, model, processor, tmp_path):
    sound = str(write_sound(tmp_path / "a.wav", [chirp(0.3, 16_000)]))
    video = str(write_video(tmp_path / "a.mp4", 10, (56, 56), fps=10))
    heard, seen = [chat("<audio>What?", "A chirp.", audios=[sound])], [chat("<video>What?", "Bars.", videos=[video])]
    small = {} if name == "qwen2_audio" else {"video__min_pixels": 3136, "video__max_pixels": 3136}
    rows = [*{"qwen2_5_vl": seen, "qwen2_audio": heard}.get(name, seen + heard), chat("Q", "A")]
    if name in OMNI:  # Its encoders lie outside the part of it that TRL's fused head runs.
        make_omni(name, name := str(tmp_path / "omni"))
    rows = [row | {"rejected_response": "No idea."} for row in rows]
    build(rows, name, task="preference", pack__max_samples=1, **small)
    dataset = mmprep.PackedDataset(build.out, pixels="uint8", dummy_media=True, pad_to=128)
    policy = model(name)
    reference = moved(copy.deepcopy(policy))
    expected = plain_dpo(policy, reference, dataset)
    trainer = PackDPOTrainer(policy, reference, config(**ONE_STEP), None, dataset, processing_class=processor(name))
    log, _ = one_step(trainer)
    assert {key: log[key] for key in expected} == pytest.approx(expected, rel=1e-4, abs=1e-4)


def test_a_few_steps_of_an_adapter_on_real_weights_raise_the_margin(build, config):
    dataset = build(trl_rows(2), VOCABULARY, task="preference")
    policy = AutoModelForCausalLM.from_pretrained(VOCABULARY, dtype=torch.float32)
    options = config(max_steps=3, learning_rate=1e-3, gradient_checkpointing=False)
    adapter = LoraConfig(target_modules=["q_proj", "v_proj"])
    trainer = PackDPOTrainer(policy, args=options, train_dataset=dataset, peft_config=adapter)
    trainer.train()
    first, second, third = (entry["rewards/margins"] for entry in trainer.state.log_history[:3])
    assert trainer.ref_model is None and first == pytest.approx(0, abs=1e-5) and 0.01 < second < third


def test_two_ranks_with_different_numbers_of_pairs_and_resuming(build, checkpoint, model, tmp_path):
    """The ranks train on two pairs and on one. The evaluation has three packs, so one rank only fills a step."""
    dataset = build(trl_rows(3), task="preference", pack__max_samples=2)
    held_out = build(trl_rows(5), task="preference", pack__max_samples=2, out=tmp_path / "held")
    script = Path(__file__).parent / "scripts/train_dpo.py"
    torchrun(2, script, checkpoint("qwen3_vl"), build.out, tmp_path / "held", tmp_path)
    unbroken, resumed = json.loads((tmp_path / "logs.json").read_text())
    for log, prefix, packs in ((unbroken[0], "eval_", held_out), (unbroken[1], "", dataset)):
        expected = plain_dpo(model(), moved(model()), packs)
        assert {key: log[prefix + key] for key in expected} == pytest.approx(expected, rel=1e-4, abs=1e-4)
    assert (unbroken[0]["eval_samples"], unbroken[1]["samples_seen"]) == (5, 3)
    assert resumed[-2] == pytest.approx(unbroken[-2], rel=1e-4) and resumed[-2]["step"] == 2


def test_pairs_and_other_tasks_are_kept_apart(build, config, model, tmp_path, caplog):
    pairs, chats = build(trl_rows(2), task="preference"), build([chat("Q", "A")], out=tmp_path / "chats")
    for trainer, kind in ((PackTrainer, TrainingArguments), (PackSFTTrainer, SFTConfig)):
        with pytest.raises(mmprep.DatasetError, match=r"rejected answers too\. Use .*PackDPOTrainer"):
            trainer(model(), kind(tmp_path / "run", **ON_CPU), train_dataset=pairs).train()
    with pytest.raises(mmprep.DatasetError, match="DPO needs pairs"):
        PackDPOTrainer(model(), args=config(), train_dataset=chats)
    with pytest.raises(mmprep.DatasetError, match="DPO needs pairs"):
        PackDPOTrainer(model(), args=config(max_length=77), train_dataset=pairs, eval_dataset=chats).train()
    assert "max_length=77 has no effect" in caplog.text
    with pytest.raises(mmprep.DatasetError, match="mix them only with pairs"):
        mmprep.MixedDataset([chats, pairs])
    for setting in ("precompute_ref_log_probs", "use_liger_kernel"):
        with pytest.raises(UsageError, match=setting):
            PackDPOTrainer(model(), args=config(**{setting: True}), train_dataset=pairs)
    with pytest.raises(UsageError, match="compute_metrics"):
        PackDPOTrainer(model(), args=config(), train_dataset=pairs, compute_metrics=dict)
    mix = mmprep.MixedDataset([pairs, pairs])
    assert PackDPOTrainer(model(), args=config(), train_dataset=mix).evaluate(mix)["eval_samples"] == 4


@torch.no_grad()
def test_a_batch_of_single_pairs_has_the_chosen_rows_first(build, model):
    dataset, network = build(trl_rows(3), task="preference"), model()
    samples = mmprep.SampleDataset(dataset)
    batch = samples.collate([samples[2], samples[0]])
    logits = network(**{key: value for key, value in batch.items() if torch.is_tensor(value)}).logits
    sides = [dataset.pair(number)[side] for side in (0, 1) for number in (2, 0)]
    alone = torch.stack([-network(**side).loss for side in sides])
    assert torch.allclose(mmprep.sequence_log_probs(logits, batch, average=True), alone, atol=1e-4)
    assert batch["index"] == [2, 0]
