"""Qwen2-VL, Qwen2.5-VL, Qwen3-VL and Qwen3.5 take media near its own size, as patches with M-RoPE positions."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
from msgspec.structs import replace

from mmprep.codes import SampleWarning
from mmprep.config.checkpoint import Checkpoint
from mmprep.config.recipe import ChunkSettings, ImageSettings, Recipe, VideoSettings
from mmprep.io.types import Kind
from mmprep.media.types import Plan, Size, View
from mmprep.media.video.timeline import Timeline, spread_indices
from mmprep.models import sampling
from mmprep.models.base import Arrays, BlockShape, Expansion, Family, Item, TokenText
from mmprep.models.batch_formats import FLASH_ATTENTION_KEYS, TransformersFormat
from mmprep.models.pixels import CLIP_MEAN, CLIP_STD, Normalization, PixelOutput, PixelWriter
from mmprep.models.qwen import geometry
from mmprep.models.qwen.geometry import fit_to_grid
from mmprep.models.transformers_versions import TransformersSupport, Unwanted

_IMAGE_TOKENS = 1024
_VIDEO_TOKENS = 4096
_FLOOR_TOKENS = 4
_UNWANTED = (
    Unwanted(keys=("mm_token_type_ids",), before=(5, 3)),  # The model does not know it, so `generate` raises.
    # These reach the vision tower too, and clash with its own. Flash attention then finds the samples by positions.
    Unwanted(keys=FLASH_ATTENTION_KEYS, since=(5, 9), before=(5, 19)),
)


class Qwen2VL(Family, frozen=True, kw_only=True, tag="qwen2_vl"):
    title = "Qwen2-VL"
    model_types: ClassVar[tuple[str, ...]] = ("qwen2_vl",)
    position_rows = 3
    box_tokens = ("<|object_ref_start|>", "<|object_ref_end|>", "<|box_start|>", "<|box_end|>")
    pixel_keys = ("pixel_values", "pixel_values_videos")
    batch_format = TransformersFormat(with_token_types=True)
    transformers_support = TransformersSupport(unwanted=_UNWANTED)

    patch_size: int
    merge_size: int
    temporal_patch_size: int
    min_pixels: int
    max_pixels: int
    video_normalization: Normalization
    image_token_id: int
    video_token_id: int
    vision_start_token_id: int
    vision_end_token_id: int
    focus_size: int = 1  # Grids divide by it,
    focus_steps: int = 1  # and time steps by this.

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, **more: Any) -> Self:
        image, video = (checkpoint.processor_settings(f"{kind}_processor") for kind in ("image", "video"))
        size = image.get("size", {})
        config = cls._model_config(checkpoint)
        names = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
        return cls(
            patch_size=image.get("patch_size", 14),
            merge_size=image.get("merge_size", 2),
            temporal_patch_size=image.get("temporal_patch_size", 2),
            min_pixels=image.get("min_pixels") or size.get("shortest_edge") or size.get("min_pixels") or 3136,
            max_pixels=image.get("max_pixels") or size.get("longest_edge") or size.get("max_pixels") or 1003520,
            normalization=Normalization.from_settings(image, mean=CLIP_MEAN, std=CLIP_STD),
            video_normalization=Normalization.from_settings(video, mean=CLIP_MEAN, std=CLIP_STD),
            **{name: config[name] for name in names},
            **more,
        )

    @classmethod
    def _model_config(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        return checkpoint.config.get("text_config", {}) | checkpoint.config

    @property
    def unit(self) -> int:
        """The side of one token, in pixels."""
        return self.patch_size * self.merge_size

    def with_chunks(self, chunks: ChunkSettings) -> Self:
        return replace(self, focus_size=chunks.focus_size, focus_steps=chunks.focus_size if chunks.pool_time else 1)

    @property
    def _frame_multiple(self) -> int:
        return self.temporal_patch_size * self.focus_steps

    def _fit(self, size: Size, least: float, most: float) -> Size:
        return fit_to_grid(size, unit=self.unit * self.focus_size, min_pixels=least, max_pixels=most)

    def resolve(self, recipe: Recipe) -> Recipe:
        cell = self.unit**2
        image = sampling.with_pixel_defaults(
            recipe.image, min_pixels=self.min_pixels, max_pixels=min(self.max_pixels, _IMAGE_TOKENS * cell)
        )
        video = sampling.with_frame_defaults(recipe.video, fps=2.0, min_frames=4, max_frames=128)
        least = video.min_pixels or min(_FLOOR_TOKENS * cell, video.max_pixels or _FLOOR_TOKENS * cell)
        video = replace(video, min_pixels=least, total_pixels=video.total_pixels or _VIDEO_TOKENS * cell)
        return replace(recipe, image=image, video=video)

    def _shrunk(self, source: Size, size: Size, scale: float) -> Size:
        if scale == 1:
            return size
        area = size[0] * size[1]
        most = max(area * scale, min(area, _FLOOR_TOKENS * self.unit**2))
        return self._fit(source, 0, most)

    def plan_image(self, size: Size, settings: ImageSettings, scale: float) -> Plan:
        least, most = settings.min_pixels or self.min_pixels, settings.max_pixels or self.max_pixels
        fitted = self._fit(size, least, most)
        return Plan("image", size, (View((self._shrunk(size, fitted, scale),)),))

    def _frames_and_size(self, source: Size, count: int, settings: VideoSettings, scale: float) -> tuple[int, Size]:
        pair = self.temporal_patch_size
        least, most = geometry.frame_pixel_limits(count=count, settings=settings, step=pair, cell=self.unit**2)
        return self._scaled(source, self._fit(source, least, most), count, scale)

    def _scaled(self, source: Size, full: Size, count: int, scale: float) -> tuple[int, Size]:
        """Shrink the frames to `scale`, and where they can get no smaller, take fewer."""
        step, size = self._frame_multiple, self._shrunk(source, full, scale)
        if size[0] * size[1] > full[0] * full[1] * scale:
            count = max(step, int(count * scale * full[0] * full[1] / (size[0] * size[1])) // step * step)
        return count, size

    def plan_video(self, timeline: Timeline, settings: VideoSettings, scale: float) -> tuple[Plan, list[SampleWarning]]:
        count, asked = geometry.frame_count(
            frames=timeline.frames, fps=timeline.fps, settings=settings, step=self._frame_multiple
        )
        warnings = sampling.frame_count_warnings(asked=asked, taken=count, timeline=timeline, settings=settings)
        count, size = self._frames_and_size(timeline.size(square_pixels=settings.square_pixels), count, settings, scale)
        indices = spread_indices(first=timeline.first, last=timeline.last, count=count)
        return sampling.video_plan(timeline, indices, settings, View((size,))), warnings

    def plan_frame_list(
        self, timeline: Timeline, settings: VideoSettings, scale: float
    ) -> tuple[Plan, list[SampleWarning]]:
        """The reference resizes frame files twice, the first time to twice the unit, and that can change the grid."""
        step, coarse = self._frame_multiple, self.unit * self.merge_size
        first = fit_to_grid(
            timeline.probe.size,
            unit=coarse,
            min_pixels=settings.min_pixels or 0,
            max_pixels=settings.max_pixels or 16384 * coarse**2,
        )
        wanted = settings.num_frames or timeline.frames
        count, size = self._frames_and_size(first, math.ceil(wanted / step) * step, settings, scale)
        indices = spread_indices(first=timeline.first, last=timeline.last, count=min(count, timeline.frames))
        plan = sampling.video_plan(timeline, indices, settings, View((first, size) if first != size else (size,)))
        repeats = range(1, count - len(indices) + 1)
        return replace(
            plan,
            frame_indices=(*indices, *(indices[-1] for _ in repeats)),
            timestamps_seconds=(*plan.timestamps_seconds, *((indices[-1] + n) / timeline.fps for n in repeats)),
            source_frames=plan.source_frames + len(repeats),
        ), []

    def plan_saved_frames(self, plan: Plan, scale: float) -> Plan:
        source = plan.source_size
        count, size = self._scaled(source, self._fit(source, 0, math.inf), len(plan.frame_indices), scale)
        plan = sampling.thinned(plan, count)
        repeats = -len(plan.frame_indices) % self._frame_multiple if self.focus_steps > 1 else 0
        return replace(
            plan,
            views=(View((size,)),),
            frame_indices=plan.frame_indices + plan.frame_indices[-1:] * repeats,
            timestamps_seconds=plan.timestamps_seconds + plan.timestamps_seconds[-1:] * repeats,
        )

    def grid(self, plan: Plan) -> tuple[int, int, int]:
        """Return time steps, rows and columns, in patches."""
        frames, height, width, _ = plan.shape
        return math.ceil(frames / self.temporal_patch_size), height // self.patch_size, width // self.patch_size

    def media_tokens(self, plan: Plan) -> int:
        return math.prod(self.grid(plan)) // self.merge_size**2

    def media_token_ids(self) -> dict[str, int]:
        return {"image": self.image_token_id, "video": self.video_token_id}

    def control_texts(self, token_text: TokenText) -> list[str]:
        wrappers = [token_text(self.vision_start_token_id), token_text(self.vision_end_token_id), "<|vision_pad|>"]
        return super().control_texts(token_text) + wrappers

    def _markers(self, plan: Plan, token_text: TokenText) -> tuple[str, str]:
        pad = token_text(self.image_token_id if plan.kind == "image" else self.video_token_id)
        return token_text(self.vision_start_token_id) + pad + token_text(self.vision_end_token_id), pad

    def expand(self, plan: Plan, token_text: TokenText) -> list[Expansion]:
        markers = self._markers(plan, token_text)
        return [Expansion({"type": plan.kind}, markers, None, (self.media_tokens(plan),))]

    def _run_times(self, plan: Plan) -> np.ndarray:
        """Return the time position of each step of one run of media tokens, from 0."""
        return np.arange(self.grid(plan)[0])

    def run_grid(self, plan: Plan) -> tuple[int, int, int]:
        _, rows, columns = self.grid(plan)
        return len(self._run_times(plan)), rows, columns

    def block_shape(self) -> BlockShape:
        return BlockShape(self.merge_size, self.focus_size, self.focus_steps)

    def positions(self, length: int, runs: Sequence[tuple[int, Plan]]) -> np.ndarray:
        result = np.empty((3, length), np.int32)
        done = position = 0
        for start, plan in runs:
            result[:, done:start] = np.arange(position, position + start - done)
            position += start - done
            times = self._run_times(plan)
            rows, columns = (side // self.merge_size for side in self.grid(plan)[1:])
            done = start + len(times) * rows * columns
            block = result[:, start:done].reshape(3, len(times), rows, columns)
            block[0] = position + times[:, None, None]
            block[1] = position + np.arange(rows)[:, None]
            block[2] = position + np.arange(columns)
            position += max(int(times[-1]) + 1, rows, columns)
        result[:, done:] = np.arange(position, position + length - done)
        return result

    def encoder_of(self, kind: Kind) -> Kind:
        return kind

    def normalization_of(self, key: str) -> Normalization:
        return self.video_normalization if key == "pixel_values_videos" else super().normalization_of(key)

    def media_inputs(self, items: Sequence[Item], output: PixelOutput, *, alone: bool) -> Arrays:
        inputs = {}
        for kind, name in zip(("image", "video"), self.pixel_keys, strict=True):
            if chosen := [item for item in items if item[0].kind == kind]:
                grids = np.array([self.grid(plan) for plan, _ in chosen], np.int64)
                width = 3 * self.temporal_patch_size * self.patch_size**2
                writer = PixelWriter((int(grids.prod(axis=1).sum()), width), self.normalization_of(name), output)
                for _, frames in chosen:
                    self._write_patches(frames, writer)
                inputs[name], inputs[f"{kind}_grid_thw"] = writer.output, grids
        return inputs

    def _write_patches(self, frames: np.ndarray, writer: PixelWriter) -> None:
        step, merge, patch = self.temporal_patch_size, self.merge_size, self.patch_size
        count, height, width, _ = frames.shape
        rows, columns = height // self.unit, width // self.unit
        # Once the channels are apart, a patch's row of pixels is contiguous and can move as one element.
        line = np.dtype((np.void, patch))
        planes = np.empty((3, step, height, width), np.uint8)
        lines = planes.view(line).reshape(3, step, rows, merge, patch, columns, merge).transpose(2, 5, 3, 6, 0, 1, 4)
        for start in range(0, count, step):
            for offset in range(step):  # The last frame repeats to fill its step.
                planes[:, offset] = frames[min(start + offset, count - 1)].transpose(2, 0, 1)
            for row in lines:
                writer.write(np.ascontiguousarray(row).view(np.uint8).reshape(columns * merge**2, 3, -1))

    def processor_settings(self) -> dict[str, Any]:
        return {
            "image_processor.patch_size": self.patch_size,
            "image_processor.merge_size": self.merge_size,
            "video_processor.temporal_patch_size": self.temporal_patch_size,
        }


class Qwen25VL(Qwen2VL, frozen=True, kw_only=True, tag="qwen2_5_vl"):
    title = "Qwen2.5-VL"
    model_types = ("qwen2_5_vl",)
    boxes_in_pixels = True

    tokens_per_second: float

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, **more: Any) -> Self:
        rate = checkpoint.config.get("vision_config", {}).get("tokens_per_second", 4)
        return super().from_checkpoint(checkpoint, tokens_per_second=rate)

    def _seconds_per_step(self, plan: Plan) -> np.float32:
        return np.float32(self.temporal_patch_size / plan.achieved_fps)

    def _run_times(self, plan: Plan) -> np.ndarray:
        if plan.kind == "image":
            return super()._run_times(plan)
        interval = np.float32(self.tokens_per_second) * self._seconds_per_step(plan)  # The model works in float32.
        return (np.arange(self.grid(plan)[0], dtype=np.float32) * interval).astype(np.int64)

    def media_inputs(self, items: Sequence[Item], output: PixelOutput, *, alone: bool) -> Arrays:
        inputs = super().media_inputs(items, output, alone=alone)
        if seconds := [self._seconds_per_step(plan) for plan, _ in items if plan.kind == "video"]:
            inputs["second_per_grid_ts"] = np.array(seconds)
        return inputs


class Qwen3VL(Qwen2VL, frozen=True, kw_only=True, tag="qwen3_vl"):
    """Each time step of a video is a run of its own, after its time in words."""

    title = "Qwen3-VL"
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_vl", "qwen3_vl_moe")

    def expand(self, plan: Plan, token_text: TokenText) -> list[Expansion]:
        if plan.kind == "image":
            return super().expand(plan, token_text)
        markers, times, step = self._markers(plan, token_text), plan.timestamps_seconds, self.temporal_patch_size
        middles = [(times[at] + times[min(at + step, len(times)) - 1]) / 2 for at in range(0, len(times), step)]
        text = "".join(f"<{seconds:.1f} seconds>{markers[0]}" for seconds in middles)
        return [Expansion({"type": "video"}, markers, text, (self.media_tokens(plan) // len(middles),) * len(middles))]

    def _run_times(self, plan: Plan) -> np.ndarray:
        return np.zeros(1, np.int64)


class Qwen35(Qwen3VL, frozen=True, kw_only=True, tag="qwen3_5"):
    """Its linear attention carries state from one packed sample to the next, so it is padded by default.

    Packed, it also gets `seq_idx`: the model then either has the kernels that honour it, or raises.
    """

    title = "Qwen3.5"
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_5", "qwen3_5_moe")
    default_layout = "padded"
    batch_format = TransformersFormat(with_token_types=True, with_seq_idx=True)
    transformers_support = TransformersSupport(model_since=(5, 2), packs_since=(5, 20), unwanted=_UNWANTED)


class Qwen4(Qwen35, frozen=True, kw_only=True, tag="qwen4"):
    """It has Qwen3.5's processor, positions and linear attention. Its indexed attention finds packed samples by
    `cu_seq_lens_q` alone, and its n-gram embedding by `seq_idx`.
    """

    title = "Qwen4"
    model_types = ("qwen4", "qwen4_moe", "qwen4_exp")
    transformers_support = TransformersSupport(model_since=(5, 19), packs_since=(5, 27))
