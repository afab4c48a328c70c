"""An overlong sample is cut where no media is split."""

from collections.abc import Sequence
from typing import Literal


def dropped_range(
    *, length: int, limit: int, side: Literal["left", "right"], media: Sequence[tuple[int, int]], keep_end: int = 0
) -> tuple[int, int]:
    """Return the tokens to drop so that at most `limit` remain. A media span is kept or dropped whole.

    A cut on the right spares the last `keep_end` tokens: a prompt must still end with its generation prompt.
    """
    if side == "left":
        stop = length - limit
        return 0, next((end for start, end in media if start < stop < end), stop)
    first = max(limit - keep_end, 0)
    return next((start for start, end in media if start < first < end), first), length - keep_end
