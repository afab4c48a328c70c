"""A batch's arrays are allocated in buffers that are used again, and become tensors without a copy."""

import ctypes
import math
import mmap
import os
import sys
import weakref
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

LEAST_BYTES = 32 << 20  # The C library reuses smaller blocks by itself.
_SPARES = 2  # A batch may have one array for images, and one for videos.
# One call maps every page. They are small ones: a huge page must often be compacted first, or fetched from a host.
_FLAGS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_POPULATE", 0)


class Buffers:
    """New memory costs about as much as filling it with pixels, since the kernel must map and clear it."""

    def __init__(self) -> None:
        self._spares: deque[mmap.mmap] = deque(maxlen=_SPARES)

    def take(self, size: int) -> np.ndarray:
        """Return uint8 [size], of any content. It is given out again only once every view of it is gone."""
        if size < LEAST_BYTES:
            return np.empty(size, np.uint8)
        memory = self._memory_for(size)
        array = np.frombuffer(memory, np.uint8, size)
        weakref.finalize(array, self._spares.append, memory).atexit = False
        return array

    def _memory_for(self, size: int) -> mmap.mmap:
        """Spares that are too small are dropped, so the memory that goes round soon fits every batch."""
        with suppress(IndexError):
            while True:
                if len(spare := self._spares.popleft()) >= size:
                    return spare
        try:
            return mmap.mmap(-1, size, flags=_FLAGS)
        except OSError as error:
            raise MemoryError(f"{size:,} bytes cannot be allocated for a batch") from error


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
