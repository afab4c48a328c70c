"""A micro-batch."""

from typing import Any

import torch


class Batch(dict[str, Any]):
    """A model's keyword arguments. Not all of them are tensors."""

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> "Batch":
        """Return the batch with its tensors on `device`."""
        return Batch(
            (key, value.to(device, non_blocking=non_blocking) if isinstance(value, torch.Tensor) else value)
            for key, value in self.items()
        )
