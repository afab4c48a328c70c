"""A model of any size becomes a small one, from its config alone."""

import pytest
import torch
import transformers

from mmprep.families.references.shrunken import shrunken_model


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5_moe", "llava_next", "qwen2_audio"])
def test_a_full_sized_config_gives_a_small_model_in_which_context_shows(name, tmp_path):
    config = transformers.AutoConfig.for_model(name)
    config.save_pretrained(tmp_path)
    model, ids = shrunken_model(str(tmp_path)), torch.arange(100, 140)[None]
    assert sum(parameter.numel() for parameter in model.parameters()) < 25e6
    assert model.get_input_embeddings().num_embeddings == config.text_config.vocab_size
    together, alone = model(input_ids=ids).logits[:, 20:], model(input_ids=ids[:, 20:]).logits
    assert together.shape[-1] < 100 and (together - alone).abs().max() > 0.1 * alone.abs().max()
