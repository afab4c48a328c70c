"""NumPy arrays become tensors with no copy, not even on the way out of a DataLoader's worker."""

import ctypes
import math
import os
import sys
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from mmprep.loader.buffers import Buffers

_MADV_POPULATE_WRITE = 23
_LARGE_BYTES = 1 << 16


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
        tensor = torch.from_numpy(np.empty(0, dtype)).set_(_shared_storage(size)).view(shape)
        self._shared[tensor.data_ptr()] = tensor
        return tensor.numpy()

    def as_tensors(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.as_tensors(item) for key, item in value.items()}
        if not isinstance(value, np.ndarray):
            return value
        if value.ctypes.data not in self._shared and value.nbytes >= _LARGE_BYTES and get_worker_info() is not None:
            own = self.allocate(value.shape, value.dtype)  # torch would copy it too, but into /dev/shm.
            own[...], value = value, own
        shared = self._shared.get(value.ctypes.data)
        return torch.from_numpy(value) if shared is None else shared.view(value.shape)


def _shared_storage(size: int) -> torch.UntypedStorage:
    """torch keeps shared tensors in /dev/shm, where Docker allows 64 MB. An anonymous file has no such limit."""
    if sys.platform != "linux":
        return torch.UntypedStorage._new_shared(size)
    with open(os.memfd_create("mmprep-batch"), "r+b", buffering=0) as file:
        file.truncate(size)
        # The storage keeps a descriptor of its own.
        storage = torch.UntypedStorage._new_shared_fd_cpu(file.fileno(), size)  # type: ignore[attr-defined]
    # One call maps every page, in place of a fault for each. An old kernel ignores it.
    ctypes.CDLL(None).madvise(ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(size), _MADV_POPULATE_WRITE)
    return storage
