"""A long run of samples is cut into blocks by content-defined chunking. Each block is packed apart from the others.

So a change moves only the cuts near it, and equal rows give equal blocks, whatever a folder held before.
"""

import numpy as np

LEAST_SAMPLES = 8192  # Fewer leave too little choice to fill packs with long samples.
LEAST_PACKS = 250  # A block's last pack is half empty on average, which then costs about 0.13% of the fill.


def cut_points(sizes: np.ndarray, hashes: np.ndarray, pack_size: float) -> list[int]:
    """Return where each block starts, and where the last ends.

    A block is at least as long as the two limits ask, and at most twice that. Within that range, the sample with the
    lowest hash begins the next block. Two runs of cuts that start apart soon choose the same sample, and then agree.
    """
    ends, cuts = np.cumsum(sizes), [0]
    while True:
        start = cuts[-1]
        enough = int(np.searchsorted(ends, ends[start] - sizes[start] + ends.dtype.type(LEAST_PACKS * pack_size)))
        least = max(enough + 1 - start, LEAST_SAMPLES)
        if start + 2 * least > len(sizes):
            return [*cuts, len(sizes)]
        cuts.append(start + least + int(hashes[start + least : start + 2 * least].argmin()))
