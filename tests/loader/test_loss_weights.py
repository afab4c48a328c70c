"""Weighted losses and their gradients, against each answer's own loss from the model's processor."""

import json
from pathlib import Path

import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import Trainer, TrainingArguments

import mmprep
from mmprep.errors import UsageError
from mmprep.integrations._hooks import open_packs
from mmprep.integrations.transformers import PackTrainer
from tests.integrations.expected import dft, smoothed
from tests.integrations.test_arguments import QUIET, plain
from tests.integrations.test_pack_trainer import ONE_STEP
from tests.support.building import run
from tests.support.checkpoints import VOCABULARY, WHISPER
from tests.support.media import chirp, scene, write_sound
from tests.support.processes import torchrun
from tests.support.reference import qwen_inputs
from tests.support.rows import chat, reasons, write_rows

SOURCE_WEIGHTS = {"light": 0.01, "plain": 1.0}


def weighted(row, *weights):
    for turn, weight in zip(row["messages"][1::2], weights, strict=True):
        turn["weight"] = weight
    return row


class Job:
    """Two sources make four packs."""

    def __init__(self, build, processor):
        scene(256, 256).save(image := str(build.folder / "a.png"))  # No resize makes its pixels differ.
        self.rows = {
            "light": [weighted(chat("Count.", "word " * n, "Again.", "no " * (9 - n)), 30, 0.5) for n in range(1, 5)],
            "plain": [
                weighted(chat("<image>What?", "A scene.", "Sure?", "Yes, it is.", images=[image]), 0, 2.5),
                *(chat("Why?", "So. " * number) for number in (1, 4, 7)),
            ],
        }
        self.processor, self.out = processor, build.out
        for name, rows in self.rows.items():
            write_rows(build.folder / f"{name}.jsonl", rows)
        (build.folder / "mix.toml").write_text('[[sources]]\npath = "light.jsonl"\nname = "light"\nloss_weight = 0.01')
        self.settings = {"recipe": str(build.folder / "mix.toml"), "manifests": [build.folder / "plain.jsonl"]}
        self.dataset = build(pack__max_samples=2, **self.settings)

    def sums(self, network, source, by_token=plain):
        """Return the sums of weight × loss and of weights. Each answer runs alone, after its own prompt."""
        total = weight_sum = 0
        for row in self.rows[source]:
            for at in range(1, len(row["messages"]), 2):
                before, upto = (row | {"messages": row["messages"][:stop]} for stop in (at, at + 1))
                start = qwen_inputs(self.processor, before, add_generation_prompt=True)[0]["input_ids"].shape[1]
                inputs = qwen_inputs(self.processor, upto)[0]
                losses = by_token(network(**inputs).logits[0, start - 1 : -2], inputs["input_ids"][0, start:-1])
                weight = row["messages"][at].get("weight", 1) * SOURCE_WEIGHTS[source]
                total, weight_sum = total + weight * losses.sum(), weight_sum + weight * len(losses)
        return total, weight_sum

    def expected(self, network, by_token=plain):
        """Return the loss and each source's, and leave the gradient in `network`."""
        sums = {source: self.sums(network, source, by_token) for source in self.rows}
        (loss := sum(total for total, _ in sums.values()) / sum(weight for _, weight in sums.values())).backward()
        names = {"light": "light", "plain": "plain.jsonl"}
        return {"loss": loss.item()} | {f"loss/{names[name]}": (a / b).item() for name, (a, b) in sums.items()}


@pytest.fixture(scope="module")
def job(make_builder, processor):
    return Job(make_builder(), processor())


def assert_gradients(expected, gradients):
    for weights, found in zip(expected.parameters(), gradients, strict=True):
        gradient = torch.zeros_like(weights) if weights.grad is None else weights.grad
        assert torch.allclose(
            0 * gradient if found is None else found, gradient, atol=1e-4 + 1e-3 * gradient.abs().max()
        )


