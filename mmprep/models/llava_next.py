"""LLaVA-NeXT: an image is an overview and a grid of tiles; a video is a few frames, each handled as an image."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from msgspec.structs import replace

from mmprep.codes import SampleWarning
from mmprep.config.checkpoint import Checkpoint
from mmprep.config.recipe import ImageSettings, Recipe, VideoSettings
from mmprep.media.types import Plan, Size, View
from mmprep.media.video.timeline import Timeline, spread_indices
from mmprep.models import sampling
from mmprep.models.base import Arrays, Expansion, Family, Item, TokenText
from mmprep.models.pixels import CLIP_MEAN, CLIP_STD, Normalization, PixelOutput, channels_first

_FRAMES = 3  # A frame takes some 2,000 tokens, so more would not fit the default length.


def tiled_views(size: Size, canvases: Sequence[Size], tile: int) -> tuple[View, View]:
    """Return the overview, and the tiles of the canvas that keeps most of the picture and wastes least."""
    height, width = size

    def merit(canvas: Size) -> tuple[int, int]:
        scale = min(canvas[1] / width, canvas[0] / height)
        kept = min(int(width * scale) * int(height * scale), width * height)
        return kept, kept - canvas[0] * canvas[1]

    canvas = max(canvases, key=merit)
    down, across = canvas[0] / height, canvas[1] / width
    if across < down:
        fitted = min(math.ceil(height * across), canvas[0]), canvas[1]
    else:
        fitted = canvas[0], min(math.ceil(width * down), canvas[1])
    return View(((tile, tile),)), View((fitted,), canvas, tile)


def frames_as_images(items: Sequence[Item]) -> list[tuple[Plan, np.ndarray]]:
    """Return the tiles of each image, and of each frame of each video."""
    return [(plan, tiles) for plan, data in items for tiles in np.split(data, max(len(plan.frame_indices), 1))]


class LlavaNext(Family, frozen=True, kw_only=True, tag="llava_next"):
    title = "LLaVA-NeXT"
    model_types = ("llava_next",)

    tile: int
    patch_size: int
    canvases: tuple[Size, ...]
    class_tokens: int  # that the overview keeps
    image_token_id: int

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        image, config = checkpoint.processor_settings("image_processor"), checkpoint.config
        vision, size = config.get("vision_config", {}), image.get("crop_size") or image["size"]
        has_class_token = vision.get("model_type", "clip_vision_model") == "clip_vision_model"
        return cls(
            tile=size.get("height") or size["shortest_edge"],
            patch_size=vision.get("patch_size", 14),
            canvases=tuple(map(tuple, image["image_grid_pinpoints"])),
            class_tokens=has_class_token - (config.get("vision_feature_select_strategy", "default") == "default"),
            normalization=Normalization.from_settings(image, mean=CLIP_MEAN, std=CLIP_STD),
            image_token_id=config.get("image_token_id") or config["image_token_index"],
        )

    def resolve(self, recipe: Recipe) -> Recipe:
        self.refuse(recipe, *sampling.PIXEL_KEYS, because="whose checkpoint fixes its tiles")
        return replace(recipe, video=sampling.with_frame_count(recipe.video, _FRAMES))

    def plan_image(self, size: Size, settings: ImageSettings, scale: float) -> Plan:
        return Plan("image", size, tiled_views(size, self.canvases, self.tile))

    def plan_video(self, timeline: Timeline, settings: VideoSettings, scale: float) -> tuple[Plan, list[SampleWarning]]:
        count, warnings = sampling.frame_count(timeline, settings, scale)
        views = tiled_views(timeline.size(square_pixels=settings.square_pixels), self.canvases, self.tile)
        indices = spread_indices(first=timeline.first, last=timeline.last, count=count)
        return sampling.video_plan(timeline, indices, settings, *views), warnings

    def _frame_tokens(self, plan: Plan) -> int:
        """The model drops the rows or columns of features that hold only padding, and ends each row with a token."""
        (height, width), side = plan.source_size, self.tile // self.patch_size
        rows, columns = (edge // self.tile * side for edge in plan.views[1].canvas or ())
        if width / height > columns / rows:
            rows -= (rows - int(round(height * (columns / width), 7))) // 2 * 2
        else:
            columns -= (columns - int(round(width * (rows / height), 7))) // 2 * 2
        return side**2 + self.class_tokens + rows * (columns + 1)

    def media_tokens(self, plan: Plan) -> int:
        return self._frame_tokens(plan) * max(len(plan.frame_indices), 1)

    def media_token_ids(self) -> dict[str, int]:
        return dict.fromkeys(self.kinds, self.image_token_id)

    def expand(self, plan: Plan, token_text: TokenText) -> list[Expansion]:
        image = Expansion({"type": "image"}, (token_text(self.image_token_id),), None, (self._frame_tokens(plan),))
        return [image] * max(len(plan.frame_indices), 1)

    def media_inputs(self, items: Sequence[Item], output: PixelOutput, *, alone: bool) -> Arrays:
        if not (images := frames_as_images(items)):
            return {}
        pixels = channels_first([tiles for _, tiles in images], self.normalization, output)
        if alone:  # The processor pads every image to as many tiles. The model also takes them flat.
            counts = np.array([len(tiles) for _, tiles in images])
            flat, pixels = pixels, np.zeros((len(images), counts.max(), *pixels.shape[1:]), pixels.dtype)
            pixels[np.arange(counts.max()) < counts[:, None]] = flat
        return {"pixel_values": pixels, "image_sizes": np.array([plan.source_size for plan, _ in images], np.int64)}

    def processor_settings(self) -> dict[str, Any]:
        return {"image_processor.patch_size": self.patch_size, "image_processor.image_grid_pinpoints": self.canvases}
