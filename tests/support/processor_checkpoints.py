"""Checkpoints without weights for the `processor` family: real classes and settings, with SmolLM2's vocabulary."""

import json
import shutil
from pathlib import Path

import pytest
import tokenizers
import transformers

from tests.support.checkpoints import VOCABULARY

REAL = {"gemma4": "gemma-4", "glm4v": "glm-4.1v", "minicpmv4_6": "minicpm-v-4.6"}
NAMES = ("gemma3", "gemma4", "glm4v", "minicpmv4_6", "internvl", "mistral3", "llava_onevision")
_ORDINARY = ("bos_token", "eos_token", "pad_token", "unk_token", "mask_token")


def make(name, folder, real=None):
    """Write a checkpoint into `folder`. Those in `REAL` take their settings and templates from the folder `real`."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    if name not in REAL:
        processor, config = _MAKERS[name]()
        processor.save_pretrained(folder)
        text, tokenizer = config.get_text_config(), processor.tokenizer
        text.update({f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")})
        text.vocab_size = len(tokenizer)
        config.save_pretrained(folder)
    elif real is None or not (Path(real) / REAL[name]).is_dir():
        pytest.skip(f"the real settings of {name} are not here")
    else:
        _from_real(Path(real) / REAL[name], folder)
    return str(folder)


def tokenizer_with(*special, adds_bos=False, **named):
    """Return SmolLM2's tokenizer with more special tokens. The `named` ones are attributes too."""
    backend = tokenizers.Tokenizer.from_file(transformers.utils.cached_file(VOCABULARY, "tokenizer.json"))
    named = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"} | named
    backend.add_special_tokens([*special, *named.values()])
    if adds_bos:
        bos = named["bos_token"]
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, backend.token_to_id(bos))]
        )
    ordinary = {key: named.pop(key) for key in _ORDINARY if key in named}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, extra_special_tokens=named, model_max_length=1 << 20, **ordinary
    )


def _from_real(source, folder):
    shutil.copytree(source, folder, copy_function=shutil.copyfile, dirs_exist_ok=True)
    folder.chmod(0o755)
    settings = json.loads((source / "tokenizer_config.json").read_bytes())
    named = {key: value for key, value in settings.items() if key.endswith("_token") and isinstance(value, str)}
    extra = settings.get("extra_special_tokens", [])
    named |= extra if isinstance(extra, dict) else {}
    numbered = {int(number): each["content"] for number, each in settings.get("added_tokens_decoder", {}).items()}
    special = [*settings.get("additional_special_tokens", []), *(extra if isinstance(extra, list) else [])]
    tokenizer = tokenizer_with(*special, **named)
    tokenizer.add_tokens([*numbered.values(), "<think>", "</think>"])
    tokenizer.padding_side = settings.get("padding_side", "right")
    tokenizer.save_pretrained(folder)

    config = json.loads((source / "config.json").read_bytes())
    config.pop("quantization_config", None)
    named = {"video_token": "<|video|>"} | named
    for section in (config, config.get("text_config", {})):
        for key, old in section.items():
            if key.endswith(("_token_id", "_token_index")) and old is not None:
                token = numbered.get(old) if isinstance(old, int) else None
                section[key] = tokenizer.convert_tokens_to_ids(token or named[key.rpartition("_")[0]])
            elif key.startswith("vocab_size"):
                section[key] = len(tokenizer)
    (folder / "config.json").write_text(json.dumps(config, indent=2))


