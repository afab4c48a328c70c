"""A near copy is the same picture or video, encoded again or resized.

A perceptual hash finds candidates, and cannot tell two pages of one layout apart, or two clips from one camera. So a
candidate counts only if no small part of its frames differs.
"""

import numpy as np

from mmprep.media.frames import Item, full_frames, plain_frames
from mmprep.media.types import Size

HASH_BYTES = 32
NO_HASH = bytes(HASH_BYTES)  # of audio, and of blank frames
MOST_DIFFERENT_BITS = 64  # of 256. Two unrelated pictures differ in about half.

_HASHED_SIDE, _BANDS = 64, 128
_BLANK_RANGE = 6  # of 255
_MOTION_GAIN = 3

_CELL_PIXELS = 4  # Frames are compared by cells with this side, which evens out a codec's noise.
_LEAST_CELLS, _MOST_CELLS = 32, 256  # along a side
_COMPARED_FRAMES = 16
_BRIGHTNESS_TOLERANCE = {"image": 16, "video": 20}  # of 255, for a cell
_COLOUR_TOLERANCE = 48  # Codecs keep less of colour.
_LEAST_MOTION = 4  # A video must change by this, and by twice what it differs from its copy.
_NOISE_SHARE = 0.2  # The root mean square of the difference may be this share of the picture's own contrast.
_DURATION_SHARE, _DURATION_SECONDS = 0.02, 0.2
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def perceptual_hash(item: Item) -> bytes:
    """Return the pHash of a picture. That of a video is of a picture which stresses what moves in it."""
    if item[0].kind == "audio":
        return NO_HASH
    import imagehash  # It imports SciPy, which most builds do without.
    from PIL import Image

    frames = plain_frames(item)
    first, middle, last = (0, frames.total // 2, frames.total - 1)
    small = {number: _thumbnail(frames.frame(number)) for number in {first, middle, last}}
    picture = small[middle]
    if frames.total > 1:
        picture = picture + _MOTION_GAIN * (np.abs(small[first] - picture) + np.abs(small[last] - picture))
    if max(map(np.ptp, small.values())) <= _BLANK_RANGE:
        return NO_HASH
    gray = Image.fromarray((picture * (255 / picture.max())).astype(np.uint8))
    return np.packbits(imagehash.phash(gray, hash_size=16).hash).tobytes()


def _thumbnail(frame: np.ndarray) -> np.ndarray:
    """Return the mean of a frame's channels, as a small square. NumPy adds up whole rows much faster than Pillow."""
    from PIL import Image

    band = min(max(len(frame) // _BANDS, 1), 256)
    bands = frame[: len(frame) // band * band].reshape(len(frame) // band, band, -1).sum(axis=1, dtype=np.uint16)
    picture = Image.fromarray((bands // band).astype(np.uint8))
    return np.asarray(picture.resize((_HASHED_SIDE,) * 2, Image.Resampling.BILINEAR, reducing_gap=2), np.float32)


def are_copies(one: Item, other: Item) -> bool:
    """Say whether two items show the same. Videos in which nothing moves never do: one camera gives many such."""
    seconds = one[0].duration_seconds, other[0].duration_seconds
    if one[0].kind != other[0].kind or np.ptp(seconds) > _DURATION_SECONDS + _DURATION_SHARE * max(seconds):
        return False
    from mmprep.media.resize import resized

    sides, tolerance = (full_frames(one), full_frames(other)), _BRIGHTNESS_TOLERANCE[one[0].kind]
    cells = _cells([one[0].source_size, other[0].source_size, *(frames.frame(0).shape[:2] for frames in sides)])
    first, motion, most_different = None, 0.0, 0.0
    for share in np.linspace(0, 1, min(_COMPARED_FRAMES, *(frames.total for frames in sides))):
        ours, theirs = (
            resized(frames.frame(round(share * (frames.total - 1))), cells, "bilinear").astype(np.float32)
            for frames in sides
        )
        brightness, difference = ours @ _LUMA, (ours - theirs) @ _LUMA
        most_different = max(most_different, np.abs(difference).max())
        if most_different > tolerance or np.abs(ours - theirs).max() > _COLOUR_TOLERANCE:
            return False
        if np.sqrt(np.mean(difference**2)) > 1 + _NOISE_SHARE * brightness.std():
            return False
        first = brightness if first is None else first
        motion = max(motion, np.abs(brightness - first).max())
    return one[0].kind == "image" or bool(motion > _LEAST_MOTION + 2 * most_different)


def _cells(sizes: list[tuple[int, ...]]) -> Size:
    """Return the rows and columns at which to compare pictures that have been through all these sizes."""
    least = np.min(sizes, axis=0)
    rows, columns = np.minimum(least, np.clip(least // _CELL_PIXELS, _LEAST_CELLS, _MOST_CELLS)).tolist()
    return rows, columns
