"""A micro-batch."""

from typing import Any

import torch


class Batch(dict[str, Any]):
    """A model's keyword arguments. Not all of them are tensors."""

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> "Batch":
        """Return the batch with its tensors on `device`."""

        def moved(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: moved(item) for key, item in value.items()}
            return value.to(device, non_blocking=non_blocking) if isinstance(value, torch.Tensor) else value

        return Batch(moved(self))
