"""Qwen2-Audio is a chat model whose audio takes a token for every 40 ms."""

from collections.abc import Sequence
from typing import Self

from mmprep.config.checkpoint import Checkpoint
from mmprep.media.types import Plan
from mmprep.models.base import Arrays, Expansion, Item, TokenText
from mmprep.models.batch_formats import FLASH_ATTENTION_KEYS
from mmprep.models.log_mel import LogMel, LogMelFamily
from mmprep.models.pixels import PixelOutput
from mmprep.models.transformers_versions import TransformersSupport, Unwanted

_BEGIN, _END = "<|audio_bos|>", "<|audio_eos|>"
# What the processor renders with where the checkpoint gives it no template.
_QWEN2_AUDIO_TEMPLATE = """
{%- set seen = namespace(clips=0) -%}
{%- if messages[0].role != "system" -%}
  {{- "<|im_start|>system\\nYou are a helpful assistant.<|im_end|>\\n" -}}
{%- endif -%}
{%- for turn in messages -%}
  {{- "<|im_start|>" ~ turn.role ~ "\\n" -}}
  {%- for part in ([{"type": "text", "text": turn.content}] if turn.content is string else turn.content) -%}
    {%- if part.type == "audio" -%}
      {%- set seen.clips = seen.clips + 1 -%}
      {{- "Audio " ~ seen.clips ~ ": <|audio_bos|><|AUDIO|><|audio_eos|>\\n" -}}
    {%- else -%}{{ part.text }}{%- endif -%}
  {%- endfor -%}
  {{- "<|im_end|>\\n" -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{ "<|im_start|>assistant\\n" }}{%- endif -%}
"""


class Qwen2Audio(LogMelFamily, frozen=True, kw_only=True, tag="qwen2_audio"):
    title = "Qwen2-Audio"
    model_types = ("qwen2_audio",)
    fallback_template = _QWEN2_AUDIO_TEMPLATE
    min_audio_tokens = 2  # The model takes a lone audio token for one that is still to be expanded.
    # Before 5.0, its `forward` takes no arguments but those that it names.
    transformers_support = TransformersSupport(unwanted=(Unwanted(keys=FLASH_ATTENTION_KEYS, before=(5, 0)),))

    audio_token_id: int

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        token = checkpoint.config.get("audio_token_id") or checkpoint.config["audio_token_index"]
        return cls(features=LogMel.from_checkpoint(checkpoint), audio_token_id=token)

    def chat_template(self, checkpoint: Checkpoint) -> str | None:
        return checkpoint.chat_template(of_tokenizer=False) or self.fallback_template

    def media_tokens(self, plan: Plan) -> int:
        return (self.features.frames(plan.samples) + 1) // 4

    def media_token_ids(self) -> dict[str, int]:
        return {"audio": self.audio_token_id}

    def control_texts(self, token_text: TokenText) -> list[str]:
        return [*super().control_texts(token_text), _BEGIN, _END]

    def expand(self, plan: Plan, token_text: TokenText) -> list[Expansion]:
        pad = token_text(self.audio_token_id)
        return [Expansion({"type": "audio", "audio": ""}, (_BEGIN + pad + _END, pad), None, (self.media_tokens(plan),))]

    def media_inputs(self, items: Sequence[Item], output: PixelOutput, *, alone: bool) -> Arrays:
        if not items:
            return {}
        return dict(
            zip(("input_features", "feature_attention_mask"), self.features([d for _, d in items]), strict=True)
        )
