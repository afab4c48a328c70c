"""A checkpoint without weights for any multimodal model type, from the defaults of transformers' classes.

Its vocabulary and chat template are made up. Defaults often disagree with each other, so a few rules make the
processor's settings follow the config's, and `default_overrides` settles the rest.
"""

import copy
import inspect
import json
import re
from collections import Counter
from contextlib import suppress

import numpy as np
import tokenizers
import transformers
from PIL import Image
from transformers.models.auto import (
    feature_extraction_auto,
    image_processing_auto,
    processing_auto,
    video_processing_auto,
)

from tests.support.default_overrides import BORROWED, FIXED_VOCABULARIES, OVERRIDES, PART_CLASSES

_PARTS = {
    "image_processor": image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES,
    "video_processor": video_processing_auto.VIDEO_PROCESSOR_MAPPING_NAMES,
    "feature_extractor": feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES,
    "audio_processor": feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES,
}
_ORDINARY = {"bos_token": "<s>", "eos_token": "<|im_end|>", "pad_token": "<pad>", "unk_token": "<unk>"}
# Fewer tiles and frames take the same paths through a processor, in less time.
_LIMITS = {"max_patches": 3, "max_num_tiles": 4, "max_crops": 3, "max_slice_nums": 3, "num_frames": 4}
_ID_KEY = re.compile(r"(\w+?)(?:_token|(?<=patch))_(?:id|index)")
_TEMPLATE = """
{%- for turn in messages -%}
  {{- "<|im_start|>" ~ turn.role ~ "\\n" -}}
  {%- for part in ([{"type": "text", "text": turn.content}] if turn.content is string else turn.content) -%}
    {{- part.text if part.type == "text" else placeholders[part.type] -}}
  {%- endfor -%}
  {{- "<|im_end|>\\n" -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{ "<|im_start|>assistant\\n" }}{%- endif -%}
"""
_WORDS = "system user assistant What is this? It's a picture. Are you sure? Yes, things move.\n\n"


def make(model_type, folder):
    """Write the checkpoint into `folder`. Whatever transformers raises means that the defaults are not enough."""
    overrides = OVERRIDES.get(model_type, {})
    config = _config(model_type, overrides.get("config", {}))
    processor = _processor(model_type, config, overrides)
    placeholders = {kind: _placeholder(processor, config, kind) for kind in ("image", "video", "audio")}
    placeholders |= overrides.get("placeholders", {})
    opening = overrides.get("opening", "")
    processor.chat_template = f"{opening}{{%- set placeholders = {json.dumps(placeholders)} -%}}{_TEMPLATE}"
    if model_type == "smolvlm":  # For a video its processor takes this template, whatever the checkpoint's is.
        processor.chat_template = inspect.getmodule(processor).DEFAULT_CHAT_TEMPLATE
    _set_ids(config, processor, _repeated_tokens(processor, placeholders) | overrides.get("ids", {}))
    processor.tokenizer.chat_template = processor.chat_template  # Some processors do not load their own.
    processor.save_pretrained(folder)
    config.save_pretrained(folder)
    transformers.AutoProcessor.from_pretrained(folder)
    return str(folder)


def _config(model_type, changes):
    """Return the default config. A change to one of its parts leaves that part's other settings as they are."""
    config = transformers.AutoConfig.for_model(model_type)
    parts = {key: part.to_dict() for key in changes if hasattr(part := getattr(config, key, None), "to_dict")}
    changes = changes | {key: part | changes[key] for key, part in parts.items()}
    return transformers.AutoConfig.for_model(model_type, **copy.deepcopy(changes)) if changes else config


def _class_for(names, model_type):
    name = names.get(model_type) or names.get(BORROWED.get(model_type))
    if name is None:
        raise LookupError("transformers names no processor, or not all of its parts")
    return getattr(transformers, name.get("torchvision") or name["pil"] if isinstance(name, dict) else name)


def _processor(model_type, config, overrides):
    processor_class = _class_for(processing_auto.PROCESSOR_MAPPING_NAMES, model_type)
    vision = getattr(getattr(config, "thinker_config", config), "vision_config", None)
    taken = inspect.signature(processor_class.__init__).parameters
    has_fixed_count = bool(taken.keys() & {"image_seq_length", "image_seq_len", "num_image_tokens"})
    arguments = {}
    for name in processor_class.get_attributes():
        if "tokenizer" in name:
            arguments[name] = _tokenizer(processor_class, config, overrides.get("tokens", {}))
        else:
            part_class = _class_for(_PARTS[name] | PART_CLASSES.get(name, {}), model_type)
            part = part_class(**overrides.get(name, {}))
            if has_fixed_count and isinstance(getattr(vision, "image_size", None), int) and "config" not in overrides:
                vision.image_size = _side(part) or vision.image_size
            arguments[name] = part_class(**_part_settings(part, vision) | overrides.get(name, {}))
    stated = {
        "patch_size": getattr(vision, "patch_size", None),
        "vision_feature_select_strategy": getattr(config, "vision_feature_select_strategy", None),
        "num_additional_image_tokens": int(getattr(vision, "model_type", "") == "clip_vision_model"),
        "num_query_tokens": getattr(config, "num_query_tokens", None),
        "downsample_rate": getattr(config, "downsample_rate", None),
    }
    arguments |= {key: value for key, value in stated.items() if key in taken and not taken[key].default}
    return processor_class(**arguments | overrides.get("processor", {}))


