"""Marks that are planted in a dataset's inputs, and a search of every byte of a folder that knows nothing of mmprep."""

import io

import numpy as np
from PIL import ExifTags, Image

from tests.support.media import scene

GPS_MARK = b"GPS-MARK-48N-011E"


def holders(folder, mark):
    """Return the files that hold these bytes."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return sorted(str(path.relative_to(folder)) for path in files if mark in path.read_bytes())


def marked_picture(path, seed):
    """Write a picture that Qwen3-VL does not resize, with a line of noise. Return the bytes of that line."""
    pixels = np.array(scene(256, 256, seed))
    pixels[100, :32] = np.random.default_rng(seed).integers(0, 256, (32, 3))
    Image.fromarray(pixels).save(path, "PNG")
    return pixels[100, :32].tobytes()


def token_mark(processor, text):
    """Return a text as the ids that a shard or the cache would hold, in either width."""
    ids = processor.tokenizer.encode(text)[1:-1]
    return [np.array(ids, dtype).tobytes() for dtype in ("<u2", "<i4")]


def phone_photo(form="JPEG", orientation=6, size=(640, 480), **options):
    """Return a file with a position, a note and an orientation, in each of the places where its format has them."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSAreaInformation] = GPS_MARK
    notes = {"exif": exif.tobytes(), "xmp": b"<x:xmpmeta>" + GPS_MARK + b"</x:xmpmeta>", "comment": GPS_MARK}
    scene(*size, 5).save(file := io.BytesIO(), form, **notes | options)
    return file.getvalue()
