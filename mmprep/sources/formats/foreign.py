"""A file that no input reads is recognised by its first bytes, so that the user is told what it is."""

import os
import re

from mmprep.errors import UsageError
from mmprep.sources.formats.base import OpenManifest
from mmprep.sources.formats.json_text import opening_text

_UNPACK = "Unpack it, and name its folder or the manifest that lists its rows"
_MEDIA_ROOT = "Name the manifest that lists its rows, and give the zip as --media-root"
_DECOMPRESS = "Decompress it, or compress it with gzip instead"
_EXPORT = "Save its rows as JSONL, CSV or Parquet"
_LIST = "Name a manifest whose rows give its path, or its folder, with a .txt file beside each such file"

# The pattern that a file starts with, what the file is, and the fix. The first that matches counts.
_SIGNATURES = (
    (rb"PK\x03\x04.*(\[Content_Types\]\.xml|xl/|docProps/|opendocument)", "a spreadsheet or office file", _EXPORT),
    (rb"PK(\x03\x04|\x05\x06|\x07\x08)", "a zip archive", _MEDIA_ROOT),
    (rb"7z\xbc\xaf\x27\x1c|Rar!\x1a\x07", "a 7z or RAR archive", _UNPACK),
    (rb"FEA1", "a Feather file of version 1", "Save it again with a current pyarrow"),
    (rb"\xfd7zXZ\x00", "compressed with xz", _DECOMPRESS),
    (rb"\x28\xb5\x2f\xfd", "compressed with zstd", _DECOMPRESS),
    (rb"BZh[1-9]", "compressed with bzip2", _DECOMPRESS),
    (rb"\x04\x22\x4d\x18", "compressed with LZ4", _DECOMPRESS),
    (rb"\x1f\x8b", "compressed with gzip twice", "Decompress it once"),
    (rb"\xd0\xcf\x11\xe0", "a spreadsheet or office file", _EXPORT),
    (rb"SQLite format 3\x00", "an SQLite database", _EXPORT),
    (rb"\x89HDF", "an HDF5 file", _EXPORT),
    (rb"\x93NUMPY", "a NumPy file", _EXPORT),
    (rb"\x80[\x02-\x05]", "a Python pickle", _EXPORT),
    (rb"%PDF-", "a PDF file", _EXPORT),
    (rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|II\*\x00|MM\x00\*|....ftyp(avif|hei[cx]|mif1)", "an image", _LIST),
    (rb"RIFF....WAVE|fLaC|OggS|ID3[\x02-\x04]|\xff[\xfb\xf3\xf2\xf1]|....ftypM4A", "an audio file", _LIST),
    (rb"....ftyp|\x1aE\xdf\xa3|RIFF....AVI |FLV\x01", "a video", _LIST),
)
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_LFS_POINTER_BYTES = 1024
_LFS_FAULT = "it is a Git LFS pointer, and not the file itself. Run `git lfs pull` in the clone."
_ROW_START = re.compile(r'^\s*\{\s*"', re.MULTILINE)
_CONTROL_CHARACTER = re.compile("[\x01-\x08]")  # Zeros are left out: a text file may have a hole of them.


def foreign_format(manifest: OpenManifest) -> str | None:
    """Say what the manifest is and what to do about it, if it is a binary file. Return None for text."""
    if manifest.head.startswith(b'{"'):
        return None
    if manifest.head.startswith(_LFS_POINTER):
        return _LFS_FAULT
    for pattern, what, fix in _SIGNATURES:
        if re.match(pattern, manifest.head, re.DOTALL):
            return f"it is {what}, which is not read as a manifest. {fix}."
    text = opening_text(manifest)
    has_rows = _ROW_START.search(text) or _ROW_START.search(manifest.head.decode("latin-1"))
    if not has_rows and _CONTROL_CHARACTER.search(text):
        return f"it is a binary file of an unknown kind, which is not read as a manifest. {_EXPORT}."
    return None


def refuse_lfs_pointer(location: str) -> None:
    """Raise for a file that a clone without Git LFS has left as a pointer, before hours are spent on the others."""
    if os.path.isfile(location) and os.path.getsize(location) < _LFS_POINTER_BYTES and os.access(location, os.R_OK):
        with open(location, "rb") as file:
            if file.read().startswith(_LFS_POINTER):
                raise UsageError(f"{location}: {_LFS_FAULT}")
