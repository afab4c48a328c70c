"""Every setting of a build is declared here, with its type and its limits. docs/recipes.md explains each key."""

import datetime
from typing import Annotated, Literal

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Positive = Annotated[float, Meta(gt=0, le=1e12)]
Text = Annotated[str, Meta(min_length=1)]
TokenId = Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)]
NonNegative = Annotated[float, Meta(ge=0, le=1e12)]


class Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """None stands for "not set": the model family then supplies the value."""

    def _check_order(self, low: str, high: str) -> None:
        least, most = getattr(self, low), getattr(self, high)
        if least is not None and most is not None and least > most:
            raise ValueError(f"{low} ({least:,}) is above {high} ({most:,}); lower the one or raise the other")


class ImageSettings(Section, frozen=True):
    min_pixels: Count | None = None
    max_pixels: Count | None = None

    def __post_init__(self) -> None:
        self._check_order("min_pixels", "max_pixels")


class VideoSettings(Section, frozen=True):
    fps: Positive | None = None
    num_frames: Count | None = None
    min_frames: Count | None = None
    max_frames: Count | None = None
    min_pixels: Count | None = None
    max_pixels: Count | None = None
    total_pixels: Count | None = None
    snap_seconds: NonNegative = 0.0
    square_pixels: bool = False
    with_audio: bool = False
    preprocessed: Literal["prefer", "only", "never"] = "prefer"

    def __post_init__(self) -> None:
        if self.fps is not None and self.num_frames is not None:
            raise ValueError("fps and num_frames are both set; keep one")
        self._check_order("min_frames", "max_frames")
        self._check_order("num_frames", "max_frames")
        self._check_order("min_pixels", "max_pixels")


class AudioSettings(Section, frozen=True):
    sample_rate: Annotated[int, Meta(ge=1000, le=384_000)] | None = None
    channel: Annotated[int, Meta(ge=0)] | None = None
    overlong: Literal["reject", "cut"] = "reject"
    language: Text | None = None


class ComposedSettings(Section, frozen=True):
    tokenizer: str | None = None
    image_processor: str = "plain"
    image_size: Count = 336
    resize_to: Count | None = None
    tile_grids: Annotated[tuple[tuple[Count, Count], ...], Meta(min_length=1)] = (
        (1, 2),
        (2, 1),
        (2, 2),
        (3, 1),
        (1, 3),
    )
    image_mean: tuple[float, float, float] | None = None
    image_std: tuple[Positive, Positive, Positive] | None = None
    patch_size: Count = 14
    downsample: Count = 1
    audio_encoder: Literal["whisper", "wavlm", "ast"] = "whisper"
    audio_fixed_seconds: Positive | None = None
    whisper_frames: Literal["nemo", "extractor"] = "nemo"
    whisper_window_stride: Annotated[float, Meta(ge=0.001, le=1)] = 0.01
    whisper_downsampling: Count = 2
    ast_mels: Count = 128
    ast_max_length: Count = 1024
    ast_patch_size: Count = 16
    ast_frequency_stride: Count = 10
    ast_time_stride: Count = 10
    image_placeholder: Text = "<image>"
    video_placeholder: Text = "<video>"
    audio_placeholder: Text = "<audio>"
    image_token_id: TokenId = -200
    video_token_id: TokenId = -200  # NeMo writes a video's frames as images.
    audio_token_id: TokenId = -300

    def __post_init__(self) -> None:
        if self.image_size // self.patch_size < self.downsample:
            raise ValueError("image_size is too small for one token at this patch_size and downsample; raise it")
        self._check_order("ast_patch_size", "ast_mels")
        self._check_order("ast_patch_size", "ast_max_length")

    @property
    def image_checkpoint(self) -> str | None:
        return None if self.image_processor in ("plain", "stretched", "tiled") else self.image_processor


class MediaSettings(Section, frozen=True):
    max_tokens_per_sample: Count | None = None


class DecodeSettings(Section, frozen=True):
    backend: Literal["auto", "pyav", "decord"] = "auto"
    retries: Annotated[int, Meta(ge=0, le=100)] = 2
    retry_delay_seconds: Annotated[float, Meta(ge=0, le=3600)] = 1.0
    timeout_seconds: Positive | None = None
    store: str = "raw"  # the name of a codec
    http_max_bytes: Annotated[int, Meta(ge=1, le=2**50)] = 1 << 30
    http_timeout_seconds: Positive = 120.0


class SourceSettings(Section, frozen=True):
    path: Text
    name: Text | None = None
    media_root: Text | tuple[Text, ...] = ()
    split: Literal["train", "validation"] = "train"
    fraction: Annotated[float, Meta(gt=0, le=1)] = 1.0
    fields: dict[str, str | tuple[str, ...]] = {}

    @property
    def media_roots(self) -> tuple[str, ...]:
        return (self.media_root,) if isinstance(self.media_root, str) else self.media_root


