"""SmolVLM2: an image is a grid of tiles and an overview; a video frame is one tile after its time in words."""

import math
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, ClassVar, Literal, Self

import numpy as np
from msgspec.structs import replace

from mmprep.codes import SampleWarning
from mmprep.config.checkpoint import Checkpoint
from mmprep.config.recipe import ImageSettings, Recipe, VideoSettings
from mmprep.errors import UsageError
from mmprep.io.limits import check_sample_frames
from mmprep.media.types import Plan, Size, View, video_metadata
from mmprep.media.video.timeline import Timeline
from mmprep.models import sampling
from mmprep.models.base import Arrays, Expansion, Family, Item, TokenText
from mmprep.models.pixels import Normalization, PixelOutput, channels_first

_MAX_EDGE = 4096
_AROUND, _OVERVIEW, _VIDEO = "<fake_token_around_image>", "<global-img>", "<video>"


def _with_longest_edge(size: Size, edge: int) -> Size:
    """Scale the longer side to `edge`; the shorter one is rounded down, then up to an even number."""
    height, width = size
    ratio = width / height
    shorter = int(edge / ratio) if width >= height else int(edge * ratio)
    shorter = max(1, shorter + shorter % 2)
    return (shorter, edge) if width >= height else (edge, shorter)


class SmolVLM(Family, frozen=True, kw_only=True, tag="smolvlm"):
    title = "SmolVLM2"
    model_types: ClassVar[tuple[str, ...]] = ("smolvlm",)

    tile: int
    tokens_per_tile: int
    longest_edge: int
    splits_images: bool
    filter: Literal["bicubic", "lanczos", "bilinear"]
    video_longest_edge: int
    fps: float
    max_frames: int
    image_token_id: int

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        image = checkpoint.processor_settings("image_processor")
        return cls(
            tile=image.get("max_image_size", {}).get("longest_edge", 364),
            tokens_per_tile=checkpoint.json("processor_config.json").get("image_seq_len", 169),
            longest_edge=min(image.get("size", {}).get("longest_edge", 1456), _MAX_EDGE),
            splits_images=image.get("do_image_splitting", True),
            filter={2: "bilinear", 3: "bicubic"}.get(image.get("resample", 1), "lanczos"),  # type: ignore[arg-type]
            normalization=Normalization.from_settings(image, mean=[0.5] * 3, std=[0.5] * 3),
            image_token_id=checkpoint.config["image_token_id"],
            **cls._video_fields(checkpoint),
        )

    @classmethod
    def _video_fields(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        video = checkpoint.processor_settings("video_processor")
        sampling = video.get("video_sampling", {})
        return {
            "video_longest_edge": min((video.get("size") or sampling["video_size"])["longest_edge"], _MAX_EDGE),
            "fps": sampling.get("fps") or video.get("fps", 1),
            "max_frames": sampling.get("max_frames") or video.get("num_frames", 64),
        }

    def resolve(self, recipe: Recipe) -> Recipe:
        video = sampling.with_frame_defaults(recipe.video, fps=self.fps, min_frames=1, max_frames=self.max_frames)
        return replace(self._with_image_defaults(recipe), video=video)

    def _with_image_defaults(self, recipe: Recipe) -> Recipe:
        because = f"whose tiles are always {self.tile}×{self.tile} (image.max_pixels limits their number)"
        self.refuse(recipe, *(key for key in sampling.PIXEL_KEYS if key != "image.max_pixels"), because=because)
        image = replace(recipe.image, max_pixels=recipe.image.max_pixels or self.longest_edge**2)
        return replace(recipe, image=image)

    def image_edge(self, settings: ImageSettings, scale: float) -> int:
        """Return the checkpoint's longest edge, or the whole tiles that a limit on pixels leaves."""
        pixels = (settings.max_pixels or self.longest_edge**2) * scale
        if pixels == self.longest_edge**2:
            return self.longest_edge
        return min(max(1, int(math.sqrt(pixels)) // self.tile) * self.tile, _MAX_EDGE)

    def plan_image(self, size: Size, settings: ImageSettings, scale: float) -> Plan:
        tile, first = self.tile, _with_longest_edge(size, self.image_edge(settings, scale))
        if not self.splits_images:
            return Plan("image", size, (View((first, (tile, tile))),), self.filter)
        ratio, longer = first[1] / first[0], math.ceil(max(first) / tile) * tile
        if first[1] >= first[0]:
            grid = (max(1, math.ceil(int(longer / ratio) / tile)) * tile, longer)
        else:
            grid = (longer, max(1, math.ceil(int(longer * ratio) / tile)) * tile)
        if grid == (tile, tile):
            return Plan("image", size, (View((first, grid)),), self.filter)
        return Plan("image", size, (View((first, grid), tile=tile), View((first, grid, (tile, tile)))), self.filter)

    def _frame_view(self, size: Size) -> View:
        # The processor goes through a size with `video_longest_edge`. Where that only enlarges, it leaves no trace.
        first, last = _with_longest_edge(size, self.video_longest_edge), (self.tile, self.tile)
        return View((last,) if first[0] >= size[0] and first[1] >= size[1] else (first, last))

    def plan_video(self, timeline: Timeline, settings: VideoSettings, scale: float) -> tuple[Plan, list[SampleWarning]]:
        seconds, most = timeline.duration_seconds, settings.max_frames or self.max_frames
        count, warnings = sampling.frame_count(timeline, settings, scale)
        first, last = timeline.first, timeline.last
        if settings.fps is not None and seconds - 2 > most * settings.fps:  # A long video loses a second at each end.
            inner = first + int(timeline.fps), min(first + int(timeline.frames - timeline.fps), last)
            first, last = inner if inner[0] < inner[1] else (first, last)
        check_sample_frames(count)
        indices = np.unique(np.linspace(first, last, count, dtype=int)).tolist()
        view = self._frame_view(timeline.size(square_pixels=settings.square_pixels))
        plan = sampling.video_plan(timeline, indices, settings, view, filter=self.filter)
        return sampling.timed_from_start(plan, timeline), warnings

    def plan_saved_frames(self, plan: Plan, scale: float) -> Plan:
        plan = sampling.thinned(plan, int(len(plan.frame_indices) * scale))
        return replace(plan, views=(self._frame_view(plan.source_size),), filter=self.filter)

    def media_tokens(self, plan: Plan) -> int:
        return plan.shape[0] * self.tokens_per_tile

    def media_token_ids(self) -> dict[str, int]:
        return dict.fromkeys(self.kinds, self.image_token_id)

    def control_texts(self, token_text: TokenText) -> list[str]:
        places = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
        return [*super().control_texts(token_text), _AROUND, _OVERVIEW, _VIDEO, *places]

    def expand(self, plan: Plan, token_text: TokenText) -> list[Expansion]:
        pad = token_text(self.image_token_id)
        overview = f"{_AROUND}{_OVERVIEW}{pad}{_AROUND}"
        runs = (self.tokens_per_tile,) * plan.shape[0]
        if plan.kind == "video":
            # The checkpoints' templates drop a video part, so it passes through them as text.
            return [Expansion({"type": "text", "text": _VIDEO}, (_VIDEO,), self._video_text(plan, overview), runs)]
        text = overview
        if len(plan.views) > 1:
            rows, columns = (range(1, side // self.tile + 1) for side in plan.views[0].sizes[-1])
            lines = ("".join(f"{_AROUND}<row_{row}_col_{column}>{pad}" for column in columns) for row in rows)
            text = "\n".join(lines) + "\n\n" + overview
        return [Expansion({"type": "image"}, (pad,), text, runs)]

    @staticmethod
    def _video_text(plan: Plan, frame: str) -> str:
        from num2words import num2words

        count, length = num2words(len(plan.frame_indices)), timedelta(seconds=int(plan.duration_seconds + 1e-9))
        metadata = video_metadata(plan)
        times = [index / metadata["fps"] for index in metadata["frames_indices"]]
        frames = (f"\nFrame from {int(time // 60):02d}:{int(time % 60):02d}:{frame}" for time in times)
        opening = f"You are provided the following series of {count} frames from a {length} [H:MM:SS] video.\n"
        return opening + "".join(frames) + "\n\n"

    def media_inputs(self, items: Sequence[Item], output: PixelOutput, *, alone: bool) -> Arrays:
        if not items:
            return {}
        tiles = channels_first([data for _, data in items], self.normalization, output)
        inputs = {"pixel_values": tiles[None]}
        if alone:  # All ones, which the model assumes without it, at 2 MiB a tile.
            inputs["pixel_attention_mask"] = np.ones((1, len(tiles), self.tile, self.tile), np.int64)
        return inputs

    def engine_takes(self, plan: Plan) -> bool:
        return False  # Even a frame of a video is stored as a tile, stretched to a square.

    def processor_settings(self) -> dict[str, Any]:
        return {"image_seq_len": self.tokens_per_tile}

    def processor_arguments(self, plan: Plan) -> dict[str, Any]:
        if plan.kind != "image":
            return {}
        return {"size": {"longest_edge": max(plan.views[0].sizes[0])}, "do_image_splitting": len(plan.views) > 1}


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
