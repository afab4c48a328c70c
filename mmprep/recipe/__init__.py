"""The recipe: every setting of a build, typed and validated. docs/recipes.md explains each key."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"

Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Positive = Annotated[float, Meta(gt=0, le=1e12)]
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
    preprocessed: Literal["prefer", "only", "never"] = "prefer"

    def __post_init__(self) -> None:
        if self.fps is not None and self.num_frames is not None:
            raise ValueError("fps and num_frames are both set; keep one")
        self._check_order("min_frames", "max_frames")
        self._check_order("num_frames", "max_frames")
        self._check_order("min_pixels", "max_pixels")


class MediaSettings(Section, frozen=True):
    max_tokens_per_sample: Count | None = None


class DecodeSettings(Section, frozen=True):
    backend: Literal["auto", "pyav", "decord"] = "auto"
    retries: Annotated[int, Meta(ge=0, le=100)] = 2
    retry_delay_seconds: Annotated[float, Meta(ge=0, le=3600)] = 1.0
    timeout_seconds: Positive | None = None
    store: Literal["raw", "jpeg"] = "raw"


class PromptSettings(Section, frozen=True):
    template: str | None = None
    chat_template: str | None = None
    response_prefix: str = ""
    enable_thinking: bool | None = None
    placeholders: Literal["lenient", "strict"] = "lenient"
    train_on: Literal["all", "last"] = "all"


class SplitSettings(Section, frozen=True):
    validation: Annotated[float, Meta(ge=0, lt=1)] = 0.0


class BucketSettings(Section, frozen=True):
    group_by: str | None = None
    budget: Positive | None = None
    max_samples: Count | None = None


class PackSettings(Section, frozen=True):
    seq_len: Count = 8192
    layout: Literal["packed", "padded"] | None = None
    align: Count = 1
    overlong: Literal["reject", "error", "right", "left"] = "reject"
    order: Literal["shuffled", "manifest"] = "shuffled"

    def __post_init__(self) -> None:
        self._check_order("align", "seq_len")

    @property
    def capacity(self) -> int:
        """The longest sample that fits once it is padded to a multiple of `align`."""
        return self.seq_len - self.seq_len % self.align


class Recipe(Section, frozen=True):
    model: str | None = None
    task: Literal["sft", "prompt"] = "sft"
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0
    fields: dict[str, str] = {}
    image: ImageSettings = ImageSettings()
    video: VideoSettings = VideoSettings()
    media: MediaSettings = MediaSettings()
    decode: DecodeSettings = DecodeSettings()
    prompt: PromptSettings = PromptSettings()
    split: SplitSettings = SplitSettings()
    bucket: BucketSettings = BucketSettings()
    pack: PackSettings = PackSettings()

    def __post_init__(self) -> None:
        if self.task != "sft" and self.pack.layout == "packed":
            raise ValueError(f'task "{self.task}" makes padded batches; remove pack.layout = "packed"')
        if self.task != "prompt" and self.prompt.response_prefix:
            raise ValueError('prompt.response_prefix needs task = "prompt"')
