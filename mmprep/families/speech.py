"""Qwen2-Audio and Whisper."""

from collections.abc import Sequence
from typing import Self

from msgspec.structs import replace

from mmprep.checkpoint import Checkpoint
from mmprep.errors import UsageError
from mmprep.families.base import Arrays, Expansion, Family, Item, Spell
from mmprep.families.log_mel import LogMel
from mmprep.families.pixels import PixelOutput
from mmprep.media.types import Plan
from mmprep.recipe.schema import Recipe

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


class _LogMelFamily(Family, frozen=True, kw_only=True):
    kinds = ("audio",)

    features: LogMel

    def resolve(self, recipe: Recipe) -> Recipe:
        rate = self.features.sample_rate
        if recipe.audio.sample_rate not in (None, rate):
            raise UsageError(
                f"audio.sample_rate is {recipe.audio.sample_rate}, and {self.title} takes {rate}. Remove it."
            )
        return replace(super().resolve(recipe), audio=replace(recipe.audio, sample_rate=rate))

    def audio_window(self) -> int | None:
        return self.features.max_samples


class Qwen2Audio(_LogMelFamily, frozen=True, kw_only=True, tag="qwen2_audio"):
    title = "Qwen2-Audio"
    model_types = ("qwen2_audio",)
    fallback_template = _QWEN2_AUDIO_TEMPLATE
    min_audio_tokens = 2  # The model takes a lone audio token for one that is still to be expanded.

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

    def control_texts(self, spell: Spell) -> list[str]:
        return [*super().control_texts(spell), _BEGIN, _END]

    def expand(self, plan: Plan, spell: Spell) -> list[Expansion]:
        pad = spell(self.audio_token_id)
        return [Expansion({"type": "audio", "audio": ""}, (_BEGIN + pad + _END, pad), None, (self.media_tokens(plan),))]

    def media_inputs(self, items: Sequence[Item], output: PixelOutput, *, alone: bool) -> Arrays:
        if not items:
            return {}
        return dict(
            zip(("input_features", "feature_attention_mask"), self.features([d for _, d in items]), strict=True)
        )


class Whisper(_LogMelFamily, frozen=True, kw_only=True, tag="whisper"):
    title = "Whisper"
    model_types = ("whisper",)
    tasks = ("asr",)
    shifts_labels = True

    max_tokens: int
    multilingual: bool

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        config = checkpoint.config
        multilingual = checkpoint.json("generation_config.json").get("is_multilingual", config["vocab_size"] > 51_864)
        features = LogMel.from_checkpoint(checkpoint)
        return cls(features=features, max_tokens=config.get("max_target_positions", 448), multilingual=multilingual)

    def chat_template(self, checkpoint: Checkpoint) -> str | None:
        return ""

    def resolve(self, recipe: Recipe) -> Recipe:
        if recipe.pack.layout == "packed" or recipe.pack.multiple > self.max_tokens:
            raise UsageError(
                f"Whisper takes padded batches of up to {self.max_tokens} tokens. Remove pack.layout and pack.align."
            )
        if recipe.pack.overlong in ("right", "left"):
            raise UsageError("A cut transcript would not match its sound. Remove pack.overlong.")
        recipe = super().resolve(replace(recipe, task="asr") if recipe.task == "sft" else recipe)
        bucket = replace(recipe.bucket, by=recipe.bucket.by or "duration")
        bucket = replace(bucket, budget=bucket.budget or (200.0 if bucket.by == "duration" else recipe.pack.seq_len))
        return replace(
            recipe, bucket=bucket, pack=replace(recipe.pack, seq_len=min(recipe.pack.seq_len, self.max_tokens))
        )

    def media_tokens(self, plan: Plan) -> int:
        return 1  # The sound takes no place among the decoder's tokens, and any length will do.

    def media_inputs(self, items: Sequence[Item], output: PixelOutput, *, alone: bool) -> Arrays:
        features, mask = self.features([data for _, data in items])
        return {"input_features": features} | ({} if alone else {"attention_mask": mask})
