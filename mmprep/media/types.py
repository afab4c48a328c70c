"""What is known of a media file, and what is wanted from it. Imports no decoder."""

import math
import zlib
from typing import Any, Literal

import msgspec
import numpy as np
from msgspec import Struct

from mmprep.codes import SampleWarning
from mmprep.io.types import Kind

Size = tuple[int, int]  # height, width


def pack_integers(values: np.ndarray) -> bytes:
    """Compress a sorted array. Steady timestamps shrink to a few bytes."""
    return zlib.compress(np.diff(np.asarray(values, np.int64), prepend=0).tobytes(), 1)


def unpack_integers(data: bytes) -> np.ndarray:
    return np.cumsum(np.frombuffer(zlib.decompress(data), np.int64))


class FrameTable(Struct, frozen=True):
    """The timestamps of a stream whose packets and frames correspond one to one, in its own time base."""

    pts: bytes  # of the shown frames, sorted
    keyframe_pts: bytes
    from_index: bool = False  # Inferred without reading the packets; the decoder checks each GOP that it uses.


class Scan(Struct, frozen=True):
    """This is what a look at each of a video's frames has found. The lists of frame numbers are packed."""

    frames: int  # before any damage
    cuts: bytes  # the frames that begin a new scene
    black: bytes
    changes: bytes  # the frames whose picture differs from that of the last one listed
    microseconds: bytes | None  # each frame's time, if those are in order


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
    scan: Scan | None = None  # set only where the recipe asks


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
    # Whether it is processed as one of a sample's several items, for a processor whose output depends on batching.
    is_batched: bool = msgspec.field(default=False, name="in_company")


class Encoding(Struct, frozen=True):
    """The planned media goes through a neural encoder, and one of the tensors that it makes is stored."""

    encoder: str  # a hash of its weights and of its settings
    name: str
    shape: tuple[int, ...]  # For a text, the number of tokens is only an estimate.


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
    to_srgb: bool = False  # whether the colours that the file states are converted, which tone-maps HDR
    deinterlace: bool = False
    assume_bt709: bool = False  # whether YUV with no stated matrix is taken for BT.709, and not for BT.601
    by_timestamps: bool = False  # whether the audio's holes are filled, and its overlaps dropped
    gain: float | None = None  # the factor that brings the audio within full scale
    # The frame and the time that the model is told are a video's first. They are set for a part that stands alone.
    origin_frame: int = 0
    origin_seconds: float = 0.0
    encoded: Encoding | None = None
    text: str = ""  # of a caption, which has no file

    @property
    def shape(self) -> tuple[int, ...]:
        """The decoded array's shape. Each frame gives the tiles of every view in turn."""
        if self.kind == "audio":
            return (self.samples,)
        if self.kind == "text":
            return (len(self.text),)
        tiles = sum(view.shape[0] for view in self.views)
        return (max(len(self.frame_indices), 1) * tiles, *self.views[0].shape[1:], 3)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * (2 if self.kind == "audio" else 1)

    @property
    def encoder_role(self) -> str:
        """The key under [encode] of the encoder that takes this kind."""
        return "video" if self.kind == "image" else self.kind

    @property
    def stored_nbytes(self) -> int:
        if self.encoded is not None:
            return 2 * math.prod(self.encoded.shape)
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