def assert_step(job, network, trained, history, by_token=plain):
    """One step of gradient descent at a rate of 1 subtracts the gradient itself."""
    evaluation, step = history[:2]
    for name, value in job.expected(network, by_token).items():
        assert [evaluation[f"eval_{name}"], step[name]] == pytest.approx([value] * 2, rel=1e-3, abs=1e-7)
    assert_gradients(network, (a - b for a, b in zip(network.parameters(), trained.parameters(), strict=True)))


@pytest.mark.parametrize("layout", ["packed", "padded"])
def test_a_batch_gives_the_weighted_loss_and_the_model_no_labels(layout, job, build, model):
    build(pack__layout=layout, **job.settings)
    dataset = mmprep.PackedDataset(build.out, pixels="uint8", dummy_media=True)
    (batch,) = torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=layout == "packed")
    batch, network, alone = dataset.to_device(batch, "cpu"), model(), model()
    output = network(**batch)
    (loss := mmprep.loss(output.logits, batch)).backward()
    assert output.loss is None and loss.item() == pytest.approx(job.expected(alone)["loss"], 1e-5)
    assert_gradients(alone, (weights.grad for weights in network.parameters()))
    with pytest.raises(ValueError, match="copied into a dict"):
        mmprep.loss(output.logits, dict(batch))


def test_without_weights_the_loss_is_the_models_own(build, mixed_rows, model):
    output = model()(**(batch := build(mixed_rows[:2])[0]))
    assert mmprep.loss(output.logits, batch).item() == pytest.approx(output.loss.item(), 1e-6)


STEP = QUIET | ONE_STEP | {"eval_on_start": True, "logging_steps": 1}


def test_pack_trainer(job, model, tmp_path):
    datasets = {"train_dataset": job.dataset, "eval_dataset": job.dataset, "log_source_losses": True}
    made = PackTrainer(model(), TrainingArguments(tmp_path, label_smoothing_factor=0.2, **STEP), **datasets)
    made.train()
    assert len(job.dataset) == 4
    assert_step(job, model(), made.model, made.state.log_history, smoothed)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "by_token"), [({"loss_type": "dft"}, dft), ({"label_smoothing_factor": 0.2}, smoothed)]
)
def test_trl(settings, by_token, job, model, processor, tmp_path):
    from trl import SFTConfig

    from mmprep.integrations.trl import PackSFTTrainer

    datasets = {"train_dataset": job.dataset, "eval_dataset": job.dataset, "log_source_losses": True}
    made = PackSFTTrainer(model(), SFTConfig(tmp_path, **STEP | settings), processing_class=processor(), **datasets)
    made.train()
    assert_step(job, model(), made.model, made.state.log_history, by_token)


@pytest.mark.slow
def test_both_trainers_on_two_ranks(job, checkpoint, model, tmp_path):
    torchrun(
        2,
        Path(__file__).parents[1] / "integrations/scripts/train_weighted.py",
        checkpoint("qwen3_vl"),
        job.out,
        tmp_path,
    )
    for name in ("PackTrainer", "PackSFTTrainer"):
        saved = tmp_path / name / "checkpoint-1"
        history = json.loads((saved / "trainer_state.json").read_text())["log_history"]
        assert_step(job, model(), type(model()).from_pretrained(saved), history)


def test_a_trainer_that_would_ignore_them_refuses(job, model, tmp_path):
    with pytest.raises(mmprep.DatasetError, match="has loss weights, which this trainer would ignore"):
        open_packs([str(job.out)], [], wants_split=False, weights=None, world_size=1)
    arguments = TrainingArguments(tmp_path, per_device_train_batch_size=1, remove_unused_columns=False, **QUIET)
    with pytest.raises(UsageError, match="would ignore the loss weights"):
        Trainer(model(), arguments, mmprep.single_pack, job.dataset).train()