def _side(part):
    """Return the side of the square that an image or video processor makes, if it makes one."""
    size = part.crop_size if getattr(part, "do_center_crop", False) else getattr(part, "size", None)
    return getattr(size, "height", None)


def _part_settings(part, vision):
    """Return the settings that make an image or video processor give what the vision encoder takes."""
    settings = {}
    same = {
        "patch_size": "patch_size",
        "temporal_patch_size": "temporal_patch_size",
        "merge_size": "spatial_merge_size",
    }
    for ours, theirs in same.items():
        if isinstance(getattr(part, ours, None), int) and isinstance(getattr(vision, theirs, None), int):
            settings[ours] = getattr(vision, theirs)
    settings |= {name: most for name, most in _LIMITS.items() if (getattr(part, name, None) or 0) > most}
    if isinstance(side := getattr(vision, "image_size", None), int):
        square = {"height": side, "width": side}
        if getattr(part, "do_center_crop", False):
            settings |= {"crop_size": square, "size": {"shortest_edge": side}}
        elif _side(part):
            settings["size"] = square
    return settings


def _tokenizer(processor_class, config, tokens):
    """Return a small tokenizer with each token that the processor's source or the config names."""
    owners = [each for each in processor_class.__mro__ if ".models." in each.__module__]
    source = "".join(inspect.getsource(inspect.getmodule(each)) for each in owners)
    attributes = re.findall(r'tokenizer(?:\.|, ")(?!add_|convert_)(\w+)_token(?:_id)?\b', source)
    spelled = dict(re.findall(r'\b(\w+)_token(?::[\w |]+)?(?: ?= ?\(?\s*|", )"([<\[][^"\s]+)"', source))
    named = {f"{role}_token": spelled.get(role, f"<|{role}|>") for role in sorted(attributes)}
    named = {key: token for key, token in named.items() if key not in _ORDINARY} | tokens
    written = re.findall(r"<[|/｜]?[A-Za-z][\w▁:|｜/-]*>|\[[A-Z_]{3,}\]", source)
    written += re.findall(r'(?:_token|_TOKEN) = "([|\]][^"]+)"', source)
    roles = [match[1] for section in _sections(config) for key in vars(section) if (match := _ID_KEY.fullmatch(key))]
    special = ["<|im_start|>", *named.values(), *written, *(f"<|{role}|>" for role in roles)]

    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(
        [_WORDS], tokenizers.trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    )
    backend.add_special_tokens([*_ORDINARY.values(), *special])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, extra_special_tokens=named, model_max_length=1 << 20, **_ORDINARY
    )


def _sections(config):
    yield config
    for value in vars(config).values():
        if isinstance(value, transformers.PretrainedConfig):
            yield from _sections(value)


def _token(processor, role):
    """Return the token that the processor or its tokenizer has for a role, such as "image", or None."""
    token = getattr(processor, f"{role}_token", None) or getattr(processor.tokenizer, f"{role}_token", None)
    return token and str(token)


def _placeholder(processor, config, kind):
    """Models that find their media by `vision_start_token_id` have templates that write that token."""
    token = _token(processor, kind) or ""
    if token and kind != "audio" and getattr(config, "vision_start_token_id", None) is not None:
        start, end = (_token(processor, role) or f"<|{role}|>" for role in ("vision_start", "vision_end"))
        return start + token + end
    return token


def _repeated_tokens(processor, placeholders):
    """Return the special token that the processor writes most often for an image, where it can be run on one."""
    with suppress(Exception):
        ids = processor(text=[placeholders["image"]], images=[[Image.new("RGB", (64, 64))]])["input_ids"][0]
        special = processor.tokenizer.added_tokens_decoder
        ((number, count),) = Counter(each for each in np.asarray(ids).tolist() if each in special).most_common(1)
        if count > 2:
            return {"image": special[number].content}
    return {}


def _set_ids(config, processor, tokens):
    tokenizer = processor.tokenizer
    text = config.get_text_config()
    for section in _sections(config):
        for key in list(vars(section)):
            is_of_text = section in (config, text) or not key.startswith(("bos", "eos", "pad"))
            if (match := _ID_KEY.fullmatch(key)) and is_of_text:
                token = tokens.get(match[1]) or _token(processor, match[1]) or f"<|{match[1]}|>"
                setattr(section, key, tokenizer.convert_tokens_to_ids(token))
    if config.model_type not in FIXED_VOCABULARIES:
        text.vocab_size = len(tokenizer)
    if hasattr(getattr(config, "vision_config", None), "out_hidden_size"):
        config.vision_config.out_hidden_size = text.hidden_size
