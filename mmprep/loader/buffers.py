"""A batch's large arrays take over the memory of those that the caller has let go of."""

import mmap
import weakref
from collections import deque
from contextlib import suppress

import numpy as np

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
