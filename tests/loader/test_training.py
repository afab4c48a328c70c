import re
from pathlib import Path

import numpy as np
import pytest
import torch
from tokenizers import pre_tokenizers
from transformers import AutoProcessor, Trainer, TrainingArguments

import mmprep
from tests.support.checkpoints import IS_VERSION_4
from tests.support.processes import torchrun
from tests.support.rows import chat

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("name", ["qwen2_5_vl", "smolvlm", "llava_next", None])
def test_uint8_pixels_are_normalised_on_the_device(name, build, mixed_rows):
    expected = build(mixed_rows[:4], name, recipe=None if name else "composed")[0]
    dataset = mmprep.PackedDataset(build.out, pixels="uint8")
    keys = [key for key, value in dataset[0].items() if getattr(value, "dtype", None) == torch.uint8]
    exact, halved = (dataset.to_device(dataset[0], "cpu", dtype) for dtype in (torch.float32, torch.bfloat16))
    assert keys and all(torch.allclose(exact[key], expected[key], atol=1e-5) for key in keys)
    assert all(torch.equal(halved[key], exact[key].bfloat16()) for key in keys)
    assert dataset.to_device(dataset[0], "meta")[keys[0]].is_meta


@pytest.mark.parametrize(("name", "layout"), [("qwen2_5_vl", "packed"), ("qwen3_vl", "padded"), ("smolvlm", "packed")])
def test_a_fixed_length_and_dummy_media_leave_the_loss_as_it_is(name, layout, build, mixed_rows, model):
    plain = build(mixed_rows[:4], name, pack__max_samples=1, pack__order="manifest", pack__layout=layout)
    dataset, network = mmprep.PackedDataset(build.out, pad_to=500, dummy_media=True), model(name)
    batch = dataset[0]
    assert batch["input_ids"].shape[1] == 500 and "pixel_values" in batch and "pixel_values" not in plain[0]
    assert name == "smolvlm" or "pixel_values_videos" in batch
    loss = network(**batch).loss
    loss.backward()
    assert loss.item() == pytest.approx(network(**plain[0]).loss.item(), abs=1e-5)
    assert all(parameter.grad is not None for parameter in network.parameters())
    assert mmprep.PackSampler(dataset, 0, 4).repeated == 0 < mmprep.PackSampler(plain, 0, 4).repeated


@pytest.mark.parametrize("settings", [{}, {"pack__order": "manifest"}, {"pack__layout": "padded"}])
def test_caps_bound_a_packs_visual_tokens_and_samples(settings, build, mixed_rows):
    dataset = build(mixed_rows * 20, seq_len=1000, pack__max_visual_tokens=300, pack__max_samples=6, **settings)
    visual = dataset.samples["image_tokens"].to_numpy() + dataset.samples["video_tokens"].to_numpy()
    packs = [dataset.pack_samples(pack) for pack in range(len(dataset))]
    assert sorted(np.concatenate(packs)) == list(range(100))
    assert all(visual[pack].sum() <= 300 and len(pack) <= 6 for pack in packs)
    ordered = build(None, seq_len=1000, pack__max_visual_tokens=300, pack__max_samples=6, pack__order="manifest")
    assert settings or len(packs) < len(ordered)
    assert set(build(None, pack__max_visual_tokens=100).rejects["reason"].to_pylist()) == {"too_many_visual_tokens"}


@pytest.mark.slow
def test_checking_a_processor(build, mixed_rows, processor):
    dataset = build(mixed_rows)
    dataset.check_processor(processor())
    for name, words in (
        ("qwen2_vl", "chat template, patch_size"),
        ("smolvlm", "tokenizer"),
        *([] if IS_VERSION_4 else [("qwen3_5", "chat template")]),
    ):
        with pytest.raises(mmprep.DatasetError, match=words):
            dataset.check_processor(processor(name))
    for name in ("smolvlm", "llava_next", "qwen2_audio"):
        build([chat("a", "b")], name).check_processor(processor(name))


def test_a_processor_that_spells_or_splits_otherwise_is_noticed(build, mixed_rows, checkpoint):
    dataset, changed = build(mixed_rows[3:4]), AutoProcessor.from_pretrained(checkpoint("qwen3_vl"))
    backend = changed.tokenizer.backend_tokenizer
    backend.pre_tokenizer = pre_tokenizers.Sequence([backend.pre_tokenizer])  # the same rules, written in another way
    dataset.check_processor(changed)

    changed.vision_end_token = "<|box_start|>"  # It writes this after each time step of a video.
    with pytest.raises(mmprep.DatasetError, match="other tokens around video than"):
        dataset.check_processor(changed)
    without_video = build(mixed_rows[:2])
    without_video.check_processor(changed)

    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    with pytest.raises(mmprep.DatasetError, match="another tokenizer"):
        without_video.check_processor(changed)


def test_through_trainer_a_pack_has_the_loss_and_gradients_of_its_samples_alone(build, mixed_rows, model, tmp_path):
    dataset, alone, together = build(mixed_rows), model(), model()
    samples = [dataset.sample(number) for number in range(5)]
    counts = [(sample["labels"] >= 0).sum() for sample in samples]
    loss = sum(alone(**sample).loss * count for sample, count in zip(samples, counts, strict=True)) / sum(counts)
    loss.backward()

    def trainer(**more):
        # One step of plain gradient descent at a rate of 1 subtracts the gradient itself.
        options = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "max_steps": 1, "use_cpu": True}
        options |= {"per_device_train_batch_size": 1, "remove_unused_columns": False, "save_strategy": "no"}
        arguments = TrainingArguments(tmp_path / "run", report_to="none", **options | more)
        return Trainer(together, arguments, train_dataset=dataset, data_collator=mmprep.single_pack)

    assert len(dataset) == 1 and trainer().train().training_loss == pytest.approx(loss.item(), abs=1e-4)
    for before, after in zip(alone.parameters(), together.parameters(), strict=True):
        assert torch.allclose(before - after, before.grad, atol=1e-4)
    with pytest.raises(ValueError, match="remove_unused_columns"):
        trainer(remove_unused_columns=True).train()


@pytest.mark.slow
def test_two_processes_stop_and_go_on_as_one_and_as_three(build, mixed_rows, checkpoint, tmp_path):
    """Each pack has a length of its own, by which the example's log names it."""
    rows = [chat("<image>" + "word " * n, "Yes.", images=mixed_rows[1]["images"]) for n in range(1, 15)]
    dataset = build(rows, pack__max_samples=1)
    seen = []
    for processes, more in ((2, ["--steps", 3]), (1, ["--steps", 2]), (3, [])):
        log = torchrun(
            processes,
            EXAMPLES / "train.py",
            build.out,
            "--model",
            checkpoint("qwen3_vl"),
            "--checkpoint",
            tmp_path / "run.pt",
            *more,
        )
        assert set(re.findall(r"rank (\d)", log)) == set(map(str, range(processes)))
        seen += map(int, re.findall(r"tokens (\d+)", log))
        build([chat("A new version", "appears meanwhile.")])
    assert sorted(seen) == sorted(set(dataset.samples["length"].to_pylist())) and len(seen) == 14


@pytest.mark.slow
def test_the_trainer_example_on_two_processes(build, mixed_rows, checkpoint, tmp_path):
    dataset = build(mixed_rows * 2, pack__max_samples=1)
    log = torchrun(2, EXAMPLES / "trainer.py", build.out, checkpoint("qwen3_vl"), tmp_path / "run")
    assert log.count("'loss'") == len(mmprep.PackSampler(dataset, 0, 2)) == 5
