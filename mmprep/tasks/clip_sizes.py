"""The recipe decides a clip's size: by a resolution's table of ratios, or by an area."""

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
    """Return how a frame of this size is scaled, and then padded or cropped."""
    (height, width), multiple = size, settings.multiple or 1
    if settings.pixels is not None:
        target = _bucket_size(size, settings.pixels, multiple)
        return _view(_scaled(size, target, covers=True), target)
    if settings.resolution is not None:
        sizes = sizes_by_ratio(settings)
        target = sizes[min(sizes, key=lambda ratio: abs(ratio - Fraction(width, height)))]  # The first wins a tie.
        height, width = _scaled(size, target, covers=settings.fit == "crop")
        if settings.fit != "inside":
            return _view((height, width), target)
    cropped = max(height // multiple, 1) * multiple, max(width // multiple, 1) * multiple
    return _view((height, width), cropped)


def _view(scaled: Size, canvas: Size) -> View:
    return View((scaled,), None if scaled == canvas else canvas)


def _scaled(size: Size, target: Size, *, covers: bool) -> Size:
    scale = (max if covers else min)(Fraction(target[0], size[0]), Fraction(target[1], size[1]))
    height, width = (max(1, math.floor(side * scale + Fraction(1, 2))) for side in size)
    return height, width


def _bucket_size(size: Size, pixels: int, multiple: int) -> Size:
    """Return the size, of at most this area, that is nearest to it in the frame's own ratio.

    For 16:9, 399,360 pixels and a multiple of 16, that is 832×480.
    """

    def near(side: float) -> set[int]:
        return {max(rounded(side / multiple), 1) * multiple for rounded in (math.floor, math.ceil)}

    def misfit(bucket: Size) -> tuple[bool, float, Size]:
        area, cropped = bucket[0] * bucket[1], abs(math.log(bucket[1] / bucket[0] / ratio))
        return area > pixels, 2 * cropped + abs(math.log(area / pixels)), bucket

    ratio = size[1] / size[0]
    heights, widths = near(math.sqrt(pixels / ratio)), near(math.sqrt(pixels * ratio))
    return min(((height, width) for height in heights for width in widths), key=misfit)
