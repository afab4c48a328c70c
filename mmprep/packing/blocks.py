"""A long run of samples is cut into blocks by content-defined chunking. Each block is packed apart from the others.

So a change moves only the cuts near it, and equal rows give equal blocks, whatever a folder held before.
"""

from collections.abc import Callable

import numpy as np

LEAST_SAMPLES = 8192  # Fewer leave too little choice to fill packs with long samples.
LEAST_PACKS = 250  # A block's last pack is half empty on average, which then costs about 0.13% of the fill.
LEAST_PACKS_WITH_POOL = 25  # Where those last packs are pooled and packed again, they cost no fill.

Values = Callable[[slice], np.ndarray]  # of some neighbouring samples


def cut_points(count: int, *, sizes: Values, hashes: Values, least_size: float) -> list[int]:
    """Return where each block starts, and where the last ends.

    A block is at least as long as the two limits ask, and at most twice that. Within that range, the sample with the
    lowest hash begins the next block. Two runs of cuts that start apart soon choose the same sample, and then agree.
    """
    cuts = [0]
    while True:
        start, seen = cuts[-1], LEAST_SAMPLES
        while (ends := np.cumsum(sizes(slice(start, start + seen))))[-1] < least_size and start + seen < count:
            seen *= 2
        least = max(int(np.searchsorted(ends, least_size)) + 1, LEAST_SAMPLES)
        if start + 2 * least > count:
            return [*cuts, count]
        cuts.append(start + least + int(hashes(slice(start + least, start + 2 * least)).argmin()))
