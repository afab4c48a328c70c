"""PackGRPOTrainer, against the model with its own processor, and against TRL's own GRPOTrainer."""

import copy
import json
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from datasets import Dataset
from PIL import Image
from trl import GRPOConfig, GRPOTrainer

import mmprep
from mmprep.errors import UsageError
from mmprep.integrations.trl import PackGRPOTrainer
from tests.integrations.test_dpo import ON_CPU
from tests.support.media import chirp, scene, write_sound
from tests.support.omni_checkpoints import OMNI, make_omni
from tests.support.processes import torchrun
from tests.support.reference import qwen_inputs
from tests.support.rows import chat

pytestmark = pytest.mark.slow
SMALL = {"task": "prompt", "image__min_pixels": 4096}


@pytest.fixture
def config(tmp_path):
    settings = {"num_generations": 2, "per_device_train_batch_size": 4, "max_completion_length": 5, "max_steps": 1}
    return lambda **options: GRPOConfig(tmp_path / "run", **ON_CPU | settings | options)


def by_ids(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def lossless_video(path, frames, fps=4):
    """At sizes that need no resize, both decoders then give the same pixels."""
    with av.open(str(path), "w") as container:
        size = {"height": frames[0].shape[0], "width": frames[0].shape[1]}
        stream = container.add_stream("libx264rgb", rate=fps, options={"qp": "0"}, pix_fmt="rgb24", **size)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
    return str(path)


def watched(trainer):
    """Run a step, and return each completion with its prompt's tokens and its log-probabilities in the loss."""
    found, compute = [], trainer._get_per_token_logps_and_entropies

    def recording(model, ids, mask, count, **options):
        log_probs, *rest = compute(model, ids, mask, count, **options)
        for row, seen, own in zip(ids, mask == 1, log_probs.detach(), strict=True):
            found.append((row[:-count][seen[:-count]].tolist(), row[-count:][seen[-count:]], own[seen[-count:]]))
        return log_probs, *rest

    trainer._get_per_token_logps_and_entropies = recording
    trainer.train()
    return found


@torch.no_grad()
def assert_as_alone(network, inputs_of_rows, found):
    """Each completion is what the model writes greedily after its row alone, with the same log-probabilities."""
    by_prompt = {tuple(inputs["input_ids"][0].tolist()): inputs for inputs in inputs_of_rows}
    assert {tuple(prompt) for prompt, _, _ in found} == by_prompt.keys()
    for prompt, completion, log_probs in found:
        options = {"max_new_tokens": len(completion), "output_logits": True, "return_dict_in_generate": True}
        alone = network.generate(**by_prompt[tuple(prompt)], do_sample=False, **options)
        assert alone.sequences[0, len(prompt) :].tolist() == completion.tolist()
        expected = torch.cat(alone.logits).log_softmax(-1)[range(len(completion)), completion]
        assert torch.allclose(log_probs, expected, atol=1e-4)


@pytest.mark.parametrize(("name", "side"), [("qwen3_vl", 64), ("qwen2_5_vl", 56)])
def test_rollouts_and_the_loss_see_the_video_as_the_processor_gives_it(name, side, build, config, model, processor):
    videos = [
        lossless_video(
            build.folder / f"{n}.mp4", [np.asarray(scene(side * n, side, n + at)) for at in range(6 * n)], n + 1
        )
        for n in (1, 2)
    ]
    rows = [chat("<video>What happens?", videos=[video]) for video in videos] + [chat("2 + 2?")]
    dataset, settings = build(rows, name, task="prompt"), config(top_k=1, per_device_train_batch_size=6)
    found = watched(PackGRPOTrainer(model(name), by_ids, settings, dataset, processing_class=processor(name)))
    theirs = [qwen_inputs(processor(name), row, add_generation_prompt=True)[0] for row in rows]
    assert_as_alone(model(name), theirs, found)


@pytest.mark.parametrize("name", ["qwen2_audio", OMNI[0]])
def test_audio(name, build, config, model, tmp_path):
    sounds = [str(write_sound(tmp_path / f"{n}.mkv", [chirp(n, 16_000)], with_video=name in OMNI)) for n in (1, 2)]
    if name in OMNI:
        make_omni(name, name := tmp_path / "omni")
        rows, settings = [chat("<video>What?", videos=[sound]) for sound in sounds], {"video__with_audio": True}
    else:
        rows, settings = [chat("<audio>What?", audios=[sound]) for sound in sounds], {}
    dataset = build(rows, name, task="prompt", **settings)
    found = watched(PackGRPOTrainer(model(name), by_ids, config(top_k=1), dataset))
    assert_as_alone(model(name), list(map(dataset.sample, range(2))), found)


def test_on_images_the_steps_are_those_of_trl(build, config, model, processor, tmp_path):
    scene(64, 64, 1).save(square := str(tmp_path / "a.png"))
    scene(96, 64, 2).save(wide := str(tmp_path / "b.png"))
    rows = [
        {"prompt": chat(question)["messages"], "images": [path], "solution": question.upper(), "level": level}
        for level, (question, path) in enumerate([("What?", square), ("And what is this?", wide)])
    ]
    processing = copy.deepcopy(processor())
    processing.image_processor.size["shortest_edge"] = 4096
    table = Dataset.from_list([row | {"images": [Image.open(row["images"][0])]} for row in rows])
    results = []
    for trainer, dataset in ((GRPOTrainer, table), (PackGRPOTrainer, build(rows, **SMALL))):
        given = []

        def reward(prompts, completions, solution, level, given=given, **more):
            given.append(([prompt[0]["content"][-1] for prompt in prompts], completions, solution, level))
            return by_ids(**more)

        # A second pass over the same rollouts has a loss that is not 0, and so has the distance from the reference.
        settings = config(num_iterations=2, max_steps=2, beta=0.1, optim="sgd", learning_rate=0.05)
        (made := trainer(model(), reward, settings, dataset, processing_class=processing)).train()
        results.append((given, made.state.log_history[1], list(made.model.parameters())))
    (their_rewards, their_log, their_weights), (rewards, log, weights) = results
    assert rewards == their_rewards and abs(log["loss"]) > 1e-3
    assert [log[key] for key in ("loss", "kl")] == pytest.approx([their_log[key] for key in ("loss", "kl")], abs=1e-5)
    assert all(torch.allclose(ours, theirs, atol=1e-5) for ours, theirs in zip(weights, their_weights, strict=True))


def test_a_reward_that_only_the_video_can_earn_rises(build, config, model, processor):
    """Both rows have the same tokens, so a model that saw no video would earn a half."""
    rows = []
    for parity, colour in enumerate([(220, 30, 30), (30, 30, 220)]):
        video = lossless_video(build.folder / f"{parity}.mp4", [np.full((64, 64, 3), colour, np.uint8)] * 4)
        rows.append(chat("<video>Which?", videos=[video], answer=parity))
    words = processor().tokenizer.convert_tokens_to_ids(["a", "b"])

    def reward(completion_ids, ground_truth, **_):
        return [float(ids[0] == words[truth]) for ids, truth in zip(completion_ids, ground_truth, strict=True)]

    settings = {"num_generations": 8, "per_device_train_batch_size": 16, "max_completion_length": 1, "max_steps": 4}
    settings |= {"generation_kwargs": {"sequence_bias": [[[word], 30.0] for word in words]}, "learning_rate": 2e-3}
    dataset = build(rows, task="prompt")
    (trainer := PackGRPOTrainer(model(), reward, config(**settings), dataset, dataset)).train()
    rewards = [entry["reward"] for entry in trainer.state.log_history[:4]]
    assert rewards[0] < 0.7 and rewards[-1] > 0.9
    assert trainer.evaluate()["eval_reward"] > 0.8


def test_two_ranks_with_other_media_end_with_the_same_weights(build, mixed_rows, checkpoint, tmp_path):
    build(mixed_rows[:4], task="prompt")
    torchrun(2, Path(__file__).parent / "scripts/train_grpo.py", checkpoint("qwen3_vl"), build.out, tmp_path)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first["moved"] == second["moved"] > 0
    assert len({*first["ids"], *second["ids"]}) == 4 and set(first["ids"]).isdisjoint(second["ids"])


def test_what_would_go_round_the_shards_is_refused(build, config, model, monkeypatch):
    with pytest.raises(mmprep.DatasetError, match="GRPO needs prompts"):
        PackGRPOTrainer(model(), by_ids, config(), build([chat("Why?", "So."), chat("How?", "So.")]))
    dataset = build(task="prompt")
    with pytest.raises(UsageError, match="use_vllm=True does not work"):
        PackGRPOTrainer(model(), by_ids, config(use_vllm=True), dataset)
    with pytest.raises(UsageError, match="rollout_func has TRL make prompts"):
        PackGRPOTrainer(model(), by_ids, config(), dataset, rollout_func=print)
    trainer, loss = PackGRPOTrainer(model(), by_ids, config(), dataset), GRPOTrainer._compute_loss
    monkeypatch.setattr(GRPOTrainer, "_compute_loss", lambda self, net, rows: loss(self, net, rows | {"images": None}))
    with pytest.raises(UsageError, match="no longer has a GRPOTrainer that takes all its media"):
        trainer.train()
    monkeypatch.delattr(GRPOTrainer, "_get_image_inputs")
    with pytest.raises(UsageError, match=r"pip install 'trl==1\.21"):
        PackGRPOTrainer(model(), by_ids, config(), dataset)
