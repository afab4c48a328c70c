"""A text-only causal LLM of plain attention needs only its tokenizer and its chat template."""

from collections.abc import Sequence
from typing import Self

from mmprep.config.checkpoint import Checkpoint
from mmprep.io.types import Kind
from mmprep.models.base import Arrays, Family, Item
from mmprep.models.choosing import own_code_of
from mmprep.models.pixels import PixelOutput
from mmprep.models.transformers_versions import Release, TransformersSupport

# A type is listed only if tests/models/test_text_models.py shows that its packs equal their samples alone.
_TYPES = (
    *("llama", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "mistral", "mixtral", "gemma", "gemma2", "gemma3_text"),
    *("phi", "phi3", "olmo", "olmo2", "olmo3", "olmoe", "smollm3", "granite", "granitemoe", "gpt_oss"),
    *("cohere", "cohere2", "glm4", "starcoder2"),
)
# These types leak on older releases. Each has the oldest release on which it was seen not to.
PACKS_SINCE: dict[str, Release] = {"qwen2_moe": (5, 6), "olmoe": (5, 6), "granitemoe": (5, 6), "gpt_oss": (5, 27)}


class TextLLM(Family, frozen=True, kw_only=True, tag="text_llm"):
    model_types = _TYPES
    kinds = ()
    pixel_keys = ()

    model_type: str

    @classmethod
    def takes(cls, checkpoint: Checkpoint) -> bool:
        """A checkpoint of these types may also be an encoder, or the text part of a model that takes media."""
        config = checkpoint.config
        if not super().takes(checkpoint):
            return False
        looks_ahead = config.get("use_bidirectional_attention") or config.get("is_causal") is False
        has_media = checkpoint.has_processor or "vision_config" in config or "audio_config" in config
        return not (looks_ahead or has_media or own_code_of(checkpoint))

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        return cls(model_type=checkpoint.config["model_type"])

    @property
    def title(self) -> str:
        return f"the model type {self.model_type}"

    @property
    def transformers_support(self) -> TransformersSupport:
        return TransformersSupport(packs_since=PACKS_SINCE.get(self.model_type, (0, 0)))

    def adds_special_tokens(self) -> bool:
        return False

    def refusal_of(self, kind: Kind) -> str | None:
        return f"this row has {kind}, and {self.model_type} models take only text. Leave it out, or change --model."

    def media_inputs(self, items: Sequence[Item], output: PixelOutput, *, alone: bool) -> Arrays:
        return {}
