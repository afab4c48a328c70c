"""Idefics3 tiles an image as SmolVLM2 does, and takes no video."""

from typing import Any, Self

import numpy as np

from mmprep.config.checkpoint import Checkpoint
from mmprep.config.recipe import Recipe
from mmprep.errors import UsageError
from mmprep.models.base import TokenText
from mmprep.models.pixels import Normalization
from mmprep.models.smolvlm import SmolVLM


class Idefics3(SmolVLM, frozen=True, kw_only=True, tag="idefics3"):
    title = "Idefics3"
    model_types = ("idefics3",)
    kinds = ("image",)
    spare_tokens = ("<end_of_utterance>",)  # granite-docling has no use for it.

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        family = super().from_checkpoint(checkpoint)
        if _has_zero_colour(family.normalization_of("pixel_values")):
            raise UsageError(
                f"{checkpoint.name} normalises a colour to zero, and the model drops a tile of that colour as padding. "
                "Set image_mean and image_std to 0.5, and do_normalize to true, as the released models have them."
            )
        return family

    @classmethod
    def _video_fields(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        return {"video_longest_edge": 0, "fps": 0.0, "max_frames": 0}

    def resolve(self, recipe: Recipe) -> Recipe:
        return self._with_image_defaults(recipe)

    def control_texts(self, token_text: TokenText) -> list[str]:
        return [*super().control_texts(token_text), *self.spare_tokens]


def _has_zero_colour(terms: Normalization) -> bool:
    """Say whether some 8-bit colour becomes zero in every channel. With a mean of 0.5 it would have to be 127.5."""
    values = np.arange(256)[:, None] * terms.scale + terms.shift
    return bool(np.isclose(values, 0, atol=1e-6).any(axis=0).all())
