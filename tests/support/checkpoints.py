"""Stand-in checkpoints: the real classes and preprocessing settings, another vocabulary, tiny random weights."""

import torch
import transformers

SMOLVLM = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
WHISPER = "openai/whisper-tiny"
VOCABULARY = "HuggingFaceTB/SmolLM2-135M-Instruct"
QWEN = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5")
QWEN4 = ("qwen4", "qwen4_moe", "qwen4_exp")
IS_VERSION_4 = transformers.__version__.startswith("4.")


def fast(name):
    """Return a tokenizer's or an image processor's class. Before transformers 5, the plain name is the slow one."""
    return getattr(transformers, f"{name}Fast" if IS_VERSION_4 else name)


_CONTENT = """
{%- macro content(turn) -%}
  {%- for part in ([{"type": "text", "text": turn.content}] if turn.content is string else turn.content) -%}
    {{- part.text if part.type == "text" else "<|vision_start|><|" ~ part.type ~ "_pad|><|vision_end|>" -}}
  {%- endfor -%}
{%- endmacro -%}
"""
_DEFAULT_SYSTEM = """
{%- if messages[0].role != "system" -%}
  {{- "<|im_start|>system\\nYou are a helpful assistant.<|im_end|>\\n" -}}
{%- endif -%}
"""
_CHATML = """
{%- for turn in messages -%}{{ "<|im_start|>" ~ turn.role ~ "\\n" ~ content(turn) ~ "<|im_end|>\\n" }}{%- endfor -%}
{%- if add_generation_prompt -%}{{ "<|im_start|>assistant\\n" }}{%- endif -%}
"""
# Not prefix-stable: text is trimmed, and only the last turn keeps its reasoning, in a block that is always written.
_THINKING = """
{%- for turn in messages -%}
  {{- "<|im_start|>" ~ turn.role ~ "\\n" -}}
  {%- if loop.last and turn.role == "assistant" -%}
    {{- "<think>\\n" ~ (turn.reasoning_content or "") | trim ~ "\\n</think>\\n\\n" -}}
  {%- endif -%}
  {{- content(turn) | trim ~ "<|im_end|>\\n" -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{- "<|im_start|>assistant\\n<think>\\n" ~ ("\\n</think>\\n\\n" if enable_thinking is false else "") -}}
{%- endif -%}
"""
TEMPLATES = {
    "qwen2_vl": _CONTENT + _DEFAULT_SYSTEM + _CHATML,
    "qwen2_5_vl": _CONTENT + _DEFAULT_SYSTEM + _CHATML,
    "qwen3_vl": _CONTENT + _CHATML,
    "qwen3_5": _CONTENT + _THINKING,
} | dict.fromkeys(QWEN4, _CONTENT + _THINKING)


def chatml_tokenizer(*special):
    tokenizer = fast("Qwen2Tokenizer").from_pretrained(VOCABULARY, bos_token=None, pad_token="<|endoftext|>")
    tokenizer.model_max_length = 1 << 20
    tokenizer.add_tokens(list(special), special_tokens=True)
    return tokenizer


def tiny_text(tokenizer, **more):
    # Large initial weights make a leak or a wrong position show in the logits.
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    ids = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    return {**sizes, **ids, "vocab_size": len(tokenizer), "num_key_value_heads": 1, "initializer_range": 0.2, **more}


def save(folder, processor, config, model_class=transformers.AutoModelForImageTextToText):
    torch.manual_seed(1)
    model_class.from_config(config).save_pretrained(folder)
    processor.save_pretrained(folder)


