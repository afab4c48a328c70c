"""Ranges of shards are fetched from object storage here. Nothing is used or cached before it matches its checksum."""

import errno
from collections.abc import Iterable
from concurrent.futures import Future
from typing import NamedTuple

from mmprep.common.hashing import checksum_of_pieces
from mmprep.dataset.remote import RemoteFolder
from mmprep.io import objects
from mmprep.io.objects import ShardRange, joined


class Wanted(NamedTuple):
    """These ranges of one shard, one after another, are a tensor or a pack's tokens."""

    ranges: tuple[ShardRange, ...]
    checksum: str | None  # of `prefix` and the bytes. Tokens that were stored without one are never cached.
    prefix: bytes = b""

    @property
    def size(self) -> int:
        return sum(span.size for span in self.ranges)

    def matches(self, data: bytes) -> bool:
        return len(data) == self.size and self.checksum in (None, checksum_of_pieces([self.prefix, data]))


class WrongBytesError(Exception):
    """What came of a shard is not what the index describes. Its argument is the shard's name."""


class Download:
    """This fetches ranges at the same time: from the cache, or else joined with their neighbours."""

    def __init__(self, folder: RemoteFolder) -> None:
        self._folder, self.pool = folder, objects.request_pool(folder.location)
        self._found: dict[Wanted, bytes] = {}
        self._missing: list[Wanted] = []
        self._requests: list[tuple[ShardRange, list[ShardRange], Future[bytes]]] = []

    def start(self, all_wanted: Iterable[Wanted]) -> None:
        spans: set[ShardRange] = set()
        for wanted in set(all_wanted):
            data = self._folder.cache.read(bytes.fromhex(wanted.checksum), wanted.size) if wanted.checksum else None
            if data is not None and wanted.matches(data):
                self._found[wanted] = data
            else:
                self._missing.append(wanted)
                spans.update(wanted.ranges)
        for request, held in joined(spans).items():
            self._requests.append((request, held, self.pool.submit(self._folder.read_range, *request)))

    def finish(self) -> dict[Wanted, bytes]:
        """Return all that was wanted, or raise `WrongBytesError`. What is right is cached either way."""
        pieces: dict[ShardRange, memoryview] = {}
        while self._requests:
            request, held, answer = self._requests.pop()
            try:
                data = memoryview(answer.result())
            except OSError as error:
                if error.errno != errno.EINVAL:  # So a store answers for a range beyond the end of a truncated shard.
                    raise
                data = memoryview(b"")
            pieces |= {span: data[span.offset - request.offset : span.end - request.offset] for span in held}
        fetched = {wanted: b"".join(pieces[span] for span in wanted.ranges) for wanted in self._missing}
        right = {wanted: data for wanted, data in fetched.items() if wanted.matches(data)}
        self._folder.cache.keep({bytes.fromhex(each.checksum): data for each, data in right.items() if each.checksum})
        if wrong := fetched.keys() - right.keys():
            raise WrongBytesError(wrong.pop().ranges[0].shard)
        return self._found | right

    def cancel(self) -> None:
        """Drop the requests that have not begun."""
        for *_, answer in self._requests:
            answer.cancel()
