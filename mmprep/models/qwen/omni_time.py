"""The Qwen-Omni models order a video's tokens and its sound track's by time, and give them positions in time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmprep.models.batch_formats import Arrangement, StoredTokens, TransformersFormat

_WHOLE_BELOW = 1 << 24  # The bits of any float32 position that is not whole make a larger integer than this.


def chunk_numbers(times: np.ndarray, chunk_length: int) -> np.ndarray:
    """Return each token's chunk of time. No chunk is empty, so after a long gap each token opens one."""
    places = np.arange(len(times))
    return places + np.minimum.accumulate((times // chunk_length).astype(np.int64) - places)


def last_stretch(*keys: np.ndarray) -> slice:
    """Return the tokens at the end that are alike in all of `keys`."""
    unlike = np.flatnonzero(np.any([key != key[-1] for key in keys], axis=0))
    return slice(unlike[-1] + 1 if len(unlike) else 0, None)


def grid_positions(times: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """Return [3, tokens]: the time, the row and the column of each token of an image or a video, from 0."""
    axes = np.meshgrid(times, np.arange(rows), np.arange(columns), indexing="ij")
    return np.stack(axes).reshape(3, -1).astype(np.float32)


def counting(count: int, start: float = 0) -> np.ndarray:
    """Return [3, count]: the positions of text or audio."""
    return np.tile(np.arange(count, dtype=np.float32) + np.float32(start), (3, 1))


def stored_positions(pieces: Sequence[np.ndarray]) -> np.ndarray:
    """Join float32 positions into int32. A whole number stays itself, and any other is kept as its bits."""
    positions = np.concatenate(pieces, axis=1)
    is_whole = (positions % 1 == 0) & (positions < _WHOLE_BELOW)
    return np.where(is_whole, positions.astype(np.int32), positions.view(np.int32))


@dataclass(frozen=True, kw_only=True)
class FloatPositionsFormat(TransformersFormat):
    """This gives the float32 positions that `stored_positions` was given."""

    def token_inputs(self, tokens: StoredTokens, arrangement: Arrangement) -> dict[str, Any]:
        inputs = super().token_inputs(tokens, arrangement)
        if "position_ids" in inputs:
            stored = inputs["position_ids"].astype(np.int32)
            inputs["position_ids"] = np.where(stored < _WHOLE_BELOW, stored.astype(np.float32), stored.view(np.float32))
        return inputs
