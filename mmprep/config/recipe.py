"""Every setting of a build is declared here. The manual's reference is generated from these classes and comments."""

import datetime
from typing import Annotated, Literal

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Positive = Annotated[float, Meta(gt=0, le=1e12)]
Text = Annotated[str, Meta(min_length=1)]
TokenId = Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)]
NonNegative = Annotated[float, Meta(ge=0, le=1e12)]
LEAST_LOSS_WEIGHT, MOST_LOSS_WEIGHT = 1e-12, 1e12  # The product of two is still a float32.


class Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """None stands for "not set": the model family then supplies the value."""

    def _check_order(self, low: str, high: str) -> None:
        least, most = getattr(self, low), getattr(self, high)
        if least is not None and most is not None and least > most:
            raise ValueError(f"{low} ({least:,}) is above {high} ({most:,}); lower the one or raise the other")


class ImageSettings(Section, frozen=True):
    """These limits size still images."""

    min_pixels: Count | None = None  # Smaller images are scaled up.
    max_pixels: Count | None = None  # Larger images are scaled down. For SmolVLM2 it limits the tiles.

    def __post_init__(self) -> None:
        self._check_order("min_pixels", "max_pixels")


class VideoSettings(Section, frozen=True):
    """These choose a video's frames, and size them."""

    fps: Positive | None = None  # Frames to take for each second.
    num_frames: Count | None = None  # A fixed number of frames, in place of `fps`.
    min_frames: Count | None = None  # The fewest frames.
    max_frames: Count | None = None  # The most frames. A longer video is sampled more thinly.
    min_pixels: Count | None = None  # The fewest pixels of one frame.
    max_pixels: Count | None = None  # The most pixels of one frame.
    total_pixels: Count | None = None  # Of a whole video, counted over pairs of frames as qwen-vl-utils does.
    snap_seconds: NonNegative = 0.0  # A frame may move this far to a keyframe, which is faster on long videos.
    square_pixels: bool = False  # Stretch anamorphic video to its display shape, as no reference pipeline does.
    with_audio: bool = False  # Take each video's audio too, for Qwen-Omni and the composed family.
    preprocessed: Literal["prefer", "only", "never"] = "prefer"  # Whether to use a row's saved frames.

    def __post_init__(self) -> None:
        if self.fps is not None and self.num_frames is not None:
            raise ValueError("fps and num_frames are both set; keep one")
        self._check_order("min_frames", "max_frames")
        self._check_order("num_frames", "max_frames")
        self._check_order("min_pixels", "max_pixels")


class AudioSettings(Section, frozen=True):
    """Audio is stored as mono 16-bit samples."""

    sample_rate: Annotated[int, Meta(ge=1000, le=384_000)] | None = None  # Unset, it is the model's, or 16,000.
    channel: Annotated[int, Meta(ge=0)] | None = None  # One channel, counted from 0, in place of the mix.
    overlong: Literal["reject", "cut"] = "reject"  # What to do with audio beyond the encoder's window.
    language: Text | None = None  # The language of speech rows that name none.


class ComposedSettings(Section, frozen=True):
    """These describe a model whose tokenizer, image processor and audio encoder are chosen apart."""

    tokenizer: str | None = None  # A hub id or a folder. Setting it chooses this family.
    image_processor: str = "plain"  # `"plain"` resizes and crops. Or `"stretched"`, `"tiled"`, or a checkpoint.
    image_size: Count = 336  # The side of a tile.
    resize_to: Count | None = None  # The shorter side before the crop. Unset, it is `image_size`.
    # The rows and columns that tiling may choose.
    tile_grids: Annotated[tuple[tuple[Count, Count], ...], Meta(min_length=1)] = (
        (1, 2),
        (2, 1),
        (2, 2),
        (3, 1),
        (1, 3),
    )
    image_mean: tuple[float, float, float] | None = None  # Unset, it is CLIP's.
    image_std: tuple[Positive, Positive, Positive] | None = None  # Unset, it is CLIP's.
    patch_size: Count = 14  # The side of the vision encoder's patch.
    downsample: Count = 1  # An image's tokens are divided by the square of this.
    audio_encoder: Literal["whisper", "wavlm", "ast"] = "whisper"  # It decides how many tokens audio takes.
    audio_fixed_seconds: Positive | None = None  # Every clip is padded to this length.
    whisper_frames: Literal["nemo", "extractor"] = "nemo"  # Whether 30 s make 1,501 tokens or 1,500.
    whisper_window_stride: Annotated[float, Meta(ge=0.001, le=1)] = 0.01  # Seconds between spectrogram frames.
    whisper_downsampling: Count = 2  # Spectrogram frames for each token.
    ast_mels: Count = 128  # The spectrogram's height.
    ast_max_length: Count = 1024  # The spectrogram's length in frames.
    ast_patch_size: Count = 16  # The side of a patch.
    ast_frequency_stride: Count = 10  # Between patches, in mels.
    ast_time_stride: Count = 10  # Between patches, in frames.
    image_placeholder: Text = "<image>"  # An image's tag in your rows.
    video_placeholder: Text = "<video>"  # A video's tag in your rows.
    audio_placeholder: Text = "<audio>"  # Audio's tag in your rows.
    image_token_id: TokenId = -200  # The id at each place that an image's features take.
    video_token_id: TokenId = -200  # The same for video. NeMo writes a video's frames as images.
    audio_token_id: TokenId = -300  # The same for audio.

    def __post_init__(self) -> None:
        if self.image_size // self.patch_size < self.downsample:
            raise ValueError("image_size is too small for one token at this patch_size and downsample; raise it")
        self._check_order("ast_patch_size", "ast_mels")
        self._check_order("ast_patch_size", "ast_max_length")

    @property
    def image_checkpoint(self) -> str | None:
        return None if self.image_processor in ("plain", "stretched", "tiled") else self.image_processor


