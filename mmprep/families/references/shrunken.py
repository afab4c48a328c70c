"""A shrunken model has a checkpoint's architecture and vocabulary, and a few small layers of random weights.

It needs only config.json. Whether packed samples see each other, and which positions a model expects, depend on the
architecture and not on the weights.
"""

from collections.abc import Mapping
from typing import Any

import torch
import transformers

_WIDTH = 32
_OUTPUTS = 16  # Logits for a whole vocabulary would take gigabytes, and a leak shows in any few of them.
_WEIGHT_SCALE = 0.2  # At the usual 0.02 attention is so even that a wrong position hardly shows.
_EXPERTS = {"num_experts": 2, "num_local_experts": 2, "num_experts_per_tok": 2}
_INNER_WIDTHS = dict.fromkeys(("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"), _WIDTH)
_LINEAR_ATTENTION = {
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
_SPEECH = {
    "d_model": _WIDTH,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_attention_heads": 1,
    "decoder_attention_heads": 1,
    "encoder_ffn_dim": _WIDTH,
    "decoder_ffn_dim": _WIDTH,
    "init_std": _WEIGHT_SCALE,
}


def shrunken_config(checkpoint: str) -> Any:
    """Return a checkpoint's config with small sizes. Its token ids, patches and rotary embedding stay as they are."""
    config = transformers.AutoConfig.from_pretrained(checkpoint, trust_remote_code=False)
    text = getattr(config, "text_config", None)
    if text is not None:
        _shrink_text(text)
    if (vision := getattr(config, "vision_config", None)) is not None:
        _shrink_vision(vision, output_width=text.hidden_size if text is not None else _WIDTH)
    if (audio := getattr(config, "audio_config", None)) is not None:
        _set_known(audio, _SPEECH | {"initializer_range": _WEIGHT_SCALE})
    _set_known(config, _SPEECH | {"tie_word_embeddings": True, "initializer_range": _WEIGHT_SCALE})
    if isinstance(getattr(config, "vision_feature_layer", None), int):
        config.vision_feature_layer = -1
    if hasattr(config, "quantization_config"):
        del config.quantization_config
    return config


def shrunken_model(checkpoint: str) -> Any:
    """Return a seeded float32 model of `shrunken_config`. It gives only a few logits a token, so takes no labels."""
    config = shrunken_config(checkpoint)
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        auto_class: Any = transformers.AutoModelForImageTextToText
    elif type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING:
        auto_class = transformers.AutoModelForSpeechSeq2Seq
    else:
        auto_class = transformers.AutoModelForSeq2SeqLM
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = auto_class.from_config(config, dtype=torch.float32, trust_remote_code=False)
        model.set_output_embeddings(torch.nn.Linear(model.get_output_embeddings().in_features, _OUTPUTS, bias=False))
    return model.float().eval().requires_grad_(False)  # transformers 4 gives each part the dtype in its own config.


def _set_known(config: Any, values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        if hasattr(config, name):
            setattr(config, name, value)


def _shrink_text(config: Any) -> None:
    """Keep one layer of each type, and one head. That keeps its width, which M-RoPE's sections add up to."""
    has_own_head_width = getattr(config, "head_dim", None) is not None
    width = _WIDTH if has_own_head_width else config.hidden_size // config.num_attention_heads
    types = list(dict.fromkeys(getattr(config, "layer_types", None) or ()))
    layers = max(len(types), 2)
    if types:
        config.layer_types = (types * 2)[:layers]
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": 1, "num_key_value_heads": 1}
    _set_known(config, sizes | _INNER_WIDTHS | _EXPERTS | _LINEAR_ATTENTION)
    _set_known(config, {"initializer_range": _WEIGHT_SCALE, "tie_word_embeddings": True})


def _shrink_vision(config: Any, *, output_width: int) -> None:
    # A config with `embed_dim` has its own width there, and that of its output in `hidden_size`.
    widths = {"embed_dim": _WIDTH, "hidden_size": output_width if hasattr(config, "embed_dim") else _WIDTH}
    layers = {"depth": 1, "num_hidden_layers": 1, "num_heads": 1, "num_attention_heads": 1}
    _set_known(config, widths | layers | _INNER_WIDTHS)
    _set_known(config, {"out_hidden_size": output_width, "initializer_range": _WEIGHT_SCALE})
    for name in ("fullatt_block_indexes", "deepstack_visual_indexes"):
        if getattr(config, name, None):
            setattr(config, name, [0])
