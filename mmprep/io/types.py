"""These types say where the bytes of a media file lie, and which kind of media its suffix stands for."""

import re
from enum import IntEnum
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from mmprep.io.copies import LocalCopies
from mmprep.io.locations import path_bytes, path_text, storable
from mmprep.io.secrets import redacted

Kind = Literal["image", "video", "audio", "text"]  # Only a plan is of text: that of a caption's embeddings.


SourceKind = Literal[Kind, "tensor"]


ValuePath = tuple[str | int, ...]  # a column, and then the keys and indices within it


IN_PLACE_BYTES = 4096  # A table's values of at least this size have an address, whatever they look like.


class Cell(Struct, frozen=True, array_like=True):
    """The address of a value in a Parquet or Arrow file."""

    group: int  # the key of its row group or its batch
    row: int  # within the group
    path: ValuePath


class TableValue(Struct, frozen=True, array_like=True):
    """Media within a Parquet or Arrow manifest.

    Its hash is taken when its row is read, and checked at each later read.
    """

    container: bytes  # the manifest's full location, as the file system spells it
    cell: Cell
    size: int
    content: bytes


class Archive(Struct, frozen=True, array_like=True):
    """This is a zip or a tar, in the state in which it was listed."""

    path: bytes  # as `path_bytes` gives it
    size: int
    signature: bytes
    index: bytes = b""  # where a media root's index lies, likewise

    @property
    def location(self) -> str:
        return path_text(self.path)


class Storage(IntEnum):
    """This says how an archive holds a member. Only the first three can be read. Indexes store these numbers."""

    TAR = 0
    ZIP_STORED = 1
    ZIP_DEFLATED = 2
    OTHER_METHOD = 3
    ENCRYPTED = 4
    LINK = 5  # one that is not followed yet, or leads nowhere
    SPECIAL = 6
    LOST = 7  # a stretch of a tar whose header is damaged
    FOLDER = 8


class ArchiveMember(Struct, frozen=True, array_like=True):
    """The address of a file in a zip or a tar. It is hashed and watched as a loose file is."""

    archive: Archive
    name: bytes
    storage: Storage
    offset: int = 0  # of its data in a tar, and of its local header in a zip
    size: int = 0
    stored_size: int = 0
    crc: int = 0

    @property
    def location(self) -> str:
        """This path leads through the archive, as in images.zip/cats/1.jpg."""
        return path_text(self.archive.path + b"/" + self.name)


class MediaSource(Struct, frozen=True, omit_defaults=True):
    """A media file as a row names it. `kind` says how to read it."""

    kind: SourceKind
    path: str = ""
    manifest_folder: bytes = b""  # as `path_bytes` gives it
    roots: tuple[bytes, ...] = ()  # its source's own media roots, likewise, which take the place of --media-root
    data: bytes | None = None  # Inline media. The read stage moves it to a file, or replaces it with `table_value`.
    span: tuple[int, int] | None = None  # offset and size in the work file at `path`
    table_value: TableValue | None = None
    member: ArchiveMember | None = None  # set if `path` names a file in the row's own tar


class Download(Struct, frozen=True, array_like=True):
    """The limits on fetching one file over http(s)."""

    max_bytes: int
    timeout_seconds: float


class MediaFile(Struct, frozen=True, array_like=True):
    """A source that was found."""

    kind: SourceKind
    location: str
    size: int
    span: tuple[int, int] | None = None
    download: Download | None = None
    table_value: TableValue | None = None
    signature: bytes = b""  # the key of its `Signature`, which changes whenever the file may have
    content: bytes = b""  # the hash of its content, once that is known
    member: ArchiveMember | None = None  # set if it lies in an archive
    frame_count: int = 0  # set if it is a folder of frames
    copies: LocalCopies | None = None  # where it is copied to: set for a download, a small object or a folder of them
    version: str = ""  # of an object: its ETag, or whatever else its store gave when it was located
    tick_seconds: float = 0.0  # See `Signature.tick_seconds`.

    @property
    def is_inline(self) -> bool:
        return self.span is not None or self.table_value is not None

    @property
    def name(self) -> str:
        return f"the inline {self.kind}" if self.is_inline else storable(redacted(self.location))

    def encoded(self) -> bytes:
        """Return the file as a work file keeps it. Its path need not be UTF-8, so each byte becomes a character."""
        return msgspec.msgpack.encode(replace(self, location=path_bytes(self.location).decode("latin-1")))

    @staticmethod
    def decoded(data: bytes) -> "MediaFile":
        file = _decode_file(data)
        return replace(file, location=path_text(file.location.encode("latin-1")))


_decode_file = msgspec.msgpack.Decoder(MediaFile).decode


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
