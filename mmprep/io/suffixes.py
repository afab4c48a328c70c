"""A file's suffix tells which kind of media it is."""

import re

from mmprep.io.types import Kind

FRAME_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".avif", ".heic")


_SUFFIXES: dict[Kind, str] = {
    "image": "jpg jpeg jfif png webp gif bmp tif tiff avif heic heif jp2 ppm pgm",
    "video": "mp4 m4v mov mkv webm avi mpg mpeg flv wmv 3gp mts m2ts ogv",
    "audio": "wav flac mp3 ogg oga opus m4a aac aif aiff wma sph amr",
}
_KIND_OF_SUFFIX = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
# What a name with no suffix may lack, the likelier first: a video may be a GIF, and audio a video's.
_MAY_LACK = {
    "image": [_SUFFIXES["image"]],
    "video": [_SUFFIXES["video"], "gif"],
    "audio": [_SUFFIXES["audio"], _SUFFIXES["video"]],
}


def kind_by_suffix(name: str) -> Kind | None:
    """Return the kind of media that a path or a URL ends like."""
    name = re.split("[?#]", name, maxsplit=1)[0] if "://" in name else name
    stem, _, suffix = name.rstrip().rpartition(".")
    return _KIND_OF_SUFFIX.get(suffix.lower()) if stem else None


def endings_for(kind: str) -> list[list[str]]:
    """Return the endings to try on a name with no suffix, in groups from the likeliest on."""
    groups = map(str.split, _MAY_LACK.get(kind, []))
    return [[f".{case(suffix)}" for suffix in group for case in (str.lower, str.upper)] for group in groups]
