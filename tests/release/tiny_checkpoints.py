"""Checkpoints without weights, as transformers saves them, with byte-level vocabularies, tiny tiles and short audio."""

import tempfile
from pathlib import Path
from unittest.mock import patch

import transformers
from tokenizers.pre_tokenizers import ByteLevel

from tests.support import checkpoints

_MERGES = [("Ġ", "t"), ("h", "e"), ("i", "s"), ("Ġt", "he"), ("Ġ", "is"), ("Ġ", "a"), ("e", "r"), ("a", "t")]
_CHATML = """
{%- for turn in messages -%}{{ "<|im_start|>" ~ turn.role ~ "\\n" ~ turn.content ~ "<|im_end|>\\n" }}{%- endfor -%}
{%- if add_generation_prompt -%}{{ "<|im_start|>assistant\\n" }}{%- endif -%}
"""
_SMOLVLM_TEMPLATE = """
{{- "<|im_start|>" -}}
{%- for turn in messages -%}
  {{- turn.role | capitalize ~ (":" if turn.content[0].type == "image" else ": ") -}}
  {%- for part in turn.content -%}{{ "<image>" if part.type == "image" else part.text }}{%- endfor -%}
  {{- "<end_of_utterance>\\n" -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{ "Assistant:" }}{%- endif -%}
"""
_LLAVA_TEMPLATE = """
{%- for turn in messages -%}
  {{- "[INST] " if turn.role == "user" else " " -}}
  {%- for part in turn.content | selectattr("type", "equalto", "image") -%}{{ "<image>\\n" }}{%- endfor -%}
  {%- for part in turn.content | selectattr("type", "equalto", "text") -%}{{ part.text }}{%- endfor -%}
  {{- " [/INST]" if turn.role == "user" else eos_token ~ " " -}}
{%- endfor -%}
"""


def _byte_tokenizer(tokenizer_class, *special, **options):
    pieces = [*sorted(ByteLevel.alphabet()), *map("".join, _MERGES), "<|endoftext|>"]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = tokenizer_class(vocab=vocabulary, merges=_MERGES, pad_token="<|endoftext|>", **options)
    tokenizer.add_tokens(list(special), special_tokens=True)
    return tokenizer


def _chat_tokenizer(*special):
    return _byte_tokenizer(transformers.Qwen2Tokenizer, "<|im_start|>", *special, eos_token="<|im_end|>")


def _one_second_features(mels):
    return transformers.WhisperFeatureExtractor(feature_size=mels, chunk_length=1)


def _qwen(name, folder):
    with patch.object(checkpoints, "chatml_tokenizer", _chat_tokenizer), tempfile.TemporaryDirectory() as scratch:
        checkpoints.make_qwen(name, scratch)
        for path in Path(scratch).iterdir():
            if path.suffix != ".safetensors":
                (folder / path.name).write_bytes(path.read_bytes())


def _smolvlm(name, folder):
    places = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    special = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *places]
    tokenizer = _chat_tokenizer(*special)
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    transformers.SmolVLMProcessor(
        image_processor=transformers.SmolVLMImageProcessor(**sizes),
        video_processor=transformers.SmolVLMVideoProcessor(**sizes, fps=1, num_frames=3),
        tokenizer=tokenizer,
        image_seq_len=4,
        chat_template=_SMOLVLM_TEMPLATE,
    ).save_pretrained(folder)
    transformers.SmolVLMConfig(
        vision_config={"image_size": 16, "patch_size": 4},
        text_config=checkpoints.tiny_text(tokenizer, model_type="llama"),
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    ).save_pretrained(folder)


def _llava_next(name, folder):
    tokenizer = _chat_tokenizer("<image>")
    grids = [[16, 32], [32, 16], [32, 32], [48, 16], [16, 48]]
    images = transformers.LlavaNextImageProcessor(
        size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16}, image_grid_pinpoints=grids
    )
    options = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    transformers.LlavaNextProcessor(images, tokenizer, chat_template=_LLAVA_TEMPLATE, **options).save_pretrained(folder)
    transformers.LlavaNextConfig(
        vision_config={"model_type": "clip_vision_model", "image_size": 16, "patch_size": 4},
        text_config=checkpoints.tiny_text(tokenizer, model_type="llama"),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        image_grid_pinpoints=grids,
    ).save_pretrained(folder)


def _qwen2_audio(name, folder):
    tokenizer = _chat_tokenizer("<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>")
    transformers.Qwen2AudioProcessor(_one_second_features(128), tokenizer).save_pretrained(folder)
    transformers.Qwen2AudioConfig(
        audio_config={"max_source_positions": 50},
        text_config=checkpoints.tiny_text(tokenizer, model_type="qwen2"),
        audio_token_index=tokenizer.convert_tokens_to_ids("<|AUDIO|>"),
    ).save_pretrained(folder)


def _whisper(name, folder):
    # The tokenizer finds a language's token by counting from the start token, so this order matters.
    controls = ("startoftranscript", "en", "zh", "de", "translate", "transcribe", "startofprev", "notimestamps")
    tokenizer = _byte_tokenizer(transformers.WhisperTokenizer, *(f"<|{control}|>" for control in controls))
    transformers.WhisperProcessor(_one_second_features(80), tokenizer).save_pretrained(folder)
    ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), tokenizer.eos_token_id)
    ids["decoder_start_token_id"] = tokenizer.convert_tokens_to_ids("<|startoftranscript|>")
    sizes = {"vocab_size": len(tokenizer), "max_source_positions": 50, "max_target_positions": 64}
    transformers.WhisperConfig(**sizes, **ids).save_pretrained(folder)
    transformers.GenerationConfig(is_multilingual=True, **ids).save_pretrained(folder)


def _bare_tokenizer(name, folder):
    tokenizer = _chat_tokenizer()
    tokenizer.chat_template = _CHATML
    tokenizer.save_pretrained(folder)


MAKERS = dict.fromkeys(checkpoints.QWEN, _qwen) | {
    "smolvlm": _smolvlm,
    "llava_next": _llava_next,
    "qwen2_audio": _qwen2_audio,
    "whisper": _whisper,
    "tokenizer": _bare_tokenizer,
}
