"""The decode stage says where each request's media is stored. An item has a key, and a size that can be expected."""

from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import msgspec
import numpy as np
import pyarrow as pa

from mmprep.common.arrays import KEY_DTYPE, distinct, offsets_of, ranges, windows
from mmprep.common.hashing import key_of
from mmprep.dataset.codecs.registry import CODECS, encoding_for
from mmprep.io.types import SourceKind
from mmprep.media.types import Plan, Probe, VideoProbe, decode_plan, decode_probe
from mmprep.pipeline.work.context import ALGORITHMS
from mmprep.pipeline.work.fragments import FragmentedTable
from mmprep.pipeline.work.plans import Files, Plans

_WINDOW = 20_000


@dataclass(frozen=True)
class Items:
    """Equal requests share one item. A result of the media cache gives its shard, or why it cannot be decoded."""

    item_of_request: np.ndarray
    result_of_item: np.ndarray  # -1 after a transient failure, of which no result is kept
    results: FragmentedTable

    def results_of(self, requests: np.ndarray) -> pa.Table:
        """Return the results of requests that were decoded."""
        return self.results.take(self.result_of_item[self.item_of_request[requests]])

    @property
    def _used_results(self) -> np.ndarray:
        return self.result_of_item[self.result_of_item >= 0]

    @property
    def result_files(self) -> list[str]:
        """These work files hold the results in use, and so tell which shards the items lie in."""
        return sorted(self.results.names_holding(self._used_results))

    @property
    def stored_bytes(self) -> int:
        return int(self.results.column("nbytes")[self._used_results].sum())


def item_key(algorithm: int, content_ids: list[bytes], probe: Probe, plan: Plan, plan_json: bytes, store: str) -> bytes:
    """Return the key of everything that decides a stored item."""
    backend = probe.backend if isinstance(probe, VideoProbe) else None
    return key_of(algorithm, content_ids, plan_json, encoding_for(store, plan), backend)


def raw_keys(files: Files, plans: Plans, requests: np.ndarray) -> np.ndarray:
    """Return the keys that these requests would have in the raw store."""
    keys = np.empty(len(requests), KEY_DTYPE)
    first_refs, counts = plans.first_refs_of(requests), plans.requests.column("ref_count")[requests]
    for window in windows(len(requests), _WINDOW):
        named_files = files.file_of_ref[ranges(first_refs[window], counts[window])]
        contents, probes = files.table.take(named_files, ["content", "probe"]).to_pydict().values()
        texts = plans.requests.take(requests[window], ["plan"])["plan"].to_pylist()
        made = []
        for text, (start, end) in zip(texts, pairwise(offsets_of(counts[window]).tolist()), strict=True):
            probe, plan = decode_probe(probes[start]), decode_plan(text)
            made.append(item_key(ALGORITHMS["decode"], contents[start:end], probe, plan, text.encode(), "raw"))
        keys[window] = np.frombuffer(b"".join(made), KEY_DTYPE)
    return keys


class _FileHead(msgspec.Struct, array_like=True, gc=False):
    """These are the first fields of a `MediaFile`. They are much quicker to decode than the whole."""

    kind: SourceKind
    location: msgspec.Raw
    size: int


_decode_file_head = msgspec.msgpack.Decoder(_FileHead).decode


def _file_heads(files: Files, numbers: np.ndarray) -> list[_FileHead]:
    return list(map(_decode_file_head, files.table.take(numbers, ["file"])["file"].to_pylist()))


def expected_media_bytes(files: Files, plans: Plans, requests: np.ndarray, store: str) -> np.ndarray:
    """Return the size that each request is expected to take under `store`, which need not be the build's."""
    sizes = np.empty(len(requests), np.int64)
    first_files = files.file_of_ref[plans.first_refs_of(requests)]
    for window in windows(len(requests), _WINDOW):
        image_sizes: list[int | None] = [None] * len(first_files[window])
        if CODECS[store].keeps_files:
            heads = _file_heads(files, first_files[window])
            image_sizes = [head.size if head.kind == "image" else None for head in heads]

        @cache
        def expected(plan_json: str, image_size: int | None) -> int:
            plan = decode_plan(plan_json)
            return CODECS[encoding_for(store, plan)].expected_bytes(plan, image_size)

        texts = plans.requests.take(requests[window], ["plan"])["plan"].to_pylist()
        sizes[window] = list(map(expected, texts, image_sizes))
    return sizes


def source_bytes(files: Files) -> int:
    """Return the size of the usable media files. Copies of one file count once."""
    usable = np.flatnonzero(~files.table.is_set("reason"))
    numbers = usable[distinct(files.table.column("content")[usable])[0]]
    return sum(head.size for window in windows(len(numbers), _WINDOW) for head in _file_heads(files, numbers[window]))
