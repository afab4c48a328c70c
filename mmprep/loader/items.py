"""These are what a dataset returns beside batches: media items, prompts and chunks."""

from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
import torch

from mmprep.errors import DatasetError
from mmprep.media.types import Plan, video_metadata
from mmprep.models.base import BlockShape
from mmprep.packing.chunks import ChunkPlan, blocks, focus


@dataclass(frozen=True, eq=False)
class MediaItem:
    kind: str  # "image", "video" or "audio"
    data: np.ndarray = field(repr=False)  # uint8 [T, H, W, 3], or float32 [samples]
    frame_indices: list[int] | None = None
    timestamps_seconds: list[float] | None = None
    metadata: dict[str, Any] | None = None  # a video's, as transformers' `VideoMetadata` takes it
    sample_rate: int | None = None

    @classmethod
    def of(cls, plan: Plan, data: np.ndarray) -> "MediaItem":
        data = data if data.flags.writeable and data.flags.owndata else data.copy()
        if plan.kind != "video":
            return cls(plan.kind, data, list(plan.frame_indices) or None, sample_rate=plan.sample_rate or None)
        return cls(plan.kind, data, list(plan.frame_indices), list(plan.timestamps_seconds), video_metadata(plan))


@dataclass(frozen=True)
class TiledMedia:
    """This stands for `multi_modal_data` that no engine takes. It can travel in a batch, and raises when it is read."""

    family_title: str

    def refuse(self, *_: object) -> NoReturn:
        """Raise the error that names the fix."""
        raise DatasetError(
            f"{self.family_title} has no multi_modal_data: its media is stored as tiles, which no rollout engine "
            "takes. Generate with model.generate(**dataset.sample(i)), or give the engine the row's original files, "
            "without mm_processor_kwargs."
        )

    __getitem__ = __iter__ = __len__ = __contains__ = get = keys = values = items = refuse


@dataclass(frozen=True, eq=False)
class Prompt:
    """A prompt for a rollout engine."""

    ground_truth: Any
    raw_prompt_ids: list[int]  # with one placeholder for each media item
    media: list[MediaItem]
    tiled_for: str | None = None  # the family's title, if it stores this media in a form that no engine takes
    _family_kwargs: dict[str, Any] = field(default_factory=dict, repr=False)

    @property
    def multi_modal_data(self) -> dict[str, list[Any]]:
        """Images as [H, W, 3] and videos as (frames, metadata), as vLLM takes them. Tiles raise `DatasetError`."""
        if self.tiled_for is not None:
            TiledMedia(self.tiled_for).refuse()
        found: dict[str, list[Any]] = {}
        for item in self.media:
            if item.kind == "video":
                value: Any = (item.data, {**(item.metadata or {}), "do_sample_frames": False, "video_backend": "pyav"})
            elif item.kind == "audio":
                value = (item.data, item.sample_rate)
            else:
                value = item.data[0] if len(item.data) == 1 else item.data
            found.setdefault(item.kind, []).append(value)
        return found

    @property
    def mm_processor_kwargs(self) -> dict[str, Any]:
        """Without these the engine's processor would resize and sample a second time."""
        return {"do_resize": False, "do_sample_frames": False} | self._family_kwargs


@dataclass(frozen=True, eq=False)
class Chunk:
    """Tokens `start` to `end` of a sample. The rest is None where the chunk has no such media."""

    start: int
    end: int
    image_grid_thws: torch.Tensor | None = None  # [n, 3], in patches
    video_grid_thws: torch.Tensor | None = None
    image_fold_idx: torch.Tensor | None = None  # the chunk's image tokens, from raster order to block order
    video_fold_idx: torch.Tensor | None = None
    image_focus_idx: torch.Tensor | None = None  # one token of each block; None for "mean"
    video_focus_idx: torch.Tensor | None = None

    @classmethod
    def of(cls, plan: ChunkPlan, shape: BlockShape, pool: str) -> "Chunk":
        merge, size = shape.merge_size, shape.focus_size
        fields: dict[str, Any] = {}
        for kind, grids, steps in (
            ("image", plan.image_grids, 1),
            ("video", plan.video_grids, shape.focus_steps),
        ):
            if grids:
                tokens = blocks(
                    [(times, rows // merge, columns // merge) for times, rows, columns in grids], size=size, steps=steps
                )
                chosen = focus(tokens, pool)
                fields[f"{kind}_grid_thws"] = torch.tensor(grids)
                fields[f"{kind}_fold_idx"] = torch.from_numpy(tokens.ravel())
                fields[f"{kind}_focus_idx"] = None if chosen is None else torch.from_numpy(chosen)
        return cls(plan.start, plan.end, **fields)