_PARTS = """
{%- macro parts(turn, image, video="", trims=false) -%}
  {%- for part in ([{"type": "text", "text": turn.content}] if turn.content is string else turn.content) -%}
    {%- if part.type == "text" -%}{{ part.text | trim if trims else part.text }}
    {%- elif part.type == "image" -%}{{ image }}{%- elif part.type == "video" -%}{{ video }}{%- endif -%}
  {%- endfor -%}
{%- endmacro -%}
"""
_GEMMA3 = """
{%- set system = parts(messages[0], "") ~ "\\n\\n" if messages[0].role == "system" else "" -%}
{{- bos_token -}}
{%- for turn in messages if turn.role != "system" -%}
  {{- "<start_of_turn>" ~ ("model" if turn.role == "assistant" else turn.role) ~ "\\n" -}}
  {{- (system if loop.first else "") ~ parts(turn, "<start_of_image>", trims=true) ~ "<end_of_turn>\\n" -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{ "<start_of_turn>model\\n" }}{%- endif -%}
"""
_INTERNVL = """
{%- for turn in messages -%}
  {{- "<|im_start|>" ~ turn.role ~ "\\n" ~ parts(turn, "<IMG_CONTEXT>\\n", "<video>\\n") ~ "<|im_end|>\\n" -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{ "<|im_start|>assistant\\n" }}{%- endif -%}
"""
_MISTRAL3 = """
{%- set around = {"system": ["[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"], "user": ["[INST]", "[/INST]"],
                  "assistant": ["", eos_token]} -%}
{{- bos_token -}}
{%- for turn in messages -%}{{ around[turn.role][0] ~ parts(turn, "[IMG]") ~ around[turn.role][1] }}{%- endfor -%}
"""
# It takes only lists of parts, and writes a turn's media first.
_ONEVISION = """
{%- for turn in messages -%}
  {{- "<|im_start|>" ~ turn.role ~ " " -}}
  {%- for part in turn.content | selectattr("type", "equalto", "image") -%}{{ "<image>" }}{%- endfor -%}
  {%- for part in turn.content | selectattr("type", "equalto", "video") -%}{{ "<video>" }}{%- endfor -%}
  {%- for part in turn.content | selectattr("type", "equalto", "text") -%}{{ "\\n" ~ part.text }}{%- endfor -%}
  {{- "<|im_end|>" -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{ "<|im_start|>assistant \\n" }}{%- endif -%}
"""
_HALF = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}


def _square(side):
    return {"height": side, "width": side}


def _gemma3():
    media = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    ends = {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"}
    tokenizer = tokenizer_with("<start_of_turn>", "<end_of_turn>", adds_bos=True, **media, **ends)
    images = transformers.Gemma3ImageProcessor(size=_square(896), resample=2, **_HALF)
    config = transformers.Gemma3Config(
        text_config={"sliding_window": 1024},
        vision_config={"image_size": 896, "patch_size": 14, "vision_use_head": False},
        **{f"{role}_index": tokenizer.convert_tokens_to_ids(token) for role, token in media.items()},
    )
    return transformers.Gemma3Processor(images, tokenizer, chat_template=_PARTS + _GEMMA3), config


def _internvl():
    media = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
    tokenizer = tokenizer_with(video_token="<video>", **media)
    images = transformers.GotOcr2ImageProcessor(size=_square(448), crop_to_patches=False, **_IMAGENET)
    videos = transformers.InternVLVideoProcessor(size=_square(448), **_IMAGENET)
    config = transformers.InternVLConfig(image_token_id=tokenizer.context_image_token_id)
    return transformers.InternVLProcessor(images, tokenizer, videos, chat_template=_PARTS + _INTERNVL), config


def _mistral3():
    special = ("[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[IMG]", "[IMG_BREAK]", "[IMG_END]")
    tokenizer = tokenizer_with(*special, adds_bos=True, bos_token="<s>", eos_token="</s>", pad_token="<pad>")
    images = transformers.PixtralImageProcessor(size={"longest_edge": 1540}, patch_size=14)
    options = {"patch_size": 14, "spatial_merge_size": 2, "chat_template": _PARTS + _MISTRAL3}
    config = transformers.Mistral3Config(image_token_index=tokenizer.convert_tokens_to_ids("[IMG]"))
    return transformers.PixtralProcessor(images, tokenizer, **options), config


def _llava_onevision():
    tokenizer = tokenizer_with("<image>", "<video>")
    ids = {f"{kind}_token_index": tokenizer.convert_tokens_to_ids(f"<{kind}>") for kind in ("image", "video")}
    config = transformers.LlavaOnevisionConfig(**ids)
    settings = {"size": _square(384), **_HALF}
    images = transformers.LlavaOnevisionImageProcessor(image_grid_pinpoints=config.image_grid_pinpoints, **settings)
    videos = transformers.LlavaOnevisionVideoProcessor(**settings)
    options = {"num_image_tokens": 729, "vision_feature_select_strategy": "full", "chat_template": _ONEVISION}
    return transformers.LlavaOnevisionProcessor(images, tokenizer, videos, **options), config


_MAKERS = {"gemma3": _gemma3, "internvl": _internvl, "mistral3": _mistral3, "llava_onevision": _llava_onevision}