class MediaSettings(Section, frozen=True):
    """This limits all of a row's media together."""

    max_tokens_per_sample: Count | None = None  # Images and videos shrink together until they fit, with a warning.


class DecodeSettings(Section, frozen=True):
    """These say how hard to try to read a file, and how to store it."""

    backend: Literal["auto", "pyav", "decord"] = "auto"  # `"auto"` tries decord on a file that PyAV cannot open.
    retries: Annotated[int, Meta(ge=0, le=100)] = 2  # Further attempts after a transient fault.
    retry_delay_seconds: Annotated[float, Meta(ge=0, le=3600)] = 1.0  # The first delay, which then doubles.
    timeout_seconds: Positive | None = None  # A worker that takes longer is replaced. Unset, it grows with the work.
    store: str = "raw"  # `"compact"` and `"jpeg"` store media smaller.
    http_max_bytes: Annotated[int, Meta(ge=1, le=2**50)] = 1 << 30  # The largest download.
    http_timeout_seconds: Positive = 120.0  # For the whole of one download.


class SourceSettings(Section, frozen=True):
    """Each `[[sources]]` table names some data, and says how it is read."""

    path: Text  # Whatever a MANIFEST may be. It is tried beside the recipe, and then in the current folder.
    name: Text | None = None  # Its name in summaries and in the column `source_name`. Unset, it is the path.
    media_root: Text | tuple[Text, ...] = ()  # Folders, zips or tars, in place of `--media-root`.
    split: Literal["train", "validation"] = "train"  # The split that its rows go to.
    fraction: Annotated[float, Meta(gt=0, le=1)] = 1.0  # The share of its rows to take.
    repeat: Annotated[int, Meta(ge=1, le=10_000)] = 1  # How often each of its training samples comes in an epoch.
    # It multiplies the weight of each of its trained tokens.
    loss_weight: Annotated[float, Meta(ge=LEAST_LOSS_WEIGHT, le=MOST_LOSS_WEIGHT)] = 1.0
    fields: dict[str, str | tuple[str, ...]] = {}  # Names for its fields, laid over the recipe's `[fields]`.

    def __post_init__(self) -> None:
        if self.split == "validation" and self.repeat > 1:
            raise ValueError("repeat is for training samples, and this source is held out; remove it")

    @property
    def media_roots(self) -> tuple[str, ...]:
        return (self.media_root,) if isinstance(self.media_root, str) else self.media_root


class RowSettings(Section, frozen=True):
    """These decide what becomes of unusual rows."""

    plain_fields: tuple[str, ...] = ()  # Keys that are only data, so that none rejects its row or is given a meaning.
    duplicates: Literal["keep", "drop"] = "keep"  # `"drop"` keeps only the first of equal samples.
    exclude: Text | None = None  # A file that lists rows to leave out.
    caption_lines: Literal["alternatives", "one_text"] | None = None  # What a caption file of several lines holds.
    multiline_cells: bool = False  # In CSV, a quoted cell whose lines each look like a row is one cell.


