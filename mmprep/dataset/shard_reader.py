"""The bytes of a version's shards are read here: mapped from a disk, or fetched from object storage."""

import math
import time
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from mmprep.dataset.catalog import Catalog
from mmprep.dataset.codecs.base import StoredItem
from mmprep.dataset.codecs.registry import CODECS
from mmprep.dataset.download import Download, Wanted, WrongBytesError
from mmprep.dataset.index import Tensor
from mmprep.dataset.remote import RemoteFolder
from mmprep.dataset.shards import DTYPES, TensorInfo, parse_header, shard_fault, type_text
from mmprep.io.objects import ShardRange

MAPPED_SHARDS = 256
_HEADS = 32_768  # Each takes a kilobyte to remember, and a request to fetch again.
_HEAD_BYTES = 1024  # They hold a shard's name, and all of a token shard's header.
_RETRY_SECONDS = (0.1, 0.5, 2)


class PackTokens(NamedTuple):
    """A pack's tokens lie at this place of a shard."""

    shard: str
    start: int
    stop: int
    checksum: str | None


Fetched = Mapping[PackTokens | str, Any]  # a pack's tensors, and a media tensor's bytes by its name in its shard
NOTHING_FETCHED: Fetched = MappingProxyType({})


class ShardReader:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._folder = catalog, catalog.folder
        self._mapped = lru_cache(MAPPED_SHARDS)(self._map)
        self._head = lru_cache(_HEADS)(self._read_head)
        self._token_header = lru_cache(_HEADS)(self._read_token_header)

    def tokens(self, pack: PackTokens, fetched: Fetched = NOTHING_FETCHED) -> dict[str, np.ndarray]:
        """Return each tensor that has a value for each token, such as `input_ids` and `token_flags`."""
        if isinstance(self._folder, RemoteFolder):
            return (fetched if pack in fetched else self.fetch([pack], []))[pack]
        header = self._token_header(pack.shard)
        return _as_tensors(header, [self._read(*span) for span in _wanted_tokens(header, pack).ranges])

    def stored(self, tensor: Tensor, fetched: Fetched = NOTHING_FETCHED) -> StoredItem:
        """Return one of an item's tensors, before it is decoded."""
        if isinstance(self._folder, RemoteFolder):
            data = (fetched if tensor.tensor in fetched else self.fetch([], [tensor]))[tensor.tensor]
        else:
            data = self._read(tensor.shard, tensor.offset, tensor.nbytes)
        dtype, shape = stored_type(tensor)
        return StoredItem(np.frombuffer(data, DTYPES[dtype]).reshape(shape), tensor.frame_ends)

    def fetch(self, packs: Sequence[PackTokens], tensors: Sequence[Tensor]) -> Fetched:
        """Fetch together what `tokens` and `stored` would fetch one by one. A local dataset needs nothing."""
        if not isinstance(self._folder, RemoteFolder):
            return NOTHING_FETCHED
        waits = iter(_RETRY_SECONDS)
        while True:
            try:
                return self._download(Download(self._folder), packs, tensors)
            except WrongBytesError as error:
                if (seconds := next(waits, None)) is None:
                    raise self._catalog.damaged(error.args[0], "does not match its checksums") from None
            self._head.cache_clear()
            self._token_header.cache_clear()
            time.sleep(seconds)

    def _download(self, download: Download, packs: Sequence[PackTokens], tensors: Sequence[Tensor]) -> Fetched:
        shards = {pack.shard for pack in packs}
        headers = {shard: download.pool.submit(self._token_header, shard) for shard in shards}
        try:
            of_tensors = {tensor.tensor: _wanted_tensor(tensor) for tensor in tensors}
            download.start(of_tensors.values())
            of_packs = {pack: _wanted_tokens(headers[pack.shard].result(), pack) for pack in packs}
            download.start(of_packs.values())
            data = download.finish()
        except FileNotFoundError as error:
            raise self._catalog.damaged("/".join(error.filename.split("/")[-2:]), "is missing") from None
        finally:
            download.cancel()
        fetched: dict[PackTokens | str, Any] = {name: data[wanted] for name, wanted in of_tensors.items()}
        for pack, wanted in of_packs.items():
            ends = np.cumsum([span.size for span in wanted.ranges])
            pieces = np.split(np.frombuffer(data[wanted], np.uint8), ends[:-1])
            fetched[pack] = _as_tensors(headers[pack.shard].result(), pieces)
        return fetched

    def _read(self, name: str, offset: int, size: int) -> bytes | pa.Buffer:
        try:
            if self._folder.may_map and not isinstance(self._folder, RemoteFolder):
                return self._mapped(name)[offset : offset + size]
            if offset + size <= len(head := self._head(name)):
                return head[offset : offset + size]
            if len(data := self._folder.read_range(name, offset, size)) == size:
                return data
        except FileNotFoundError:
            raise self._catalog.damaged(name, "is missing") from None
        raise self._catalog.damaged(name, "is truncated")

    def _map(self, name: str) -> pa.Buffer:
        data = self._folder.map(name)
        self._check(name, len(data), bytes(data[:_HEAD_BYTES]))
        return data

    def _read_head(self, name: str) -> bytes:
        size, head = self._folder.head(name, _HEAD_BYTES)
        self._check(name, size, head)
        return head

    def _check(self, name: str, size: int, head: bytes) -> None:
        if fault := shard_fault(name, size=size, head=head, expected=self._catalog.info(name)):
            raise self._damage(name, fault)

    def _damage(self, name: str, fault: str) -> Exception:
        """What came from object storage may be right when it is asked for again."""
        return WrongBytesError(name) if isinstance(self._folder, RemoteFolder) else self._catalog.damaged(name, fault)

    def _read_token_header(self, name: str) -> dict[str, TensorInfo]:
        try:
            header = parse_header(partial(self._read, name))
        except ValueError as error:
            raise self._damage(name, "has a damaged header") from error
        return {title: header[title] for title in sorted(header) if title != "sample_offsets"}


def stored_type(tensor: Tensor) -> tuple[str, tuple[int, ...]]:
    """Return the type and the shape that a shard's header gives a tensor."""
    return CODECS[tensor.encoding].stored_type(tensor.dtype, tuple(tensor.shape), tensor.nbytes)


def _wanted_tokens(header: dict[str, TensorInfo], pack: PackTokens) -> Wanted:
    spans = []
    for tensor in header.values():
        token_bytes = tensor.numpy_dtype.itemsize * math.prod(tensor.shape[1:])
        offset, size = tensor.offset + pack.start * token_bytes, (pack.stop - pack.start) * token_bytes
        spans.append(ShardRange(pack.shard, offset, size))
    return Wanted(tuple(spans), pack.checksum)


def _as_tensors(header: dict[str, TensorInfo], pieces: Sequence[Any]) -> dict[str, np.ndarray]:
    return {
        name: np.frombuffer(data, about.numpy_dtype).reshape(-1, *about.shape[1:])
        for (name, about), data in zip(header.items(), pieces, strict=True)
    }


def _wanted_tensor(tensor: Tensor) -> Wanted:
    span = ShardRange(tensor.shard, tensor.offset, tensor.nbytes)
    return Wanted((span,), tensor.tensor, type_text(*stored_type(tensor)))
