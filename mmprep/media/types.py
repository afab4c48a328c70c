"""What is known of a media file, and what is wanted from it. Imports no decoder."""

import math
import zlib
from collections.abc import Callable
from enum import IntEnum
from typing import Any, Literal

import msgspec
import numpy as np
from msgspec import Struct

from mmprep.codes import SampleWarning
from mmprep.io.locations import path_bytes, path_text, redacted, storable

Kind = Literal["image", "video", "audio"]
SourceKind = Literal["image", "video", "audio", "tensor"]
Size = tuple[int, int]  # height, width
ValuePath = tuple[str | int, ...]  # a column, and then the keys and indices within it

FRAME_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".avif", ".heic")
IN_PLACE_BYTES = 4096  # A table's values of at least this size have an address, whatever they look like.


def pack_integers(values: np.ndarray) -> bytes:
    """Compress a sorted array. Steady timestamps shrink to a few bytes."""
    return zlib.compress(np.diff(np.asarray(values, np.int64), prepend=0).tobytes(), 1)


def unpack_integers(data: bytes) -> np.ndarray:
    return np.cumsum(np.frombuffer(zlib.decompress(data), np.int64))


class Cell(Struct, frozen=True, array_like=True, tag="cell"):
    """This is the address of a value in a Parquet file."""

    row: int  # counted from 0, through all the row groups
    path: ValuePath


class PageSpan(Struct, frozen=True, array_like=True, tag="page"):
    """This is the address of a value in a Parquet page that is too large to hold."""

    codec: str
    start: int  # the offset in the file to decompress from
    end: int  # of the page
    skip: int  # how many bytes then come before the value
    size: int
    checksum: bytes


class ArrowSpan(Struct, frozen=True, array_like=True, tag="arrow"):
    """This is the address of a value that an Arrow file holds as it is."""

    offset: int
    size: int


class ArrowCell(Struct, frozen=True, array_like=True, tag="arrow_cell"):
    """This is the address of any other value in an Arrow file, such as a compressed one."""

    batch: int
    row: int  # within the batch
    path: ValuePath


Address = Cell | PageSpan | ArrowSpan | ArrowCell


class Member(Struct, frozen=True, array_like=True):
    """A member is media within a manifest. Its hash is taken when its row is read, and checked at each later read."""

    container: bytes  # the manifest's full location, as the file system spells it
    address: Address
    size: int
    content: bytes


class Archive(Struct, frozen=True, array_like=True):
    """This is a zip or a tar, in the state in which it was listed."""

    path: bytes  # as `path_bytes` gives it
    size: int
    stamp: bytes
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


class ArchiveEntry(Struct, frozen=True, array_like=True):
    """This is the address of a file in an archive. Unlike a `Member`, it is hashed and watched as a loose file is."""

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
    data: bytes | None = None  # Inline media. The read stage moves it to a file, or replaces it with `member`.
    span: tuple[int, int] | None = None  # offset and size in the work file at `path`
    member: Member | None = None
    entry: ArchiveEntry | None = None  # set if `path` names a file in the row's own tar


class Download(Struct, frozen=True, array_like=True):
    """How media is fetched over http(s)."""

    path: str  # where a file is kept; for a whole build, the folder for them
    max_bytes: int
    timeout_seconds: float


class Copy(Struct, frozen=True, array_like=True):
    """A small object is fetched once, and then read from a copy."""

    folder: bytes  # where a build keeps its copies, as `path_bytes` gives it
    mark: str  # what the object had when it was located, such as its ETag


