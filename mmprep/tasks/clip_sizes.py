"""A clip is resized to the size of its resolution whose ratio is nearest to its own."""

import math
from fractions import Fraction

from mmprep.config.recipe import ClipSettings
from mmprep.errors import UsageError
from mmprep.media.types import Size, View

# NVIDIA Cosmos's sizes, as width and height for 16:9, 4:3 and 1:1.
_COSMOS = {
    "256": ((320, 192), (320, 256), (256, 256)),
    "480": ((768, 432), (640, 480), (480, 480)),
    "480p": ((832, 480), (640, 480), (640, 640)),
    "512": ((640, 384), (640, 512), (512, 512)),
    "720": ((1280, 704), (960, 704), (960, 960)),
    "720p": ((1280, 720), (960, 720), (960, 960)),
    "1024": ((1280, 768), (1280, 1024), (1024, 1024)),
    "1080": ((1920, 1056), (1440, 1056), (1024, 1024)),
}


def _ratio(text: str) -> Fraction:
    width, height = map(Fraction, text.split(":"))
    return 1 / (height / width)  # so that a zero on either side raises


def sizes_by_ratio(settings: ClipSettings) -> dict[Fraction, Size]:
    """Return the resolution's sizes by width / height. A ratio that is not listed upright is the transpose."""
    name = str(settings.resolution)
    if name in settings.table:
        try:
            row = {_ratio(key): size for key, size in settings.table[name].items()}
        except (ValueError, ZeroDivisionError):
            raise UsageError(f'clips.table.{name}: write each ratio and size as in "16:9" = [832, 480].') from None
    elif name in _COSMOS:
        row = dict(zip((Fraction(16, 9), Fraction(4, 3), Fraction(1)), _COSMOS[name], strict=True))
    else:
        raise UsageError(f"clips.resolution is {name!r}. Choose one of: {', '.join([*settings.table, *_COSMOS])}.")
    sizes = {ratio: (height, width) for ratio, (width, height) in row.items()}
    return sizes | {1 / ratio: size for ratio, size in reversed(row.items()) if 1 / ratio not in sizes}


def clip_view(size: Size, settings: ClipSettings) -> View:
    if settings.resolution is None:
        return View((size,))
    sizes, (height, width) = sizes_by_ratio(settings), size
    target = sizes[min(sizes, key=lambda ratio: abs(ratio - Fraction(width, height)))]  # The first wins a tie.
    scale = (max if settings.fit == "crop" else min)(Fraction(target[0], height), Fraction(target[1], width))
    height, width = (max(1, math.floor(side * scale + Fraction(1, 2))) for side in size)
    return View(((height, width),), None if settings.fit == "inside" or (height, width) == target else target)
