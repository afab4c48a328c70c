"""The Qwen-Omni pipeline is Qwen-VL's with audio. Its processor is told which audio is which video's sound."""

from collections.abc import Mapping
from typing import Any
from unittest import mock

import msgspec

from mmprep.config.recipe import Recipe
from mmprep.errors import UsageError
from mmprep.models.base import Family
from mmprep.oracles.base import Case, ChatReference, SourceMedia
from mmprep.oracles.qwen import QwenReference
from mmprep.rows.parsed import Turn


class OmniReference(QwenReference):
    def __init__(self, family: Family, recipe: Recipe, model: str | None) -> None:
        super().__init__(family, recipe, model)
        if not hasattr(self.processor, "replace_video_with_audio_token"):
            raise UsageError(
                f"This transformers has an older processor for {family.title}, which --reference cannot run. "
                'Run `pip install "transformers>=5.27"`.'
            )

    def turn_content(self, turn: Turn, case: Case) -> Any:
        """A sound track is no part of a message: the processor puts it into its video."""
        parts = [part for part in turn.parts if isinstance(part, str) or not case.plans[part].is_track]
        return super().turn_content(msgspec.structs.replace(turn, parts=parts), case)

    def item_arguments(self, item: SourceMedia) -> dict[str, list[Any]]:
        return (ChatReference if item.plan.kind == "audio" else QwenReference).item_arguments(self, item)

    def process(self, text: str, media: list[SourceMedia]) -> dict[str, Any]:
        """The processor takes one rate for all the videos of a call, so it is given each one's own as it gets there."""
        arguments = self.media_arguments(media) | _track_arguments(media) | _padding_arguments(media)
        step, expand = self.processor.video_processor.temporal_patch_size, self.processor.replace_video_token
        seconds = [
            step / (len(about["frames_indices"]) / about["total_num_frames"] * about["fps"])
            for about in arguments.get("video_metadata", ())
        ]

        def at_own_rate(video_inputs: dict[str, Any], **options: Any) -> str:
            video_inputs["video_second_per_grid"] = seconds
            return expand(video_inputs, **options)

        with mock.patch.object(self.processor, "replace_video_token", at_own_rate):
            return dict(self.processor(text=text, **self.text_options(text), **arguments))

    def rope_arguments(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        ids, tokenizer = inputs["input_ids"][0], self.tokenizer
        vision, audio = tokenizer.convert_tokens_to_ids([tokenizer.vision_bos_token, tokenizer.audio_bos_token])
        return {
            **inputs,
            "use_audio_in_video": bool(((ids[:-1] == vision) & (ids[1:] == audio)).any()),
            "audio_seqlens": inputs["feature_attention_mask"].sum(1) if "feature_attention_mask" in inputs else None,
            "second_per_grids": inputs.get("video_second_per_grid"),
        }


def _track_arguments(media: list[SourceMedia]) -> dict[str, Any]:
    """Return, for each audio, the number of the video that it is the sound of, if any is."""
    videos, owners = 0, []
    for item in media:
        videos += item.ref.kind == "video"
        if item.ref.kind == "audio":
            owners.append(videos - 1 if item.ref.is_audio_track else None)
    return {"load_audio_from_video": True, "audio_from_video_indices": owners} if set(owners) - {None} else {}


def _padding_arguments(media: list[SourceMedia]) -> dict[str, Any]:
    """Where a cut has dropped the longest clip, the others are still padded to its length."""
    padded = max((item.plan.padded_samples for item in media), default=0)
    if padded <= max((item.plan.samples for item in media), default=0):
        return {}
    return {"audio_kwargs": {"padding": "max_length", "max_length": padded}}
