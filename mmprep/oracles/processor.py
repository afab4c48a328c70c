"""The processor family's reference is the checkpoint's processor, called as its `apply_chat_template` calls it."""

from typing import Any

import numpy as np
import torch
from jinja2 import TemplateError
from transformers.video_utils import VideoMetadata

from mmprep.config.recipe import Recipe
from mmprep.media.types import video_metadata
from mmprep.models.base import Family
from mmprep.oracles.base import Case, ChatReference, SourceMedia, resized_width_first
from mmprep.rows.parsed import MediaRef, Turn

_MARK = "mmprepMark"


def _widened(value: Any) -> Any:
    """The loader gives float32 where a processor gives bfloat16, which NumPy lacks."""
    return value.float() if getattr(value, "dtype", None) == torch.bfloat16 else value


class ProcessorReference(ChatReference):
    packages = ()  # The processor says itself what it lacks.

    def __init__(self, family: Family, recipe: Recipe, model: str | None) -> None:
        super().__init__(family, recipe, model)
        if model and self.processor.chat_template is None:  # Some processors leave the template to their tokenizer.
            self.processor.chat_template = self.tokenizer.chat_template

    def takes_parts(self, template: str | None) -> bool:
        """Say whether the chat template takes a turn's content as a list of parts."""
        return self._takes([{"type": "text", "text": _MARK}], template)

    def _takes(self, content: Any, template: str | None) -> bool:
        try:
            text = self.processor.apply_chat_template(
                [{"role": "user", "content": content}], chat_template=template, tokenize=False
            )
        except (TemplateError, TypeError, AttributeError):
            return False
        return _MARK in text and "'type': 'text'" not in text

    def turn_content(self, turn: Turn, case: Case) -> Any:
        content = super().turn_content(turn, case)
        if isinstance(content, str):
            return content if self._takes(_MARK, case.chat_template) else [{"type": "text", "text": content}]
        if self.takes_parts(case.chat_template):
            return content
        return "".join(part.get("text") or getattr(self.processor, f"{part['type']}_token", "") for part in content)

    def process(self, text: str, media: list[SourceMedia]) -> dict[str, Any]:
        try:
            inputs = super().process(text, media)
        except (TypeError, ValueError):  # Some processors cannot be called without media.
            if media:
                raise
            inputs = self.tokenizer([text], **self.text_options(text))
        return {key: _widened(value) for key, value in inputs.items() if value is not None}

    def media_arguments(self, media: list[SourceMedia]) -> dict[str, Any]:
        arguments = super().media_arguments(media)
        if "images" in arguments:  # In a flat list, some processors take each image for a sample of its own.
            arguments["images"] = [arguments["images"]]
        return arguments

    def item_arguments(self, item: SourceMedia) -> dict[str, list[Any]]:
        if item.plan.kind == "audio":
            return super().item_arguments(item)
        size = item.plan.views[0].sizes[-1][::-1]  # smaller than the source only under a limit on pixels or tokens
        pictures = [resized_width_first(picture, size) for picture in item.pictures]
        if item.plan.kind == "image":
            return {"images": pictures}
        return {"videos": [np.array(pictures)], "video_metadata": [video_metadata(item.plan)]}

    def frame_numbers(self, ref: MediaRef, *, frames: int, fps: float) -> list[int] | None:
        video, options, part = self.recipe.video, ref.options, self.processor.video_processor
        chosen_by_us = (video.fps, video.num_frames, video.max_frames, options.fps, options.num_frames)
        if any(chosen_by_us) or options.max_frames or options.start_seconds or options.end_seconds:
            return None
        metadata = VideoMetadata(total_num_frames=frames, fps=fps, duration=frames / fps, height=64, width=64)
        blank = np.broadcast_to(np.zeros((), np.uint8), (frames, 64, 64, 3))
        (sampled,) = part([blank], video_metadata=[metadata], return_metadata=True)["video_metadata"]
        return [int(number) for number in sampled.frames_indices]
