"""This measures how near two arrays of pixels are."""

import math

import numpy as np

MIN_PSNR = 40


def mean_squared_error(ours: np.ndarray, theirs: np.ndarray) -> float:
    """Compare two uint8 arrays of one shape."""
    distances = np.maximum(ours, theirs)
    distances -= np.minimum(ours, theirs)
    values = distances.reshape(-1).astype(np.float32)
    return float(np.einsum("i,i->", values, values)) / len(values)  # `dot` would start BLAS's threads.


def psnr(squared_error: float) -> float:
    """Return the peak signal-to-noise ratio of a mean squared error."""
    return 10 * math.log10(255**2 / squared_error) if squared_error else math.inf
