"""A model with several rows of rotary positions works them out itself, and needs no weights for that."""

import inspect
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from mmprep.models.processor.tiny_model import tiny_model


@lru_cache(1)
def _rope_index(folder: str) -> Any:
    with torch.device("meta"):
        model = tiny_model(folder)
    return next((each.get_rope_index for each in model.modules() if hasattr(each, "get_rope_index")), None)


def has_rope_index(folder: str) -> bool:
    return _rope_index(folder) is not None


def rope_positions(folder: str, inputs: Mapping[str, Any]) -> np.ndarray:
    """Return the model's own positions [rows, tokens] for the arguments of one sample."""
    rope_index = _rope_index(folder)
    known = inspect.signature(rope_index).parameters
    positions = rope_index(**{key: torch.as_tensor(value) for key, value in inputs.items() if key in known})[0][:, 0]
    if not torch.equal(positions, positions.int().to(positions.dtype)):
        raise ValueError("its positions are not whole numbers")
    return positions.int().numpy()