def _qwen_processor(name, tokenizer):
    old = name.startswith("qwen2")
    settings = {"patch_size": 14} if old else {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    low, high = (3136, 12845056) if old else (65536, 16777216)
    settings["size"] = {"shortest_edge": low, "longest_edge": high}
    video = transformers.Qwen2VLVideoProcessor if old else transformers.Qwen3VLVideoProcessor
    classes = {"qwen2_vl": transformers.Qwen2VLProcessor, "qwen2_5_vl": transformers.Qwen2_5_VLProcessor}
    return classes.get(name, transformers.Qwen3VLProcessor)(
        image_processor=fast("Qwen2VLImageProcessor")(**settings),
        video_processor=video(**settings),
        tokenizer=tokenizer,
        chat_template=TEMPLATES[name],
    )


def make_qwen(name, folder):
    media = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
    media |= {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
    tokenizer = chatml_tokenizer(*media.values(), "<|box_start|>")
    tokenizer.add_tokens(["<think>", "</think>"])
    rope = {"rope_type": "default", "rope_theta": 10_000.0, "mrope_section": [2, 3, 3]}
    vision = {"depth": 1, "num_heads": 2, "hidden_size": 32, "initializer_range": 0.2}
    text = {}
    if name == "qwen2_vl":
        vision |= {"embed_dim": 32, "mlp_ratio": 1}
    else:
        vision |= {"intermediate_size": 32, "out_hidden_size": 32}
    if name == "qwen2_5_vl":
        vision |= {"fullatt_block_indexes": [0], "tokens_per_second": 2}
    if not name.startswith("qwen2"):
        vision["num_position_embeddings"] = 16
        rope |= {"mrope_section": [4, 2, 2], "mrope_interleaved": True}
    if name == "qwen3_vl":
        vision["deepstack_visual_indexes"], text["head_dim"] = [0], 16
    if name in ("qwen3_5", *QWEN4):
        rope["partial_rotary_factor"] = 0.25
        text = {"head_dim": 64, "layer_types": ["linear_attention", "full_attention"]}
        text |= {f"linear_{side}_head_dim": 8 for side in ("key", "value")}
        text |= {f"linear_num_{side}_heads": 2 for side in ("key", "value")}
    if name in QWEN4:  # The budget is below a sample's length, so that the indexer really chooses.
        # With few heads many of its scores tie at zero, and a row's length then decides among them.
        text |= {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_budget": 16}
        text |= {"indexer_compress_ratio": 4, "hc_count": 2, "hc_lowrank": 8}
    if name in ("qwen4_moe", "qwen4_exp"):
        text |= {"num_experts": 2, "num_experts_per_tok": 2}
        text |= {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
    if name == "qwen4_exp":
        text |= {"ple_layer_ids": [1], "ngram_vocab_size_base": 500, "heads_per_ngram": 2}
    text |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope} if IS_VERSION_4 else {"rope_parameters": rope}
    config = transformers.AutoConfig.for_model(
        name,
        text_config=tiny_text(tokenizer, **text),
        vision_config=vision,
        tie_word_embeddings=True,
        **{f"{role}_token_id": tokenizer.convert_tokens_to_ids(token) for role, token in media.items()},
    )
    save(folder, _qwen_processor(name, tokenizer), config)


def tiny_smolvlm():
    """The real checkpoint's architecture and vocabulary at a fraction of its width."""
    config = transformers.AutoConfig.from_pretrained(SMOLVLM)
    config.vision_config.update({"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1})
    config.vision_config.update({"num_attention_heads": 1, "initializer_range": 0.2})
    config.text_config.update({"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16})
    config.text_config.update({"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.2})
    torch.manual_seed(1)
    return transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32).float()


def make_qwen2_audio(name, folder):
    tokenizer = chatml_tokenizer("<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>")
    audio = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 1, "encoder_ffn_dim": 16}
    config = transformers.Qwen2AudioConfig(
        audio_config=audio | {"initializer_range": 0.2},
        text_config=tiny_text(tokenizer, model_type="qwen2"),
        audio_token_index=tokenizer.convert_tokens_to_ids("<|AUDIO|>"),
    )
    tokenizer.chat_template = None
    processor = transformers.Qwen2AudioProcessor(transformers.WhisperFeatureExtractor(feature_size=128), tokenizer)
    save(folder, processor, config, transformers.AutoModelForSeq2SeqLM)


_INSTRUCT = """
{%- for turn in messages -%}
  {{- "[INST] " if turn.role == "user" else " " -}}
  {%- for part in turn.content | selectattr("type", "equalto", "image") -%}{{ "<image>\\n" }}{%- endfor -%}
  {%- for part in turn.content | selectattr("type", "equalto", "text") -%}{{ part.text }}{%- endfor -%}
  {{- " [/INST]" if turn.role == "user" else eos_token ~ " " -}}
{%- endfor -%}
"""


def make_llava_next(name, folder):
    tokenizer = chatml_tokenizer("<image>")
    grids = [[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]]
    vision = {"model_type": "clip_vision_model", "image_size": 336, "patch_size": 56, "hidden_size": 16}
    config = transformers.LlavaNextConfig(
        vision_config=vision | {"intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 1},
        text_config=tiny_text(tokenizer, model_type="llama"),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        image_grid_pinpoints=grids,
    )
    images = fast("LlavaNextImageProcessor")(
        size={"shortest_edge": 336}, crop_size={"height": 336, "width": 336}, image_grid_pinpoints=grids
    )
    options = {"patch_size": 56, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    save(folder, transformers.LlavaNextProcessor(images, tokenizer, chat_template=_INSTRUCT, **options), config)


MAKERS = dict.fromkeys((*QWEN, *QWEN4), make_qwen)
MAKERS |= {"qwen2_audio": make_qwen2_audio, "llava_next": make_llava_next}