class PromptSettings(Section, frozen=True):
    """These decide a sample's text and its labels."""

    template: str | None = None  # Jinja that rewrites the last question, or a `.jinja` file.
    chat_template: str | None = None  # A chat template or a `.jinja` file, in place of the checkpoint's.
    response_prefix: str = ""  # Text after the generation prompt, for the task `prompt`.
    enable_thinking: bool | None = None  # It is passed to the chat template.
    date: datetime.date | None = None  # For a template that writes the date. Unset, it is the day of the first build.
    placeholders: Literal["add", "lenient", "strict"] = "add"  # What to do where a row's tags and media differ.
    media_tags: tuple[Text, ...] = ()  # Further tags that stand for media, such as `["<slot>"]`.
    plain_tags: tuple[Text, ...] = ()  # Tags that are only text, though they stand as often as the media.
    train_on: Literal["all", "last"] = "all"  # Which assistant turns are trained on.
    box_format: Literal["tokens", "plain"] = "tokens"  # Whether boxes stand within Qwen's special tokens.
    text_boxes: Literal["source", "as_written"] | None = None  # The measure of boxes in a row's own text.
    # The question that a caption answers. From a list, each row draws one.
    caption_question: Text | Annotated[tuple[Text, ...], Meta(min_length=1)] | None = None

    @property
    def key_for_conversations(self) -> str | None:
        """The first key that is set, of those that mean nothing without a question and an answer."""
        return next((key for key in ("template", "response_prefix", "caption_question") if getattr(self, key)), None)


class ClipSettings(Section, frozen=True):
    """These are for the task `clips`."""

    windows_key: Text = "t2w_windows"  # The field that lists the windows.
    caption_key: Text = "caption"  # The caption's field, in a window or in the row.
    min_fps: Positive | None = None  # Slower files are rejected.
    max_fps: Positive | None = None  # Faster files are rejected.
    min_seconds: Positive | None = None  # Shorter windows do not qualify.
    windows: Literal["one", "all"] = "one"  # A seeded choice among the windows that qualify, or all of them.
    keep_last_window: bool = False  # The last of several windows has an odd length, and is left out unless this is set.
    skip_first_frames: Annotated[int, Meta(ge=0)] = 0  # Frames to drop at the start of each window.
    scenes: bool = False  # Divide each window at its cuts, so that no clip crosses one.
    keep_frozen: bool = False  # Keep clips in which nothing moves.
    fps: Positive | None = None  # Take frames at this rate, in as many clips as fit the window.
    # Frames to take. Of a list, a clip takes the longest that fits, and 1 is a still. Unset, it is all.
    num_frames: Count | Annotated[tuple[Count, ...], Meta(min_length=1)] | None = None
    max_stride: Count | None = None  # Without `fps`, frames are spread over the window at a stride of at most this.
    every_frame: bool = False  # Take the whole window, whatever `num_frames` says.
    resolution: str | int | None = None  # Such as `480` or `"720p"`, or a name from `table`. Unset, sizes stay.
    pixels: Count | None = None  # In place of `resolution`: about this area, in the clip's own ratio.
    multiple: Count | None = None  # Each side is a multiple of this.
    fit: Literal["inside", "pad", "crop"] = "inside"  # `"pad"` and `"crop"` give exactly that size.
    # Your own sizes: `[clips.table.small]`, then `"16:9" = [448, 256]`.
    table: dict[str, dict[str, tuple[Count, Count]]] = {}
    context_frame: bool = False  # Add one more frame, a seeded choice from another window.
    context_size: Literal["clip", "source"] = "clip"  # The size of that frame.

    def __post_init__(self) -> None:
        self._check_order("min_fps", "max_fps")
        if self.fit != "inside" and self.resolution is None:
            raise ValueError(f'fit is "{self.fit}", which needs a resolution')
        for one, other in (("fps", "max_stride"), ("pixels", "resolution")):
            if getattr(self, one) is not None and getattr(self, other) is not None:
                raise ValueError(f"{one} and {other} are both set; keep one")

    @property
    def frame_counts(self) -> tuple[int, ...]:
        """A clip may have so many frames. With none, it takes all."""
        if self.num_frames is None or self.every_frame:
            return ()
        return (self.num_frames,) if isinstance(self.num_frames, int) else self.num_frames

    @property
    def screens_clips(self) -> bool:
        """Whether each video is scanned, and its clips that are black, frozen or too short are left out."""
        return bool(self.scenes or self.fps or self.pixels) or isinstance(self.num_frames, tuple)


class TtsSettings(Section, frozen=True):
    """This is for the task `tts`."""

    codes: Literal["codebooks", "ids"] = "codebooks"  # Whether a batch has codes beside the text, or as its tokens.