class MediaFile(Struct, frozen=True, array_like=True):
    """A source that was found."""

    kind: SourceKind
    location: str
    size: int
    span: tuple[int, int] | None = None
    download: Download | None = None
    member: Member | None = None
    stamp: bytes = b""  # It changes whenever the file may have.
    content: bytes = b""  # the hash of its content, once that is known
    entry: ArchiveEntry | None = None  # set if it lies in an archive
    frame_count: int = 0  # set if it is a folder of frames
    copy: Copy | None = None  # set if it is a small object; for a folder of them, it says where their copies go
    mark: str = ""  # of an object: its ETag or its checksum, if it has one
    tick_seconds: float = 0.0  # for so long after it was located, a write may leave its stamp as it is; inf for ever

    @property
    def is_inline(self) -> bool:
        return self.span is not None or self.member is not None

    @property
    def name(self) -> str:
        return f"the inline {self.kind}" if self.is_inline else storable(redacted(self.location))

    def encoded(self) -> bytes:
        """Return the file as a work file keeps it. Its paths need not be UTF-8, so each byte becomes a character."""
        return msgspec.msgpack.encode(self._with_paths(lambda path: path_bytes(path).decode("latin-1")))

    @staticmethod
    def decoded(data: bytes) -> "MediaFile":
        return _decode_file(data)._with_paths(lambda path: path_text(path.encode("latin-1")))

    def _with_paths(self, change: Callable[[str], str]) -> "MediaFile":
        download = self.download and msgspec.structs.replace(self.download, path=change(self.download.path))
        return msgspec.structs.replace(self, location=change(self.location), download=download)


_decode_file = msgspec.msgpack.Decoder(MediaFile).decode


class FrameTable(Struct, frozen=True):
    """The timestamps of a stream whose packets and frames correspond one to one, in its own time base."""

    pts: bytes  # of the shown frames, sorted
    keyframe_pts: bytes
    from_index: bool = False  # Inferred without reading the packets; the decoder checks each GOP that it uses.


class ImageProbe(Struct, frozen=True, tag="image", omit_defaults=True):
    size: Size  # upright
    warnings: tuple[SampleWarning, ...] = ()
    frame_count: int = 0  # set for a folder of frames, whose first this describes
    to_srgb: bool = False  # whether it, or any frame of the folder, states other colours than sRGB's


class VideoProbe(Struct, frozen=True, tag="video", omit_defaults=True):
    size: Size  # upright
    frames: int
    fps: float
    backend: Literal["pyav", "decord", "pillow", "torch"] = "pyav"
    pixel_aspect: float = 1.0  # width / height of one upright pixel
    table: FrameTable | None = None
    microseconds: bytes | None = None  # Each frame's time, only where the rate is variable.
    saved_indices: tuple[int, ...] = ()  # For frames saved as a tensor: their numbers in the video,
    saved_total: int = 0  # and that video's frame count.
    warnings: tuple[SampleWarning, ...] = ()
    is_cut_off: bool = False  # `frames` then counts those that are left.
    to_srgb: bool = False  # whether it is HDR, or has a wide gamut
    is_interlaced: bool = False
    is_untagged_hd: bool = False  # whether it is HD, and does not say by which matrix its YUV becomes RGB


class Shift(Struct, frozen=True, array_like=True):
    """At this place, decoded audio must move to keep to its timestamps."""

    place: int  # counted in decoded samples
    samples: int  # of silence to put in; if negative, so many are dropped


class AudioProbe(Struct, frozen=True, tag="audio", omit_defaults=True):
    sample_rate: int
    samples: int  # once the shifts are made
    channels: int
    has_video: bool = False  # whether the file is a video; cover art is none
    delay_seconds: float = 0.0  # from the file's first picture to its first sample
    warnings: tuple[SampleWarning, ...] = ()
    is_cut_off: bool = False  # `samples` then counts those that are left.
    shifts: tuple[Shift, ...] = ()
    gain: float | None = None  # set if it would be clipped
    audible_channel: int | None = None  # set if its channels cancel in a mix


Probe = ImageProbe | VideoProbe | AudioProbe


