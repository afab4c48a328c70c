"""NumPy arrays become tensors with no copy, not even on the way out of a DataLoader's worker."""

import ctypes
import math
import sys
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from mmprep.runtime.buffers import Buffers

_MADV_POPULATE_WRITE = 23


class TensorAllocator:
    """A worker sends tensors through shared memory, so there the large ones are built in it from the start."""

    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        self._shared: dict[int, torch.Tensor] = {}

    def allocate(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if not size:
            return np.empty(shape, dtype)
        if get_worker_info() is None:
            return self._buffers.take(size).view(dtype).reshape(shape)
        storage = torch.UntypedStorage._new_shared(size)  # as torch's own `default_collate` does
        tensor = torch.from_numpy(np.empty(0, dtype)).set_(storage).view(shape)
        if sys.platform == "linux":  # One call maps every page, in place of a fault for each. An old kernel ignores it.
            ctypes.CDLL(None).madvise(ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(size), _MADV_POPULATE_WRITE)
        self._shared[tensor.data_ptr()] = tensor
        return tensor.numpy()

    def as_tensors(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.as_tensors(item) for key, item in value.items()}
        if not isinstance(value, np.ndarray):
            return value
        shared = self._shared.get(value.ctypes.data)
        return torch.from_numpy(value) if shared is None else shared.view(value.shape)
