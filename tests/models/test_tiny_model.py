"""A model of any size becomes a small one, from its config alone."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from mmprep.models.processor.tiny_model import tiny_model
from tests.support import processor_checkpoints


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5_moe", "llava_next", "qwen2_audio"])
def test_a_full_sized_config_gives_a_small_model_in_which_context_shows(name, tmp_path):
    config = transformers.AutoConfig.for_model(name)
    config.save_pretrained(tmp_path)
    model, ids = tiny_model(str(tmp_path)), torch.arange(100, 140)[None]
    assert sum(parameter.numel() for parameter in model.parameters()) < 25e6
    assert model.get_input_embeddings().num_embeddings == config.text_config.vocab_size
    together, alone = model(input_ids=ids).logits[:, 20:], model(input_ids=ids[:, 20:]).logits
    assert together.shape[-1] < 100 and (together - alone).abs().max() > 0.1 * alone.abs().max()


def small_model(folder, name, **settings):
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {name}")
    transformers.AutoConfig.for_model(name, **settings).save_pretrained(folder)
    return tiny_model(str(folder))


def leak(model):
    """Return how far a packed sample's logits are from its own alone, as a share of the largest."""
    ids, positions = torch.arange(100, 160)[None], torch.arange(30).repeat(2)[None]
    alone = model(input_ids=ids[:, 30:], use_cache=False).logits
    packed = model(input_ids=ids, position_ids=positions, use_cache=False).logits[:, 30:]
    return (packed - alone).abs().max() / alone.abs().max()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma3_text"])
def test_attention_alone_does_not_leak(name, tmp_path):
    assert leak(small_model(tmp_path, name)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in ("mamba2", "qwen3_next", "jamba", "granitemoehybrid", "nemotron_h")),
        ("falcon_h1", {"ssm_in_multiplier": 0.01, "ssm_out_multiplier": 0.001}),
        ("lfm2", {"layer_types": ["full_attention"] * 20 + ["conv"] + ["full_attention"] * 11}),
    ],
)
def test_a_recurrent_layer_leaks_however_late_or_faint(name, settings, tmp_path):
    assert leak(small_model(tmp_path, name, **settings)) > 0.01


@pytest.mark.slow
@pytest.mark.parametrize("name", ["jamba", "llama4", "mllama", "gemma4"])
def test_every_class_of_layer_survives(name, tmp_path):
    small = small_model(tmp_path, name)
    with torch.device("meta"):
        full = type(small)(transformers.AutoConfig.from_pretrained(tmp_path))
    assert set(map(type, small.modules())) == set(map(type, full.modules()))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "mistral3", "llava_onevision"])
def test_logits_depend_on_the_image(name, tmp_path):
    folder = processor_checkpoints.make(name, tmp_path)
    processor, model = transformers.AutoProcessor.from_pretrained(folder), tiny_model(folder)
    logits = []
    for pixels in np.random.default_rng(0).integers(0, 256, (2, 6, 8, 3), dtype=np.uint8):
        image = Image.fromarray(pixels).resize((120, 90))
        turn = {"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": "What is it?"}]}
        inputs = processor.apply_chat_template([turn], tokenize=True, return_dict=True, return_tensors="pt")
        logits.append(model(**inputs).logits[0, -1])
    assert (logits[0] - logits[1]).abs().max() > 0.01 * logits[0].abs().max()


@pytest.mark.slow
def test_a_model_that_stays_large_is_refused_before_it_is_made(tmp_path):
    with pytest.raises(ValueError, match="the limit is 200,000,000"):
        small_model(tmp_path, "llama", vocab_size=10**10)
