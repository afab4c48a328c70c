"""A tokenizer, an image processor and an audio encoder chosen apart, as in Megatron and NeMo training."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from msgspec.structs import replace

from mmprep.codes import SampleWarning
from mmprep.config.checkpoint import Checkpoint
from mmprep.config.recipe import ComposedSettings, ImageSettings, Recipe, VideoSettings
from mmprep.errors import UsageError
from mmprep.media.types import Plan, Size, View
from mmprep.media.video.timeline import Timeline, spread_indices
from mmprep.models import sampling
from mmprep.models.base import Arrays, Expansion, Family, Item, TokenText
from mmprep.models.batch_formats import MegatronFormat
from mmprep.models.llava_next import frames_as_images, tiled_views
from mmprep.models.pixels import CLIP_MEAN, CLIP_STD, Normalization, PixelOutput, channels_first

_WAVLM_LAYERS = ((10, 5), *[(3, 2)] * 4, *[(2, 2)] * 2)  # kernel, stride
_AST_WINDOW_SECONDS, _AST_STRIDE_SECONDS = 0.025, 0.01
_MEGATRON_ALIGN = 64


class Composed(Family, frozen=True, kw_only=True, tag="composed"):
    title = "the composed family"
    model_types = ()
    kinds = ("image", "video", "audio")
    batch_format = MegatronFormat()
    pixel_keys = ("images",)

    settings: ComposedSettings
    sample_rate: int
    filter: Any = "bicubic"

    @classmethod
    def from_recipe(cls, recipe: Recipe, image_checkpoint: Checkpoint | None) -> Self:
        """`image_checkpoint` holds the image processor, where the recipe names one."""
        settings, image = replace(recipe.composed, tokenizer=None), {}
        if image_checkpoint is not None:
            image = image_checkpoint.processor_settings("image_processor")
            settings = _with_processor(settings, image, image_checkpoint.name)
        statistics = {name: value for name in ("image_mean", "image_std") if (value := getattr(settings, name))}
        return cls(
            settings=settings,
            sample_rate=recipe.audio.sample_rate or 16_000,
            filter={1: "lanczos", 2: "bilinear"}.get(image.get("resample", 3), "bicubic"),
            normalization=Normalization.from_settings(image | statistics, mean=CLIP_MEAN, std=CLIP_STD),
        )

    def resolve(self, recipe: Recipe) -> Recipe:
        self.refuse(recipe, *sampling.PIXEL_KEYS, because="which takes its sizes from composed.image_size")
        default = _MEGATRON_ALIGN if recipe.pack.layout == "packed" else 1
        return replace(
            recipe,
            video=sampling.with_frame_count(recipe.video, 8),
            audio=replace(recipe.audio, sample_rate=self.sample_rate),
            pack=replace(recipe.pack, align=recipe.pack.align or min(default, recipe.pack.seq_len)),
        )

    def _views(self, size: Size) -> tuple[View, ...]:
        side = self.settings.image_size
        if self.settings.image_processor == "tiled":
            return tiled_views(
                size, [(rows * side, columns * side) for rows, columns in self.settings.tile_grids], side
            )
        if self.settings.image_processor == "stretched":
            return (View(((side, side),)),)
        edge = self.settings.resize_to or side
        longer = int(edge * max(size) / min(size))
        return (View(((longer, edge) if size[0] > size[1] else (edge, longer),), canvas=(side, side)),)

    def plan_image(self, size: Size, settings: ImageSettings, scale: float) -> Plan:
        return Plan("image", size, self._views(size), self.filter)

    def plan_video(self, timeline: Timeline, settings: VideoSettings, scale: float) -> tuple[Plan, list[SampleWarning]]:
        count, warnings = sampling.frame_count(timeline, settings, scale)
        ends = int(timeline.frames >= count + 2)  # The two ends are left out, if that leaves enough.
        indices = spread_indices(first=timeline.first, last=timeline.last, count=count + 2 * ends)[ends : ends + count]
        views = self._views(timeline.size(square_pixels=settings.square_pixels))
        return sampling.video_plan(timeline, indices, settings, *views, filter=self.filter), warnings

    def audio_window(self) -> int | None:
        settings = self.settings
        if settings.audio_encoder == "ast":
            return round((_AST_WINDOW_SECONDS + (settings.ast_max_length - 1) * _AST_STRIDE_SECONDS) * self.sample_rate)
        return None if settings.audio_fixed_seconds is None else round(settings.audio_fixed_seconds * self.sample_rate)

    def _audio_tokens(self, samples: int) -> int:
        settings = self.settings
        if settings.audio_encoder == "ast":
            across = (settings.ast_mels - settings.ast_patch_size) // settings.ast_frequency_stride + 1
            return across * ((settings.ast_max_length - settings.ast_patch_size) // settings.ast_time_stride + 1) + 2
        samples = self.audio_window() or samples
        if settings.audio_encoder == "wavlm":
            for kernel, stride in _WAVLM_LAYERS:
                samples = (samples - kernel) // stride + 1
            return samples
        # NeMo keeps the spectrogram's last frame, and Whisper's own extractor drops it.
        frames = samples // int(settings.whisper_window_stride * self.sample_rate) + (settings.whisper_frames == "nemo")
        return math.ceil(frames / settings.whisper_downsampling)

    def media_tokens(self, plan: Plan) -> int:
        if plan.kind == "audio":
            return self._audio_tokens(plan.samples)
        settings, frames = self.settings, max(len(plan.frame_indices), 1)
        patches = plan.shape[0] // frames * (settings.image_size // settings.patch_size) ** 2
        return frames * (patches // settings.downsample**2)

    def media_token_ids(self) -> dict[str, int]:
        return {kind: getattr(self.settings, f"{kind}_token_id") for kind in self.kinds}

    def pad_texts(self, token_text: TokenText) -> list[str]:
        return [f"<|mmprep:{kind}|>" for kind in self.kinds]  # The tokenizer need not know the real ids.

    def expand(self, plan: Plan, token_text: TokenText) -> list[Expansion]:
        pad = self.pad_texts(token_text)[self.kinds.index(plan.kind)]
        return [Expansion({"type": "text", "text": pad}, (pad,), None, (self.media_tokens(plan),))]

    def media_inputs(self, items: Sequence[Item], output: PixelOutput, *, alone: bool) -> Arrays:
        images = frames_as_images([item for item in items if item[0].kind != "audio"])
        waveforms, side = [data for plan, data in items if plan.kind == "audio"], self.settings.image_size
        stacks = [np.empty((0, side, side, 3), np.uint8), *(tiles for _, tiles in images)]
        fixed = self.audio_window() if self.settings.audio_encoder != "ast" else None
        audios = np.zeros((len(waveforms), fixed or max(map(len, waveforms), default=0)), np.float32)
        for row, waveform in zip(audios, waveforms, strict=True):
            row[: len(waveform)] = waveform
        return {
            "images": channels_first(stacks, self.normalization, output),
            "num_image_tiles": np.array([len(tiles) for _, tiles in images], np.int32),
            "image_sizes": np.array([plan.source_size for plan, _ in images], np.int64).reshape(-1, 2),
            "audios": audios,
            "audio_lengths": np.array([len(waveform) for waveform in waveforms], np.int64),
        }


def _with_processor(settings: ComposedSettings, image: dict[str, Any], name: str) -> ComposedSettings:
    def side(key: str) -> int | None:
        size = image.get(key)
        if isinstance(size, dict) and size.get("height") != size.get("width"):
            raise UsageError(f"The image processor of {name} is not square, which the composed family needs.")
        return size.get("shortest_edge") or size.get("height") if isinstance(size, dict) else size

    crop = side("crop_size") if image.get("do_center_crop", True) else None
    tile = crop or side("size") or settings.image_size
    if pinpoints := image.get("image_grid_pinpoints"):
        grids = tuple((height // tile, width // tile) for height, width in pinpoints)
        return replace(settings, image_processor="tiled", image_size=tile, tile_grids=grids)
    return replace(settings, image_processor="plain" if crop else "stretched", image_size=tile, resize_to=side("size"))
