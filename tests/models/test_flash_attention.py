"""Under flash attention a pack gives each sample the logits that it has alone, under the plain attention."""

import json

import pytest
import torch

import mmprep
from mmprep.errors import UsageError
from mmprep.models.batch_formats import FLASH_ATTENTION_KEYS
from mmprep.models.processor.tiny_model import tiny_model
from mmprep.oracles.flash import flash_attention
from tests.support import default_checkpoints, reference
from tests.support.media import chirp, write_sound
from tests.support.rows import chat


@torch.no_grad()
def largest_error(network, dataset, change=None):
    """Return how far the first pack's logits are from those of its samples alone, as a share of the largest."""
    batch = dataset[0]
    given = {key: value for key, value in (change(batch) if change else batch).items() if key != "labels"}
    with flash_attention(network):
        together = network(**given).logits
    errors = []
    for sample, span in reference.sample_spans(dataset, 0, batch):
        alone = network(**{key: value for key, value in dataset.sample(sample).items() if key != "labels"}).logits[0]
        errors.append(float((together[span] - alone).abs().max() / alone.abs().max()))
    assert len(errors) > 1
    return max(errors)


def with_first_boundary_gone(batch):
    edges = batch["cu_seq_lens_q"][[0, *range(2, len(batch["cu_seq_lens_q"]))]]
    longest = int(edges.diff().max())
    return batch | dict(zip(FLASH_ATTENTION_KEYS, (edges, edges, longest, longest), strict=True))


@pytest.mark.parametrize(
    "name",
    [
        "qwen3_vl",
        *(pytest.param(n, marks=pytest.mark.slow) for n in ("qwen2_vl", "qwen2_5_vl", "smolvlm", "llava_next")),
    ],
)
def test_a_native_family_is_exact_and_a_broken_boundary_shows(name, build, mixed_rows, model):
    dataset, network = build(mixed_rows[:4], name, seq_len=16_384), model(name)
    assert largest_error(network, dataset) < 1e-3
    assert largest_error(network, dataset, with_first_boundary_gone) > 0.01


@pytest.mark.slow
def test_audio_is_exact(build, model, tmp_path):
    sounds = [str(write_sound(tmp_path / f"{seconds}.wav", chirp(seconds, 16_000))) for seconds in (1, 2)]
    dataset = build([chat("<audio>What?", "A tone.", audios=[path]) for path in sounds], "qwen2_audio")
    assert largest_error(model("qwen2_audio"), dataset) < 1e-3


@pytest.mark.slow
def test_boundaries_that_would_reach_the_vision_tower_are_left_out(build, mixed_rows, tmp_path):
    folder = default_checkpoints.make("llava", tmp_path / "model")
    dataset, network = build(mixed_rows[:3], folder), tiny_model(folder)
    assert largest_error(network, dataset) < 1e-3

    def with_boundaries(batch):
        edges = torch.cat([torch.nonzero(batch["position_ids"][0] == 0)[:, 0], torch.tensor(batch["labels"].shape[1:])])
        longest = int(edges.diff().max())
        return batch | dict(zip(FLASH_ATTENTION_KEYS, (edges, edges, longest, longest), strict=True))

    with pytest.raises(ValueError, match="boundaries of other tokens"):
        largest_error(network, dataset, with_boundaries)

    # A dataset of the second release does not say which it takes.
    version = json.loads((build.out / "dataset.json").read_text())
    assert version["layout"]["family"].pop("takes_boundaries") is False
    family = mmprep.models.registry.family_from_settings(version["layout"]["family"])
    assert family.transformers_support.unwanted_keys() == set(FLASH_ATTENTION_KEYS)


@pytest.mark.slow
def test_a_model_that_cannot_be_run_on_media_is_taken_only_if_its_text_is_causal(build, mixed_rows, tmp_path):
    folder = default_checkpoints.make("llama4", tmp_path / "model")
    assert "attention_mask" in build(mixed_rows[:2], folder)[0]
    config = json.loads((path := tmp_path / "model/config.json").read_text())
    config["text_config"]["is_causal"] = False
    path.write_text(json.dumps(config))
    with pytest.raises(UsageError, match="would see its labels"):
        build(None, folder)
