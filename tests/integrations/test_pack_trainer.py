"""PackTrainer, against the plain model on samples one by one."""

import json
from pathlib import Path

import pytest
import torch
from transformers import Seq2SeqTrainingArguments, TrainingArguments

import mmprep
from mmprep.errors import UsageError
from mmprep.integrations.transformers import PackTrainer
from tests.integrations.expected import plain_loss
from tests.support.checkpoints import WHISPER
from tests.support.media import chirp, scene, write_sound
from tests.support.processes import torchrun
from tests.support.rows import chat

# One step of plain gradient descent at a rate of 1 subtracts the gradient itself.
ONE_STEP = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "max_steps": 1, "gradient_accumulation_steps": 4}


@pytest.fixture
def trainer(tmp_path):
    def make(network, dataset, *, kind=TrainingArguments, more=None, **options):
        defaults = {"use_cpu": True, "report_to": "none", "save_strategy": "no", "logging_steps": 1}
        return PackTrainer(network, kind(tmp_path / "run", **defaults | options), train_dataset=dataset, **more or {})

    return make


def counting_rows(count, start=1):
    return [chat("Count.", "word " * number) for number in range(start, start + count)]


def watch_lengths(network):
    lengths = []
    network.register_forward_pre_hook(lambda _, __, given: lengths.append(given["labels"].shape[1]), with_kwargs=True)
    return lengths


def assert_one_step_is_the_plain_models(trainer, make_network, dataset):
    alone, together = make_network(), make_network()
    loss, made = plain_loss(alone, dataset), trainer(together, dataset, **ONE_STEP)
    assert len(dataset) == 4
    evaluation = made.evaluate(dataset)
    assert (evaluation["eval_loss"], evaluation["eval_samples"]) == (pytest.approx(loss, 1e-4), len(dataset.samples))
    assert made.train().training_loss == pytest.approx(loss, 1e-4)
    for before, after in zip(alone.parameters(), together.parameters(), strict=True):
        gradient = torch.zeros_like(before) if before.grad is None else before.grad
        assert torch.allclose(before - after, gradient, atol=1e-4 + 1e-3 * gradient.abs().max())
    return made.state


@pytest.mark.parametrize(("name", "layout"), [("qwen2_5_vl", "packed"), ("qwen3_vl", "padded")])
def test_four_packs_give_the_gradient_of_their_samples_in_one_batch(name, layout, trainer, build, mixed_rows, model):
    rows = [*mixed_rows, *counting_rows(3, start=20)]
    samples = build(rows, name, pack__max_samples=2, pack__layout=layout, image__max_pixels=70_000).samples
    dataset = mmprep.PackedDataset(build.out, pixels="uint8", dummy_media=layout == "packed")
    state = assert_one_step_is_the_plain_models(trainer, lambda: model(name), dataset)
    tokens = sum(dataset.sample(number)["input_ids"].numel() for number in range(8))
    assert (state.log_history[0]["samples_seen"], state.log_history[0]["tokens_seen"]) == (len(samples), tokens)
    assert state.num_input_tokens_seen == tokens


@pytest.mark.parametrize("name", [pytest.param(WHISPER, marks=pytest.mark.slow), "qwen2_audio"])
def test_models_that_ignore_the_count_of_tokens(name, trainer, build, model, tmp_path):
    sound = str(write_sound(tmp_path / "a.wav", [chirp(4, 16_000)]))
    texts = ["Hello " * number for number in (1, 2, 5, 14)]
    speech = [{"audio": sound, "text": text, "language": "en"} for text in texts]
    rows = speech if name == WHISPER else [chat("<audio>What?", text, audios=[sound]) for text in texts]
    assert_one_step_is_the_plain_models(trainer, lambda: model(name), build(rows, name, pack__max_samples=1))


def test_a_loss_function_of_the_users_is_weighted_too(trainer, build, model):
    def summed(outputs, labels, num_items_in_batch):
        losses = torch.nn.functional.cross_entropy(outputs.logits[0, :-1], labels[0, 1:], reduction="sum")
        return losses / num_items_in_batch

    dataset = build(counting_rows(4), pack__max_samples=1)
    made = trainer(model(), dataset, more={"compute_loss_func": summed}, **ONE_STEP)
    assert made.train().training_loss == pytest.approx(plain_loss(model(), dataset), 1e-4)


def test_a_mix_is_drawn_by_its_weights(trainer, build, model, tmp_path):
    many = build(counting_rows(10), pack__max_samples=1)
    one = build(counting_rows(1, start=30), out=tmp_path / "other")
    lengths = watch_lengths(network := model())
    trainer(network, mmprep.MixedDataset([many, one], [1, 3], packs_per_epoch=8), num_train_epochs=1).train()
    assert (len(lengths), lengths.count(one[0]["labels"].shape[1])) == (8, 6)


