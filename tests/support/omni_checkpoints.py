"""Stand-ins for the Qwen-Omni thinkers: the real classes and settings, another vocabulary, tiny random weights."""

import transformers

from tests.support.checkpoints import VOCABULARY, fast, save, tiny_text

OMNI = ("qwen2_5_omni_thinker", "qwen3_omni_moe_thinker")
_TOKENS = {f"{kind}_token": f"<|{kind}_pad|>" for kind in ("image", "video", "audio")}
_TOKENS |= {f"{kind}_bos_token": f"<|{kind}_start|>" for kind in ("vision", "audio")}
_TOKENS |= {f"{kind}_eos_token": f"<|{kind}_end|>" for kind in ("vision", "audio")}
_TEMPLATE = """
{%- for turn in messages -%}
  {{- "<|im_start|>" ~ turn.role ~ "\\n" -}}
  {%- for part in ([{"type": "text", "text": turn.content}] if turn.content is string else turn.content) -%}
    {%- set sense = "audio" if part.type == "audio" else "vision" -%}
    {%- if part.type == "text" -%}{{ part.text }}
    {%- else -%}<|{{ sense }}_start|><|{{ part.type }}_pad|><|{{ sense }}_end|>{%- endif -%}
  {%- endfor -%}
  {{- "<|im_end|>\\n" -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{ "<|im_start|>assistant\\n" }}{%- endif -%}
"""


def make_omni(name, folder):
    is_older = name == OMNI[0]
    tokenizer = fast("Qwen2Tokenizer").from_pretrained(
        VOCABULARY, bos_token=None, pad_token="<|endoftext|>", model_max_length=1 << 20, extra_special_tokens=_TOKENS
    )
    ids = {
        role.replace("_bos", "_start").replace("_eos", "_end") + "_id": tokenizer.convert_tokens_to_ids(token)
        for role, token in _TOKENS.items()
    }
    rope = {"rope_type": "default", "rope_theta": 10_000.0, "mrope_section": [2, 3, 3] if is_older else [4, 2, 2]}
    text = {"rope_parameters": rope}
    vision = {"depth": 1, "num_heads": 2, "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 32}
    audio = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 1, "encoder_ffn_dim": 16, "output_dim": 32}
    if is_older:
        vision["fullatt_block_indexes"], pixels = [0], {"patch_size": 14}
    else:
        vision |= {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
        text |= {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
        audio["downsample_hidden_size"] = 4
        pixels = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    config = transformers.AutoConfig.for_model(
        name,
        text_config=tiny_text(tokenizer, **text),
        vision_config=vision | {"initializer_range": 0.2},
        audio_config=audio | {"initializer_range": 0.2},
        position_id_per_seconds=25 if is_older else 13,
        **ids,
    )
    pixels["size"] = {"shortest_edge": 3136, "longest_edge": 12845056}
    processor = (transformers.Qwen2_5OmniProcessor if is_older else transformers.Qwen3OmniMoeProcessor)(
        image_processor=fast("Qwen2VLImageProcessor")(**pixels),
        video_processor=transformers.Qwen2VLVideoProcessor(**pixels),
        feature_extractor=transformers.WhisperFeatureExtractor(feature_size=128, chunk_length=300 if is_older else 30),
        tokenizer=tokenizer,
        chat_template=_TEMPLATE,
    )
    save(folder, processor, config)
