"""Ranges of shards that are wanted together are joined into few requests."""

from bisect import bisect_left
from collections.abc import Iterable
from typing import NamedTuple

_GAP_BYTES = 256 << 10  # Reading this much in vain costs about as much as one more request.
_REQUEST_BYTES = 4 << 20  # Beyond this, several connections are faster than one.


class ShardRange(NamedTuple):
    shard: str
    offset: int
    size: int

    @property
    def end(self) -> int:
        return self.offset + self.size


def joined(spans: Iterable[ShardRange]) -> dict[ShardRange, list[ShardRange]]:
    """Return the ranges to ask for, each with the spans that it holds. The spans must not overlap."""
    from fsspec.utils import merge_offset_ranges

    spans = sorted(spans)
    shards, starts, ends = [span.shard for span in spans], [span.offset for span in spans], [span.end for span in spans]
    merged = merge_offset_ranges(shards, starts, ends, max_gap=_GAP_BYTES, max_block=_REQUEST_BYTES, sort=False)
    return {
        ShardRange(shard, start, end - start): spans[
            bisect_left(spans, (shard, start)) : bisect_left(spans, (shard, end))
        ]
        for shard, start, end in zip(*merged, strict=True)
    }
