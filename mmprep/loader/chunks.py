"""What `PackedDataset.chunks` returns."""

from dataclasses import dataclass
from typing import Any

import torch

from mmprep.models.base import BlockShape
from mmprep.packing.chunks import ChunkPlan, blocks, focus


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
