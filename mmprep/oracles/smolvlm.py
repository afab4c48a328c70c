"""SmolVLM2's pipeline is its processor."""

import re
from typing import Any

import torch
from transformers.video_utils import VideoMetadata

from mmprep.oracles.base import Case, ChatReference, SourceMedia
from mmprep.rows.parsed import MediaOptions, MediaRef, Turn


class SmolVLMReference(ChatReference):
    def turn_content(self, turn: Turn, case: Case) -> Any:
        content = super().turn_content(turn, case)
        if case.chat_template is None or isinstance(content, str) or "video" not in case.kinds:
            return content
        # Only the processor's own template for videos writes a video part.
        video = {"type": "text", "text": self.processor.video_token}
        return [video if part["type"] == "video" else part for part in content]

    def frame_numbers(self, ref: MediaRef, *, frames: int, fps: float) -> list[int] | None:
        settings = self.recipe.video
        if settings.fps is None or settings.min_frames != 1 or ref.options != MediaOptions():
            return None
        about = VideoMetadata(total_num_frames=frames, fps=fps, duration=frames / fps)
        return self.processor.video_processor.sample_frames(about, settings.max_frames, settings.fps).tolist()

    def process(self, text: str, media: list[SourceMedia]) -> dict[str, Any]:
        """One call takes images of one size, or one video. Other media is processed item by item, and joined."""
        is_alike = all(item.plan.kind == "image" for item in media) and len(set(map(self._longest_edge, media))) == 1
        if len(media) < 2 or is_alike:
            return super().process(text, media)
        tokens = {"image": self.processor.image_token, "video": self.processor.video_token}
        items = [self.process(tokens[item.plan.kind], [item]) for item in media]
        expansions = (self.tokenizer.decode(item["input_ids"][0]) for item in items)
        text = re.sub("|".join(tokens.values()), lambda _: next(expansions), text)
        pixels = {key: torch.cat([item[key] for item in items], 1) for key in ("pixel_values", "pixel_attention_mask")}
        return {**self.tokenizer(text, **self.text_options(text)), **pixels}

    def media_arguments(self, media: list[SourceMedia]) -> dict[str, Any]:
        arguments = super().media_arguments(media)
        if "videos" in arguments:
            arguments["videos"] = [arguments["videos"]]  # Older processors take only a list for each text.
        if "images" in arguments:
            arguments["size"] = {"longest_edge": self._longest_edge(media[0])}
        return arguments

    def _longest_edge(self, item: SourceMedia) -> int:
        """Return the processor's own size, or the whole tiles that a limit on pixels leaves."""
        if item.takes_planned_size:
            return max(item.plan.views[0].sizes[0])
        images = self.processor.image_processor
        edge, tile = images.size["longest_edge"], images.max_image_size["longest_edge"]
        limit = self.recipe.image.max_pixels or edge**2
        pixels = min(limit, item.ref.options.max_pixels or limit)
        return edge if pixels == edge**2 else min(max(int(pixels**0.5) // tile, 1) * tile, 4096)