class EncodeSettings(Section, frozen=True):
    """These name neural encoders, each by a hub id or a folder. `ID@COMMIT` takes another revision."""

    audio: Text | None = None  # An audio codec of transformers, for the task `tts`.
    codebooks: Count | None = None  # How many of its codebooks to keep. Unset, it is all.
    peak: Annotated[float, Meta(gt=0, le=1)] | None = None  # Scale each clip's peak to this before it is encoded.
    video: Text | None = None  # A VAE of diffusers, or a pipeline that has one, for the task `clips`.
    text: Text | None = None  # A text encoder, or a pipeline that has one, for the captions of clips.
    keep_pixels: bool = False  # Store the pixels too, beside their latents.
    dtype: Literal["float32", "bfloat16"] = "float32"  # What the encoders compute in.
    device: Text = "auto"  # `"auto"` takes every GPU, or else the CPU. Or a device of torch, such as `"cuda:1"`.

    @property
    def roles(self) -> list[str]:
        return [role for role in ("audio", "video", "text") if getattr(self, role) is not None]


class ChunkSettings(Section, frozen=True):
    """These are for models that read a long sample chunk by chunk."""

    max_tokens: Count | None = None  # The longest chunk. Unset, it is `pack.seq_len`.
    focus_size: Annotated[int, Meta(ge=1, le=64)] = 1  # The side of a pooled block, in tokens.
    focus_pool: Literal["mean", "start", "center", "end"] = "mean"  # Which token of a block stands for it.
    pool_time: bool = False  # Whether a block also spans `focus_size` time steps.

    @property
    def is_set(self) -> bool:
        return self != ChunkSettings()


class SplitSettings(Section, frozen=True):
    """Rows may be held out for validation."""

    validation: Annotated[float, Meta(ge=0, lt=1)] = 0.0  # The share of the training rows to hold out.
    # What becomes of a training sample whose picture or video is a near copy of a validation sample's.
    near_copies: Literal["drop", "keep"] = "drop"


class BucketSettings(Section, frozen=True):
    """These decide which samples may share a pack, and cut padded batches."""

    group_by: str | None = None  # A text field, or a dotted path to one. A pack never mixes its values.
    by: Literal["tokens", "duration"] | None = None  # A sample's size. Unset, it is tokens, or duration for `asr`.
    count: Annotated[int, Meta(ge=1, le=10_000)] = 1  # The number of length buckets, in the padded layout.
    min: NonNegative | None = None  # The lowest edge. Shorter samples are rejected.
    max: Positive | None = None  # The highest edge. Longer samples are rejected.
    spacing: Literal["even", "quantile"] = "even"  # How the edges between those are placed.
    order: Literal["sorted", "random"] = "sorted"  # Whether a batch takes neighbours in length.
    budget: Positive | None = None  # A padded batch's size times its longest sample. Unset: `pack.seq_len`, or 200 s.
    max_samples: Count | None = None  # The most samples in a batch or a pack. For `clips` the default is 4.
    drop_last: bool = False  # Reject the samples of each bucket's incomplete batch.

    def __post_init__(self) -> None:
        self._check_order("min", "max")


class PackSettings(Section, frozen=True):
    """A pack is one micro-batch."""

    seq_len: Count = 8192  # The tokens in a pack, and the longest sample.
    layout: Literal["packed", "padded"] | None = None  # Whether samples are joined into one row, or get a row each.
    align: Count | None = None  # Each sample is padded to a multiple of this. For packed composed models it is 64.
    # `"error"` stops the build, and a side cuts there, but never within media.
    overlong: Literal["reject", "error", "right", "left"] = "reject"
    order: Literal["shuffled", "manifest"] = "shuffled"  # `"manifest"` keeps row order, at a lower fill.
    max_samples: Count | None = None  # The most samples in a pack.
    max_visual_tokens: Count | None = None  # The most image and video tokens in a pack, for the encoder's memory.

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
    """These keys stand at the top of a recipe."""

    model: str | None = None  # A hub id or a folder, of a model or an adapter. Only settings and tokenizer are read.
    task: str = "sft"  # What is made of a row.
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0  # It decides the packs, their order and the choice of windows.
    sources: tuple[SourceSettings, ...] = ()
    fields: dict[str, str | tuple[str, ...]] = {}  # The manifest's own names for the fields that a task reads.
    rows: RowSettings = RowSettings()
    image: ImageSettings = ImageSettings()
    video: VideoSettings = VideoSettings()
    audio: AudioSettings = AudioSettings()
    composed: ComposedSettings = ComposedSettings()
    media: MediaSettings = MediaSettings()
    decode: DecodeSettings = DecodeSettings()
    prompt: PromptSettings = PromptSettings()
    clips: ClipSettings = ClipSettings()
    tts: TtsSettings = TtsSettings()
    encode: EncodeSettings = EncodeSettings()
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
