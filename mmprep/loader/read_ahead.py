"""While one pack of a remote dataset is used, the next ones are fetched.

Each pack number that a sampler yields carries the numbers that follow. They are only a hint: a wrong one wastes
requests, and never changes a batch.
"""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from torch.utils.data import get_worker_info

from mmprep.dataset.shard_reader import Fetched
from mmprep.errors import DatasetError
from mmprep.loader.drawn import Drawn

_PACKS = 2  # how far each process reads ahead in a dataset
_MAX_BYTES = 128 << 20  # of one pack
FOLLOWING = 32 * _PACKS  # enough for 32 workers


def _next_in_this_process(pack: int) -> list[int]:
    """A DataLoader assigns packs to its workers in turn."""
    workers = 1 if (worker := get_worker_info()) is None else worker.num_workers
    following = pack.following[workers - 1 :: workers] if isinstance(pack, Drawn) else ()
    return [each for each in following if each >= 0][:_PACKS]


class ReadAhead:
    """This holds the packs that one process has begun to fetch before they were asked for."""

    def __init__(self, fetch: Callable[[int], Fetched], stored_bytes: Callable[[int], int]) -> None:
        self._fetch, self._stored_bytes = fetch, stored_bytes
        self._start_anew()

    def _start_anew(self) -> None:
        self._process, self._threads = os.getpid(), ThreadPoolExecutor(_PACKS, "mmprep-read-ahead")
        self._begun: dict[int, Future[Fetched | None]] = {}

    def take(self, pack: int) -> Fetched:
        """Return a pack's bytes, and begin to fetch the packs that follow it."""
        if self._process != os.getpid():  # After a fork, no thread is left to finish what was begun.
            self._start_anew()
        fetched = None
        if (begun := self._begun.pop(pack, None)) is not None:
            with suppress(OSError, DatasetError):  # The fault may have passed since. If not, it is raised below.
                fetched = begun.result()
        fetched = self._fetch(pack) if fetched is None else fetched
        self._begin(_next_in_this_process(pack))
        return fetched

    def _begin(self, packs: list[int]) -> None:
        earlier = dict(self._begun)
        self._begun = {
            pack: earlier.pop(pack) if pack in earlier else self._threads.submit(self._fetch_if_small, pack)
            for pack in dict.fromkeys(packs)
        }
        for unwanted in earlier.values():
            unwanted.cancel()

    def _fetch_if_small(self, pack: int) -> Fetched | None:
        """Its size is in its part of the index, which is fetched in the background too."""
        with suppress(IndexError):  # The sampler may be another dataset's.
            if self._stored_bytes(pack) <= _MAX_BYTES:
                return self._fetch(pack)
        return None