def test_another_weight_for_a_source_does_no_work_again_and_the_weights_are_handed_on(job, build):
    before = build(**job.settings).fingerprint
    (build.folder / "mix.toml").write_text(
        Path(job.settings["recipe"]).read_text().replace("0.01", "2").replace('"light.', f'"{job.out.parent}/light.')
    )
    dataset = build(**job.settings | {"recipe": str(build.folder / "mix.toml")})
    assert (build.last.media_decoded, build.last.samples_tokenized) == (0, 0) and dataset.fingerprint != before
    assert "tensor:loss_weights" in dataset.stored.reader.version.requires
    assert json.loads(run("diff", build.out, "--json").stdout)["changes"] == {"tokens": 4}
    run("export", build.out, "--out", build.folder / "files", "--as", "files")
    last = json.loads((build.folder / "files/train.jsonl").read_text().splitlines()[-1])
    assert [turn.get("loss_weight") for turn in last["messages"]] == [None, 60, None, None]  # 0.5 × 2 needs no field.


@pytest.mark.slow
def test_verify_and_whisper(job, build, model):
    run("verify", job.out, "--reference", "2")
    sound = str(write_sound(build.folder / "a.wav", [chirp(1, 16_000)]))
    write_rows(build.folder / "more.jsonl", [{"audio": sound, "text": "Hello there", "language": "en"}])
    (build.folder / "mix.toml").write_text('[[sources]]\npath = "more.jsonl"\nloss_weight = 3')
    rows, network = [{"audio": sound, "text": "Hi", "language": "en"}], model(WHISPER)
    unweighted = build(
        rows, WHISPER, manifests=[build.manifest, build.folder / "more.jsonl"], out=build.folder / "plain"
    )
    sums = [
        (network(**each).loss * each["labels"].numel(), each["labels"].numel())
        for each in map(unweighted.sample, (0, 1))
    ]
    batch = build(rows, WHISPER, recipe=str(build.folder / "mix.toml"))[0]
    expected = (sums[0][0] + 3 * sums[1][0]) / (sums[0][1] + 3 * sums[1][1])
    assert mmprep.loss(network(**batch).logits, batch).item() == pytest.approx(expected.item(), 1e-4)


def test_megatron_has_them_in_its_mask_also_after_a_cut(build):
    rows = [weighted(chat("Count. " * 40, "one two", "Again.", "three"), 0.5, 2)]
    batch = build(rows, None, composed__tokenizer=VOCABULARY, seq_len=32, pack__overlong="left")[0]
    is_trained = batch["labels"] >= 0
    assert batch["loss_mask"][is_trained].tolist() == [0.5] * 3 + [2] * 2 and not batch["loss_mask"][~is_trained].any()
    logits = torch.randn(*is_trained.shape, 50_000)
    losses = cross_entropy(logits[0], batch["labels"][0], reduction="none")
    assert mmprep.loss(logits, batch) == pytest.approx((losses * batch["loss_mask"][0]).sum() / 5.5)


def test_a_weight_that_cannot_be_kept_is_refused(build, tmp_path):
    parts = [{"type": "text", "text": "One.", "weight": 2}, {"type": "text", "text": "Two."}]
    asks = chat("a", "b")
    asks["messages"][0]["weight"] = 0.5
    rows = [chat("a", "b"), chat("a", parts), weighted(chat("a", "b"), -1), weighted(chat("a", "b"), 1e-50), asks]
    assert reasons(build(rows)) == {2: "bad_field", 3: "bad_field", 4: "bad_field", 5: "unused_field"}
    pairs = [
        {"prompt": "a", "chosen": [{"role": "assistant", "content": "b", "weight": n}], "rejected": "c"} for n in (1, 2)
    ]
    assert reasons(build(pairs, task="preference")) == {2: "bad_pair"}
    (tmp_path / "mix.toml").write_text('task = "preference"\n[[sources]]\npath = "more.jsonl"\nloss_weight = 2')
    write_rows(tmp_path / "more.jsonl", pairs)
    with pytest.raises(UsageError, match="no loss by token"):
        build(recipe=str(tmp_path / "mix.toml"))
