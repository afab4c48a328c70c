"""Splitting a sample into chunks, and the order of its visual tokens when they are pooled in blocks."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from mmprep.codes import Reason
from mmprep.errors import RowError


class Step(NamedTuple):
    """The tokens of an image, or of one time step of a video."""

    start: int
    end: int
    kind: str
    item: int  # which of the sample's media
    rows: int  # in patches
    columns: int


class ChunkPlan(NamedTuple):
    start: int
    end: int
    image_grids: list[list[int]]
    video_grids: list[list[int]]


def _units(steps: Sequence[Step], steps_together: int) -> Iterator[list[Step]]:
    for _, group in groupby(steps, lambda step: step.item):
        own = list(group)
        yield from (own[at : at + steps_together] for at in range(0, len(own), steps_together))


def split_into_chunks(length: int, steps: Sequence[Step], *, max_tokens: int, steps_together: int) -> list[ChunkPlan]:
    """Split greedily. An image stays whole, as do `steps_together` steps of a video with the text between them."""
    units = list(_units(steps, steps_together))
    for unit in units:
        if (size := unit[-1].end - unit[0].start) > max_tokens:
            raise RowError(
                Reason.CHUNK_TOO_SMALL,
                f"a {unit[0].kind} has {size:,} tokens that must stay together, and chunks.max_tokens is "
                f"{max_tokens:,}. Raise that, or lower {unit[0].kind}.max_pixels.",
            )
    chunks, start, taken = [], 0, 0
    while start < length:
        end, inside = min(start + max_tokens, length), []
        while taken < len(units) and units[taken][-1].end <= end:
            inside += units[taken]
            taken += 1
        if taken < len(units):
            end = min(end, units[taken][0].start)
        grids: dict[str, list[list[int]]] = {"image": [], "video": []}
        for _, group in groupby(inside, lambda step: step.item):
            first, *more = group
            grids[first.kind].append([1 + len(more), first.rows, first.columns])
        chunks.append(ChunkPlan(start, end, grids["image"], grids["video"]))
        start = end
    return chunks


def blocks(grids: Sequence[Sequence[int]], *, size: int, steps: int) -> np.ndarray:
    """Return the tokens of `grids`, counted from 0 in raster order, as [blocks, steps, size, size].

    For one 4×4 grid and a size of 2, flattened: 0 1 4 5, 2 3 6 7, 8 9 12 13, 10 11 14 15.
    """
    pieces, first = [], 0
    for times, rows, columns in grids:
        raster = np.arange(first, first := first + times * rows * columns)
        split = raster.reshape(times // steps, steps, rows // size, size, columns // size, size)
        pieces.append(split.transpose(0, 2, 4, 1, 3, 5).reshape(-1, steps, size, size))
    return np.concatenate(pieces)


def focus(tokens: np.ndarray, pool: str) -> np.ndarray | None:
    """Return one token of each block: its first, its middle or its last along each axis."""
    if pool == "mean":
        return None
    offsets = [{"start": 0, "center": side // 2, "end": side - 1}[pool] for side in tokens.shape[1:]]
    return tokens[:, offsets[0], offsets[1], offsets[2]].copy()
