"""A picture states its colours by an ICC profile, or by the numbers that a video uses. Here it becomes sRGB."""

import io
import re
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import product

import av
import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngImageFile

from mmprep.media.colours import Colours
from mmprep.media.pyav_version import ANY_TAGS

Conversion = Callable[[Image.Image], Image.Image]  # from an opaque picture of 8 bits to RGB

_MODE_OF_SPACE = {b"RGB ": "RGB", b"GRAY": "L", b"CMYK": "CMYK"}
_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L", "F")
_CICP_IN_PNG = re.compile(rb"\0\0\0\x04cICP(..)", re.DOTALL)
_CICP_IN_PROFILE = re.compile(rb"cicp\0\0\0\0(..)", re.DOTALL)
_SAME_WITHIN = 1.5  # The many profiles of sRGB differ from each other by less, as the RMS of 8-bit values.


def conversion_to_srgb(picture: Image.Image) -> Conversion | None:
    """Return what makes sRGB of a picture that was just opened, or None if it is sRGB or states no colours."""
    profile, colours = picture.info.get("icc_profile"), stated_colours(picture)
    # A profile cannot describe HDR, so one that stands beside it is only for viewers that know no better.
    if colours is not None and colours.need_conversion and (colours.is_hdr or not profile):
        return partial(_from_colours, colours)
    if not isinstance(profile, bytes):
        return None
    return _from_profile(profile, "L" if picture.mode in _GREY_MODES else "CMYK" if picture.mode == "CMYK" else "RGB")


def stated_colours(picture: Image.Image) -> Colours | None:
    """Return the H.273 numbers of a picture that was just opened. Pillow reports them only for HEIF."""
    profile = picture.info.get("icc_profile")
    if isinstance(profile, bytes) and (found := _CICP_IN_PROFILE.search(profile)):
        return Colours(*found[1])
    if nclx := picture.info.get("nclx_profile"):
        return Colours(nclx["color_primaries"], nclx["transfer_characteristics"])
    if isinstance(picture, PngImageFile) and picture.tile:
        found = _CICP_IN_PNG.search(file_head(picture, picture.tile[0].offset))
        return Colours(*found[1]) if found else None
    return _colours_of_avif(file_head(picture, -1)) if picture.format == "AVIF" else None


def file_head(picture: Image.Image, size: int) -> bytes:
    """Return the first bytes of the file of a picture that was just opened, or all of them for -1."""
    stream = picture.fp  # type: ignore[attr-defined]
    place = stream.tell()
    stream.seek(0)
    head: bytes = stream.read(size)
    stream.seek(place)
    return head


def _colours_of_avif(data: bytes) -> Colours | None:
    options = {"codec_whitelist": "none", "protocol_whitelist": "none"}  # Only the header is read.
    try:
        with av.open(io.BytesIO(data), "r", "mov", container_options=options, **ANY_TAGS) as container:
            decoder = container.streams.video[0].codec_context
            return Colours(decoder.color_primaries, decoder.color_trc)
    except (av.InvalidDataError, av.EOFError, av.PatchWelcomeError, IndexError):
        return None


def _from_colours(colours: Colours, picture: Image.Image) -> Image.Image:
    return Image.fromarray(colours.to_srgb(np.asarray(picture.convert("RGB"))))


@lru_cache(maxsize=32)
def _from_profile(profile: bytes, mode: str) -> Conversion | None:
    """Like a viewer, this passes over a profile that is damaged, or is for other channels than the picture has."""
    from PIL import ImageCms

    if _MODE_OF_SPACE.get(profile[16:20]) != mode:
        return None
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None

    def convert(picture: Image.Image) -> Image.Image:
        return transform.apply(picture if picture.mode == mode else picture.convert(mode))

    lattice = np.array([list(product(range(0, 256, 17), repeat=3))], np.uint8)
    chart = Image.fromarray(lattice).convert(mode)
    change = np.asarray(convert(chart), np.float32) - np.asarray(chart.convert("RGB"))
    return None if np.sqrt(np.mean(change**2)) <= _SAME_WITHIN else convert
