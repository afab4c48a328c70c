"""Ranges of shards that are wanted together are joined into few requests."""

from collections.abc import Iterable
from typing import NamedTuple

_GAP_BYTES = 256 << 10  # Reading this much in vain costs about as much as one more request.
_REQUEST_BYTES = 4 << 20  # Beyond this, several connections are faster than one.


class Span(NamedTuple):
    shard: str
    offset: int
    size: int

    @property
    def end(self) -> int:
        return self.offset + self.size


def joined(spans: Iterable[Span]) -> dict[Span, list[Span]]:
    """Return the ranges to ask for, each with the spans that it holds. A span is never split."""
    requests: list[tuple[Span, list[Span]]] = []
    for span in sorted(set(spans)):
        if requests:
            last, held = requests[-1]
            size = max(last.end, span.end) - last.offset
            is_near = span.shard == last.shard and span.offset - last.end <= _GAP_BYTES
            if is_near and size <= max(_REQUEST_BYTES, last.size):
                held.append(span)
                requests[-1] = last._replace(size=size), held
                continue
        requests.append((span, [span]))
    return dict(requests)
