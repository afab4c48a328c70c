"""Pictures and animations, through Pillow."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import IO

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, UnidentifiedImageError

from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.io.content import open_media
from mmprep.io.limits import MAX_IMAGE_PIXELS, MAX_VIDEO_PIXELS, check_frame_size, check_source_frames
from mmprep.io.retry import describe, is_transient
from mmprep.io.types import MediaFile
from mmprep.media.picture_colours import Conversion, conversion_to_srgb, file_head
from mmprep.media.types import ImageProbe, Plan
from mmprep.media.views import render_views

# Left out: formats that start another program (EPS runs Ghostscript), and those that nobody trains on.
_COMMON_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "PPM")
_RARER_FORMATS = ("WEBP", "TIFF", "AVIF", "HEIF", "JPEG2000", "ICO", "QOI", "TGA", "PCX")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Pillow raises any of these for a file that it cannot decode.
IMAGE_FAULTS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, OverflowError, Image.DecompressionBombError)


@cache
def _rarer_formats() -> list[str]:
    import pillow_heif

    pillow_heif.register_heif_opener(decode_threads=1)
    Image.init()
    return [name for name in _RARER_FORMATS if name in Image.OPEN]


def open_image(stream: IO[bytes]) -> Image.Image:
    try:
        return Image.open(stream, formats=_COMMON_FORMATS)
    except UnidentifiedImageError:
        return Image.open(stream, formats=_rarer_formats())


@contextmanager
def _opened(file: MediaFile | bytes) -> Iterator[Image.Image]:
    Image.MAX_IMAGE_PIXELS = MAX_IMAGE_PIXELS  # Set here, in a worker, it leaves the process that calls a build alone.
    with io.BytesIO(file) if isinstance(file, bytes) else open_media(file) as stream, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            with open_image(stream) as picture:
                check_frame_size(picture.size[::-1], MAX_IMAGE_PIXELS)
                yield picture
        except UnidentifiedImageError as error:
            raise RowError(
                Reason.MEDIA_UNREADABLE, "it is not an image in a known format. Replace the file."
            ) from error
        except Image.DecompressionBombError as error:
            raise RowError(
                Reason.MEDIA_TOO_LARGE, f"it has over {MAX_IMAGE_PIXELS:,} pixels. Scale it down."
            ) from error
        except IMAGE_FAULTS as error:
            if is_transient(error) or isinstance(error, PermissionError | FileNotFoundError):
                raise
            raise RowError(
                Reason.MEDIA_DAMAGED, f"the image is damaged ({describe(error)}). Replace the file."
            ) from error


def orientation_of(picture: Image.Image) -> int:
    """Return the EXIF orientation that is still to be applied."""
    # Pillow turns a TIFF by itself. For a PNG with no EXIF before its pixels, `getexif` would decode them all.
    if picture.format == "TIFF" or (picture.format == "PNG" and "exif" not in picture.info):
        return 1
    try:
        found = picture.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, TypeError):
        return 1
    return found if isinstance(found, int) and found in _UPRIGHT else 1


def _to_rgb(picture: Image.Image, to_srgb: Conversion | None) -> Image.Image:
    if picture.mode.startswith("I") or picture.mode == "F":
        values = np.nan_to_num(np.asarray(picture, np.float32))
        brightest = float(values.max())
        if picture.mode == "F":
            white = 1 if brightest <= 1 else max(255, brightest)
        else:  # A TIFF of 32-bit integers states no range.
            white = (
                255 if (picture.mode, picture.format) == ("I", "TIFF") and brightest <= 255 else max(65535, brightest)
            )
        picture = Image.fromarray(np.rint(values.clip(0, white) * (255 / white)).astype(np.uint8))
    if picture.has_transparency_data:
        picture = picture.convert("RGBA")
        if to_srgb is not None:
            picture = Image.merge("RGBA", (*to_srgb(picture).split(), picture.getchannel("A")))
        return on_white(picture)
    if to_srgb is not None:
        return to_srgb(picture)
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def on_white(picture: Image.Image) -> Image.Image:
    ground = Image.new("RGB", picture.size, "white")
    ground.paste(picture, mask=picture)
    return ground


def probe_image(file: MediaFile) -> ImageProbe:
    with _opened(file) as picture:
        width, height = picture.size
        to_srgb = conversion_to_srgb(picture) is not None
        return ImageProbe((width, height) if orientation_of(picture) >= 5 else (height, width), to_srgb=to_srgb)


def decode_image(file: MediaFile | bytes, plan: Plan) -> np.ndarray:
    """Return the planned pixels of a file, or of a file's content."""
    with _opened(file) as picture:
        return render_image(picture, plan)


def render_image(picture: Image.Image, plan: Plan) -> np.ndarray:
    """Return uint8 [tiles, H, W, 3] of a picture that was just opened: upright, on white, resized."""
    return render_views(_upright_pixels(picture, to_srgb=plan.to_srgb), plan)


def _upright_pixels(picture: Image.Image, *, to_srgb: bool) -> np.ndarray:
    """A JPEG is decoded whole. Shrinking it while decoding, or before it is RGB, falls to 25 dB on text and lines."""
    if (picture.format, picture.mode) == ("JPEG", "RGB") and not to_srgb and orientation_of(picture) == 1:
        # This gives Pillow's pixels without its copies. A file that is at all unusual is left to Pillow.
        with suppress(ValueError):
            return simplejpeg.decode_jpeg(file_head(picture, -1), fastdct=False, fastupsample=False, strict=True)
    return np.asarray(upright_rgb(picture, to_srgb=to_srgb))


def upright_rgb(picture: Image.Image, *, to_srgb: bool) -> Image.Image:
    """Decode a picture that was just opened."""
    conversion = conversion_to_srgb(picture) if to_srgb else None
    orientation = orientation_of(picture)
    picture.load()
    rgb = _to_rgb(picture, conversion)
    return rgb if orientation == 1 else rgb.transpose(_UPRIGHT[orientation])


def animation_times(file: MediaFile) -> tuple[tuple[int, int], np.ndarray]:
    """Return an animation's size, and the seconds at which its frames start and the last one ends."""
    with _opened(file) as picture:
        check_frame_size(picture.size[::-1], MAX_VIDEO_PIXELS)
        check_source_frames(count := getattr(picture, "n_frames", 1))
        durations = [0.0]
        for index in range(count):
            picture.seek(index)
            picture.load()
            durations.append((picture.info.get("duration") or 100) / 1000)  # Browsers show 0 ms as 100.
        return picture.size[::-1], np.cumsum(durations)


def animation_frames(file: MediaFile, wanted: Sequence[int]) -> Iterator[tuple[int, np.ndarray]]:
    with _opened(file) as picture:
        to_srgb = conversion_to_srgb(picture)
        for index in wanted:
            picture.seek(index)
            yield index, np.asarray(_to_rgb(picture, to_srgb))