class RowSettings(Section, frozen=True):
    plain_fields: tuple[str, ...] = ()
    duplicates: Literal["keep", "drop"] = "keep"
    exclude: Text | None = None  # a file
    caption_lines: Literal["alternatives", "one_text"] | None = None
    multiline_cells: bool = False


class PromptSettings(Section, frozen=True):
    template: str | None = None
    chat_template: str | None = None
    response_prefix: str = ""
    enable_thinking: bool | None = None
    date: datetime.date | None = None
    placeholders: Literal["add", "lenient", "strict"] = "add"
    media_tags: tuple[Text, ...] = ()
    plain_tags: tuple[Text, ...] = ()
    train_on: Literal["all", "last"] = "all"
    box_format: Literal["tokens", "plain"] = "tokens"
    text_boxes: Literal["source", "as_written"] | None = None
    caption_question: Text | Annotated[tuple[Text, ...], Meta(min_length=1)] | None = None


class ClipSettings(Section, frozen=True):
    windows_key: Text = "t2w_windows"
    caption_key: Text = "caption"
    min_fps: Positive | None = None
    max_fps: Positive | None = None
    min_seconds: Positive | None = None
    windows: Literal["one", "all"] = "one"
    keep_last_window: bool = False
    skip_first_frames: Annotated[int, Meta(ge=0)] = 0
    num_frames: Count | None = None
    max_stride: Count | None = None
    every_frame: bool = False
    resolution: str | int | None = None
    fit: Literal["inside", "pad", "crop"] = "inside"
    table: dict[str, dict[str, tuple[Count, Count]]] = {}
    context_frame: bool = False
    context_size: Literal["clip", "source"] = "clip"

    def __post_init__(self) -> None:
        self._check_order("min_fps", "max_fps")
        if self.fit != "inside" and self.resolution is None:
            raise ValueError(f'fit is "{self.fit}", which needs a resolution')


class ChunkSettings(Section, frozen=True):
    max_tokens: Count | None = None
    focus_size: Annotated[int, Meta(ge=1, le=64)] = 1
    focus_pool: Literal["mean", "start", "center", "end"] = "mean"
    pool_time: bool = False

    @property
    def is_set(self) -> bool:
        return self != ChunkSettings()


class SplitSettings(Section, frozen=True):
    validation: Annotated[float, Meta(ge=0, lt=1)] = 0.0


class BucketSettings(Section, frozen=True):
    group_by: str | None = None
    by: Literal["tokens", "duration"] | None = None
    count: Annotated[int, Meta(ge=1, le=10_000)] = 1
    min: NonNegative | None = None
    max: Positive | None = None
    spacing: Literal["even", "quantile"] = "even"
    order: Literal["sorted", "random"] = "sorted"
    budget: Positive | None = None
    max_samples: Count | None = None
    drop_last: bool = False

    def __post_init__(self) -> None:
        self._check_order("min", "max")


class PackSettings(Section, frozen=True):
    seq_len: Count = 8192
    layout: Literal["packed", "padded"] | None = None
    align: Count | None = None
    overlong: Literal["reject", "error", "right", "left"] = "reject"
    order: Literal["shuffled", "manifest"] = "shuffled"
    max_samples: Count | None = None
    max_visual_tokens: Count | None = None

    def __post_init__(self) -> None:
        self._check_order("align", "seq_len")

    @property
    def multiple(self) -> int:
        return self.align or 1

    @property
    def capacity(self) -> int:
        """The longest sample that fits once it is padded to a multiple of `align`."""
        return self.seq_len - self.seq_len % self.multiple


class Recipe(Section, frozen=True):
    model: str | None = None
    task: str = "sft"  # the name of a task
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0
    sources: tuple[SourceSettings, ...] = ()
    fields: dict[str, str | tuple[str, ...]] = {}
    rows: RowSettings = RowSettings()
    image: ImageSettings = ImageSettings()
    video: VideoSettings = VideoSettings()
    audio: AudioSettings = AudioSettings()
    composed: ComposedSettings = ComposedSettings()
    media: MediaSettings = MediaSettings()
    decode: DecodeSettings = DecodeSettings()
    prompt: PromptSettings = PromptSettings()
    clips: ClipSettings = ClipSettings()
    chunks: ChunkSettings = ChunkSettings()
    split: SplitSettings = SplitSettings()
    bucket: BucketSettings = BucketSettings()
    pack: PackSettings = PackSettings()

    def __post_init__(self) -> None:
        if self.composed.tokenizer is None and self.composed != ComposedSettings():
            raise ValueError("the composed family needs composed.tokenizer")

    @property
    def max_samples(self) -> int | None:
        return min((limit for limit in (self.bucket.max_samples, self.pack.max_samples) if limit), default=None)