class View(Struct, frozen=True, omit_defaults=True):
    """One way to look at a frame: resize it step by step, centre it on a canvas, then cut it into tiles."""

    sizes: tuple[Size, ...]
    canvas: Size | None = None  # pads with black, or crops
    tile: int | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        height, width = self.canvas or self.sizes[-1]
        if self.tile is None:
            return 1, height, width
        return (height // self.tile) * (width // self.tile), self.tile, self.tile


class Processed(Struct, frozen=True, omit_defaults=True):
    """The planned media goes through a checkpoint's own processor, and what that makes of it is stored."""

    processor: str  # a hash of how the processor behaves
    tokens: int
    nbytes: int  # as expected
    shapes: str  # a hash of its tensors' names and shapes
    in_company: bool = False  # whether it is made as one of a sample's several, which some processors treat otherwise


class Plan(Struct, frozen=True, omit_defaults=True):
    """Everything that decides a stored media item, given the file's content."""

    kind: Kind
    source_size: Size = (0, 0)
    views: tuple[View, ...] = ()
    filter: Literal["bicubic", "lanczos", "bilinear"] = "bicubic"
    frame_indices: tuple[int, ...] = ()
    timestamps_seconds: tuple[float, ...] = ()
    source_fps: float = 0.0
    source_frames: int = 0  # in the part of the video that was sampled
    duration_seconds: float = 0.0  # of that part
    sample_rate: int = 0
    first_sample: int = 0  # at that rate
    samples: int = 0
    channel: int | None = None  # None mixes them all
    processed: Processed | None = None
    is_track: bool = False  # whether it is interleaved with the video before it
    padded_samples: int = 0  # the length that silence fills it up to when features are made, if that varies
    # These are set only for a file that needs them. So any other item keeps the key that it is stored under.
    to_srgb: bool = False  # whether the colours that the file states are converted, which tone-maps HDR
    deinterlace: bool = False
    assume_bt709: bool = False  # whether YUV with no stated matrix is taken for BT.709, and not for BT.601
    by_timestamps: bool = False  # whether the audio's holes are filled, and its overlaps dropped
    gain: float | None = None  # the factor that brings the audio within full scale
    # The frame and the time that the model is told are a video's first. They are set for a part that stands alone.
    origin_frame: int = 0
    origin_seconds: float = 0.0

    @property
    def shape(self) -> tuple[int, ...]:
        """The decoded array's shape. Each frame gives the tiles of every view in turn."""
        if self.kind == "audio":
            return (self.samples,)
        tiles = sum(view.shape[0] for view in self.views)
        return (max(len(self.frame_indices), 1) * tiles, *self.views[0].shape[1:], 3)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * (2 if self.kind == "audio" else 1)

    @property
    def stored_nbytes(self) -> int:
        return self.nbytes if self.processed is None else self.processed.nbytes

    @property
    def achieved_fps(self) -> float:
        return len(self.frame_indices) / self.source_frames * self.source_fps


def as_played(plan: Plan, probe: Probe) -> Plan:
    """Return the plan with what it takes, in every task, to store this file as a player shows or plays it."""
    if isinstance(probe, AudioProbe):
        channel = probe.audible_channel if plan.channel is None else plan.channel
        return msgspec.structs.replace(plan, by_timestamps=bool(probe.shifts), gain=probe.gain, channel=channel)
    return msgspec.structs.replace(plan, to_srgb=True) if probe.to_srgb else plan


def video_metadata(plan: Plan) -> dict[str, Any]:
    """Return a video's metadata, as transformers' `VideoMetadata` takes it.

    A processor takes a frame's time to be its index / fps. Where that is not so, count in microseconds instead.
    """
    fps, indices, total = (
        plan.source_fps,
        [index - plan.origin_frame for index in plan.frame_indices],
        plan.source_frames,
    )
    if any(index / fps != time for index, time in zip(plan.frame_indices, plan.timestamps_seconds, strict=True)):
        fps, indices = 1e6, [round((time - plan.origin_seconds) * 1e6) for time in plan.timestamps_seconds]
        total = round(total / plan.source_fps * 1e6)
    return {"fps": fps, "frames_indices": indices, "total_num_frames": total, "duration": plan.duration_seconds}


decode_plan = msgspec.json.Decoder(Plan).decode
decode_probe = msgspec.msgpack.Decoder(Probe).decode
