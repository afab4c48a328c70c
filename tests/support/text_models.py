"""Tiny text-only models of any type, and whether their packs leak.

Run as a script in another environment, it saves each claimed type's leak in the JSON file that it is given.
"""

import json
import sys

import numpy as np
import torch
import transformers

from mmprep.models.batch_formats import Arrangement, StoredTokens
from mmprep.models.text_llm import TextLLM
from tests.support.checkpoints import VOCABULARY

WINDOW = 6  # shorter than the samples, so that sliding attention really slides
_SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_WHERE_KNOWN = {
    "num_key_value_heads": 1,
    "sliding_window": WINDOW,
    "use_sliding_window": True,
    "max_window_layers": 1,
    "num_experts": 2,
    "num_local_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}


def tiny_config(model_type, vocab_size, **more):
    """Return a small config with a layer of each of the type's kinds. Large weights make a leak show."""
    default = transformers.AutoConfig.for_model(model_type)
    settings = _SMALL | {key: value for key, value in _WHERE_KNOWN.items() if hasattr(default, key)}
    if len(set(getattr(default, "layer_types", None) or ())) > 1:
        settings["layer_types"] = list(dict.fromkeys(default.layer_types))
    settings |= {"head_dim": 16, "vocab_size": vocab_size, "initializer_range": 0.2}
    settings |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
    return transformers.AutoConfig.for_model(model_type, **settings | more)


def tiny_model(config, **options):
    torch.manual_seed(1)
    return transformers.AutoModelForCausalLM.from_config(config, **options).float().eval()


def save_text_checkpoint(folder, model_type, **more):
    """Save a config with SmolLM2's tokenizer and chat template, and no weights."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(VOCABULARY)
    tokenizer.save_pretrained(folder)
    tiny_config(model_type, len(tokenizer), **more).save_pretrained(folder)
    return folder


@torch.no_grad()
def leak(model, batch, samples):
    """Return how far a pack's logits are from those of `samples`, its ids, run alone. 1 is the largest logit."""
    alone = torch.cat([model(input_ids=ids[None]).logits[0] for ids in samples])
    return float((model(**batch).logits[0] - alone).abs().max() / alone.abs().max())


def leak_of_a_pack(model_type):
    """Return the largest leak, under the default and the eager attention, of a pack as the family lays it out."""
    lengths = np.array([9, 14, 11])
    ids = np.random.default_rng(0).integers(3, 99, lengths.sum())
    tokens = StoredTokens(lengths, ids, np.zeros(len(ids), np.uint8))
    batch_format = TextLLM(model_type=model_type).batch_format
    arrays = batch_format.token_inputs(tokens, Arrangement(kind="packed", pad_token_id=2))
    batch = {key: torch.from_numpy(value) if isinstance(value, np.ndarray) else value for key, value in arrays.items()}
    samples = torch.from_numpy(ids).split(lengths.tolist())
    models = (tiny_model(tiny_config(model_type, 99), attn_implementation=each) for each in (None, "eager"))
    return max(leak(model, batch, samples) for model in models)


if __name__ == "__main__":
    with open(sys.argv[1], "w") as result:
        json.dump({each: leak_of_a_pack(each) for each in TextLLM.model_types}, result)
