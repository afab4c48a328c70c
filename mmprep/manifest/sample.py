"""The one type that every dialect is read into."""

from typing import Literal

import msgspec
from msgspec import Struct

from mmprep.codes import SampleWarning
from mmprep.media.types import Kind, MediaSource

Role = Literal["system", "user", "assistant", "tool"]


class MediaOptions(Struct, frozen=True, omit_defaults=True):
    """A row's own settings for one media entry."""

    fps: float | None = None
    sample_fps: float | None = None
    num_frames: int | None = None
    min_frames: int | None = None
    max_frames: int | None = None
    min_pixels: int | None = None
    max_pixels: int | None = None
    total_pixels: int | None = None
    start_seconds: float | None = None
    end_seconds: float | None = None
    duration_seconds: float | None = None
    ignored: tuple[str, ...] = ()  # the entry's keys that look like settings, and are none


class MediaRef(Struct, frozen=True, omit_defaults=True):
    """`sources` holds one file, or the frame files of a video. Frames saved as a tensor stand before their video."""

    kind: Kind
    sources: tuple[MediaSource, ...]
    options: MediaOptions = MediaOptions()
    is_sound_track: bool = False  # Added for `video.with_audio`, and left out if the video is silent.

    @property
    def is_frame_list(self) -> bool:
        return self.kind == "video" and self.sources[0].kind == "image"


class Turn(Struct, omit_defaults=True):
    role: Role
    parts: list[str | int]  # text, or the number of one of the sample's media
    reasoning: str = ""
    tool_calls: str = ""  # JSON
    details: dict[str, str] = {}  # name, tool_call_id
    trained: bool = True


class Text(Struct, omit_defaults=True):
    """All of a sample that its tokens depend on, apart from its media."""

    turns: list[Turn] = []
    tools: str = ""  # JSON
    ground_truth: str = ""  # JSON
    language: str = ""
    details: str = ""  # JSON: what a clip's batch says about it


class Window(Struct, frozen=True):
    start: int
    end: int | None  # exclusive; None for the video's end
    caption: str | None


class Clip(Struct, frozen=True):
    """What a row says about its video, for the task "clips"."""

    windows: list[Window]
    chosen: int | None
    stated_fps: float | None
    stated_frames: int | None


class Sample(Struct, omit_defaults=True):
    text: Text
    media: list[MediaRef] = []  # in prompt order
    warnings: list[SampleWarning] = []
    clip: Clip | None = None


decode_sample = msgspec.msgpack.Decoder(Sample).decode
decode_text = msgspec.msgpack.Decoder(Text).decode