def test_resuming_in_the_second_epoch_and_only_with_the_same_order(trainer, build, model, tmp_path):
    dataset, options = build(counting_rows(4), pack__max_samples=1), {"num_train_epochs": 3}
    unbroken = watch_lengths(network := model())
    trainer(network, dataset, save_strategy="steps", save_steps=5, **options).train()
    resumed, saved = watch_lengths(network := model()), str(tmp_path / "run/checkpoint-5")
    trainer(network, dataset, **options).train(saved)
    assert resumed == unbroken[5:] and unbroken[:4] != unbroken[4:8]
    with pytest.raises(mmprep.DatasetError, match="seed 42, and this run has 7"):
        trainer(model(), dataset, seed=7, **options).train(saved)
    with pytest.raises(mmprep.DatasetError, match=f'version="{dataset.fingerprint}"'):
        trainer(model(), build(counting_rows(4, start=2), pack__max_samples=1), **options).train(saved)


def test_metrics_get_every_sample_once(trainer, build, model):
    dataset = build(counting_rows(5), pack__max_samples=2, pack__layout="padded")
    more = {"compute_metrics": lambda found: {"rows": len(found.label_ids)}}
    more["preprocess_logits_for_metrics"] = lambda logits, _: (logits[0] if type(logits) is tuple else logits)[..., 0]
    assert trainer(model(), dataset, more=more).evaluate(dataset)["eval_rows"] == 5


def test_what_would_train_wrong_is_refused(trainer, build, model, processor, caplog):
    dataset = build(counting_rows(2))
    with pytest.raises(mmprep.DatasetError, match="this model is Qwen2-VL"):
        trainer(model("qwen2_vl"), dataset).train()
    with pytest.raises(mmprep.DatasetError, match="this tokenizer does not have"):
        trainer(model(), dataset, more={"processing_class": processor("smolvlm")}).train()
    with pytest.raises(mmprep.DatasetError, match="eval_dataset has no packs"):
        trainer(model(), dataset, more={"eval_dataset": mmprep.PackedDataset(build.out, split="validation")}).train()
    with pytest.raises(UsageError, match="predict_with_generate"):
        trainer(model(), dataset, kind=Seq2SeqTrainingArguments, predict_with_generate=True)
    with pytest.raises(mmprep.DatasetError, match="no labels"):
        trainer(model(), build([chat("Why?", answer="So.")], task="prompt"), per_device_train_batch_size=4).train()
    assert "per_device_train_batch_size=4 has no effect" in caplog.text


@pytest.mark.slow
def test_two_ranks_resumed_in_the_second_epoch_see_what_an_unbroken_run_sees(build, checkpoint, model, tmp_path):
    """Each pack has a length of its own. An epoch is three steps, and the last of them is short and has a repeat."""
    dataset = build(counting_rows(9), pack__max_samples=1)
    script = Path(__file__).parent / "scripts/stop_and_resume.py"
    torchrun(2, script, checkpoint("qwen3_vl"), build.out, tmp_path)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    epochs = [[runs["0"]["lengths"][start : start + 5] for runs in ranks] for start in (0, 5, 10)]
    assert all({*first, *second} == set(dataset.samples["length"].to_pylist()) for first, second in epochs)
    assert epochs[0] != epochs[1] != epochs[2]
    for runs in ranks:
        for step, packs in (("3", 5), ("4", 7)):
            assert runs[step]["lengths"] == runs["0"]["lengths"][packs:]
            assert runs[step]["steps"] == [pytest.approx(entry, 1e-4) for entry in runs["0"]["steps"]]
    trained = type(model()).from_pretrained(tmp_path / "unbroken/checkpoint-9")
    evaluation = ranks[0]["0"]["evaluation"]
    assert evaluation["eval_loss"] == pytest.approx(plain_loss(trained, dataset), 1e-4)
    assert evaluation["eval_samples"] == 9


@pytest.mark.slow
def test_documents_are_trained_on_and_a_pack_with_no_label_does_no_harm(trainer, build, model, tmp_path):
    scene(128, 128).save(tmp_path / "a.png")
    rows = [{"text": "<image><image>" + "word " * 70, "images": ["a.png", "a.png"]}]
    dataset = build(rows, task="pretrain", seq_len=66)
    counts = [int((batch["labels"] >= 0).sum()) for batch in dataset]
    alone, together = model(), model()
    loss = sum(alone(**batch).loss * count for batch, count in zip(dataset, counts, strict=True)) / sum(counts)
    made = trainer(together, dataset, **ONE_STEP | {"gradient_accumulation_steps": len(dataset)})
    assert made.evaluate(dataset)["eval_loss"] == pytest.approx(loss.item(), 1e-4)
    assert made.train().training_loss == pytest.approx(loss.item(), 1e-4)

    unlabelled = dataset[0] | {"labels": torch.full_like(dataset[0]["labels"], -100)}  # Earlier releases stored such.
    (nothing := made.compute_loss(together, unlabelled)).backward()
    assert nothing == 0 and not any(each.grad.any() for each in together.parameters() if each.grad is not None)
