"""A parsed row has its media, and content of a kind that depends on the task."""

from collections.abc import Iterable
from typing import Generic, Literal, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from mmprep.codes import SampleWarning
from mmprep.io.types import Kind, MediaSource

Role = Literal["system", "user", "assistant", "tool"]
Content = TypeVar("Content")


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
    channel: int | None = None
    may_be_cut: bool = False  # The range may instead say where this file was cut from a longer recording.


class MediaRef(Struct, frozen=True, omit_defaults=True):
    """`sources` holds one file, or the frame files of a video. Frames saved as a tensor stand before their video."""

    kind: Kind
    sources: tuple[MediaSource, ...]
    options: MediaOptions = MediaOptions()
    is_audio_track: bool = False  # Added for `video.with_audio`, and left out if the video is silent.

    @property
    def is_frame_list(self) -> bool:
        return self.kind == "video" and self.sources[0].kind == "image"

    @property
    def has_video_behind_saved_frames(self) -> bool:
        """If so, the video is decoded only where its saved frames cannot be used."""
        return self.sources[0].kind == "tensor" and len(self.sources) > 1


class Box(Struct, frozen=True, omit_defaults=True):
    """This is a box or a point, as its row gives it."""

    numbers: tuple[float, ...]  # x and y; or left, top, right and bottom
    image: int = 0  # counted among the conversation's images
    is_fraction: bool = False  # whether the numbers are shares of the image's sides, and not its pixels


class Outline(Struct, frozen=True, array_like=True):
    """This is a box or a point as the model is given it, for `show` and the report to draw."""

    media: int  # the image's place in the sample's media
    name: str
    shares: tuple[float, ...]  # of the stored image's width and height, in the order of `Box.numbers`


class Turn(Struct, omit_defaults=True):
    """One turn of a conversation has its media paired with its placeholders."""

    role: Role
    parts: list[str | int]  # text, or the number of one of the sample's media
    reasoning: str = ""
    tool_calls: str = ""  # JSON
    details: dict[str, str] = {}  # name, tool_call_id
    trained: bool = True
    loss_weight: float = 1.0
    # A trained turn may have pieces that are not. Its ending is trained on unless its last tool call is one of them.
    untrained_text: list[tuple[int, int]] = []  # spans of characters in its text parts, joined
    untrained_reasoning: bool = False
    untrained_calls: list[int] = []  # places in `tool_calls`
    objects: list[str | Box] = []  # for each <ref-object> and <bbox> tag in its text, until they are filled

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))


class Conversation(Struct, omit_defaults=True):
    """This is the content of a chat sample."""

    turns: list[Turn] = []
    tools: str = ""  # JSON
    ground_truth: str = ""  # JSON
    ground_truth_objects: list[str | Box] = []  # as `Turn.objects`
    has_plain_boxes: bool = False  # whether objects are written without special tokens
    # These two are set when the tags are filled.
    outlines: list[Outline] = []
    needed_tokens: tuple[str, ...] = ()
    is_transcript: bool = False  # whether its answer is what is said in its one audio item


class Pair(Struct, omit_defaults=True):
    """This is the content of a preference sample. Each side numbers its own media from 0, and the chosen's is first."""

    chosen: Conversation
    rejected: Conversation
    chosen_media: int = 0  # how many of the sample's media are the chosen side's
    has_same_media: bool = True  # on both sides; it is known once the files are


class Document(Struct):
    """This is the content of a row for pre-training. Its encoding may decide its split."""

    parts: list[str | int]  # text, or the number of one of the row's media


class Transcript(Struct, omit_defaults=True):
    """This is the content of a speech sample, whose first media item is the audio."""

    text: str
    language: str = ""  # as the row spells it; empty if it names none
    translates: bool = False  # whether the text is an English translation of audio in that language
    speaker: str = ""
    reference_text: str = ""  # what is said in the second media item, which only speech generation has


class Window(Struct, frozen=True):
    start: int
    end: int | None  # exclusive; None for the video's end
    caption: str | None


class Clip(Struct, frozen=True):
    """This is the content of a captioned video. Its encoding seeds the choice of windows, so its fields must stay."""

    windows: list[Window]
    chosen: int | None
    stated_fps: float | None
    stated_frames: int | None


class ParsedRow(Struct, Generic[Content], omit_defaults=True):
    """This is all that the later stages know of a row. `content` holds no media, only the numbers of some."""

    content: Content
    media: list[MediaRef] = []  # in prompt order
    warnings: list[SampleWarning] = []
    assumed: list[str] = []  # what was supplied or taken for granted, which the summary states once for all rows


def with_only_media(content: Content, numbers: Iterable[int]) -> Content:
    """Return a conversation or a document with only these of its media, numbered from 0 again."""
    new_numbers = {old: new for new, old in enumerate(numbers)}

    def kept(parts: list[str | int]) -> list[str | int]:
        own = [part for part in parts if isinstance(part, str) or part in new_numbers]
        return [part if isinstance(part, str) else new_numbers[part] for part in own]

    if isinstance(content, Document):
        return replace(content, parts=kept(content.parts))
    assert isinstance(content, Conversation)
    return replace(content, turns=[replace(turn, parts=kept(turn.parts)) for turn in content.turns])
