"""An image's file is stripped of all that its pixels do not need: its position, its camera, its thumbnail, its notes.

Only the pieces that are known to be needed stay, so nothing is kept that is not understood. The compressed pixels are
not touched. Pillow would encode them again, which is why the containers are taken apart here.
"""

import io
import re
import struct
import zlib
from collections.abc import Iterator

from PIL import ExifTags, Image

from mmprep.media.image import IMAGE_FAULTS, open_image, orientation_of

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_CHUNKS = {b"IHDR", b"PLTE", b"IDAT", b"IEND", b"tRNS", b"iCCP", b"cICP", b"sRGB", b"gAMA", b"cHRM", b"sBIT"}
_WEBP_CHUNKS = {b"VP8X", b"ICCP", b"ALPH", b"VP8 ", b"VP8L", b"ANIM", b"ANMF"}
_HAS_EXIF, _HAS_XMP = 8, 4  # among the flags of VP8X
_JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")  # The others stand within compressed pixels.
_APP0, _APP1, _APP2, _APP14, _START_OF_SCAN, _END_OF_IMAGE = 0xE0, 0xE1, 0xE2, 0xEE, 0xDA, 0xD9
_EXIF_START = b"Exif\0\0"


def without_metadata(file: bytes) -> bytes | None:
    """Return a JPEG, PNG or WebP with only its pixels, its colours and its orientation. Any other file gives None."""
    try:
        with open_image(io.BytesIO(file)) as picture:
            strip = {"JPEG": _jpeg, "MPO": _jpeg, "PNG": _png, "WEBP": _webp}.get(str(picture.format))
            return None if strip is None else b"".join(strip(file, _exif(orientation_of(picture))))
    except (*IMAGE_FAULTS, struct.error):
        return None


def _exif(orientation: int) -> bytes:
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif.tobytes() if orientation != 1 else b""


def _jpeg(file: bytes, exif: bytes) -> Iterator[bytes]:
    """Whatever follows the image goes too: phones put a second picture there, or a video."""

    def segment(marker: int, data: bytes) -> bytes:
        return struct.pack(">BBH", 0xFF, marker, len(data) + 2) + data

    yield file[:2] + (segment(_APP1, exif) if exif else b"")
    found = _JPEG_MARKER.search(file, 2)
    while found and (marker := found[0][1]) != _END_OF_IMAGE:
        end = found.end() + struct.unpack_from(">H", file, found.end())[0]
        data, following = file[found.end() + 2 : end], _JPEG_MARKER.search(file, end)
        if marker == _START_OF_SCAN:
            yield file[found.start() : following.start() if following else None]
        elif marker < _APP0 or (marker == _APP2 and data.startswith(b"ICC_PROFILE\0")):
            yield segment(marker, data)
        elif marker == _APP0 and data.startswith(b"JFIF\0"):  # This and the next say how the colours are coded.
            yield segment(marker, data[:12] + bytes(2))
        elif marker == _APP14 and data.startswith(b"Adobe"):
            yield segment(marker, data[:12])
        found = following
    yield b"\xff\xd9"


def _png(file: bytes, exif: bytes) -> Iterator[bytes]:
    yield _PNG_SIGNATURE
    start, kind = len(_PNG_SIGNATURE), b""
    while kind != b"IEND":
        size, kind = struct.unpack_from(">I4s", file, start)
        if kind in _PNG_CHUNKS:
            yield file[start : start + size + 12]
        if kind == b"IHDR" and exif:
            chunk = b"eXIf" + exif.removeprefix(_EXIF_START)
            yield struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        start += size + 12


def _webp(file: bytes, exif: bytes) -> Iterator[bytes]:
    chunks, start, end = [], 12, 8 + struct.unpack_from("<I", file, 4)[0]
    while start < end:
        kind, size = struct.unpack_from("<4sI", file, start)
        chunk = bytearray(file[start : (start := start + 8 + size + size % 2)])
        if kind == b"VP8X":
            chunk[8] = chunk[8] & ~(_HAS_EXIF | _HAS_XMP) | (_HAS_EXIF if exif else 0)
        if kind in _WEBP_CHUNKS:
            chunks.append(bytes(chunk))
    if data := exif.removeprefix(_EXIF_START):
        chunks.append(struct.pack("<4sI", b"EXIF", len(data)) + data + bytes(len(data) % 2))
    yield struct.pack("<4sI4s", b"RIFF", 4 + sum(map(len, chunks)), b"WEBP")
    yield from chunks
