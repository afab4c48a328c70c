"""What a model family supplies. An instance holds a checkpoint's facts, and is stored in dataset.json."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, ClassVar, Self

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from mmprep.checkpoint import Checkpoint
from mmprep.codes import SampleWarning, WarningCode
from mmprep.errors import UsageError
from mmprep.families.pixels import Normalization, PixelOutput
from mmprep.media.timeline import Timeline, spread_indices
from mmprep.media.types import Kind, Plan, Size, View
from mmprep.recipe.schema import ChunkSettings, ImageSettings, Recipe, VideoSettings

Spell = Callable[[int], str]  # token id → its text
Item = tuple[Plan, np.ndarray]
Arrays = dict[str, np.ndarray]
PIXEL_KEYS = ("image.min_pixels", "video.min_pixels", "video.max_pixels", "video.total_pixels", "image.max_pixels")
TOKEN_TYPES: dict[Kind, int] = {"image": 1, "video": 2, "audio": 3}


@dataclass(frozen=True)
class Expansion:
    """How one media part passes through the chat template, and what then takes its place.

    In `text` each run of media tokens is a single token; `runs` gives their lengths. Tokenizing one token and
    repeating its id is far cheaper than tokenizing thousands.
    """

    part: dict[str, str]  # what the template is given
    markers: tuple[str, ...]  # what the template may write for it, longest first
    text: str | None  # None keeps what the template wrote
    runs: tuple[int, ...]


class Family(Struct, frozen=True, kw_only=True, tag_field="name"):
    title: ClassVar[str]
    model_types: ClassVar[tuple[str, ...]]
    kinds: ClassVar[tuple[Kind, ...]] = ("image", "video")
    tasks: ClassVar[tuple[str, ...]] = ("sft", "prompt")
    shifts_labels: ClassVar[bool] = False  # A label is then the next token, and a sample one token shorter.
    min_audio_tokens: ClassVar[int] = 1
    pixel_keys: ClassVar[tuple[str, ...]] = ("pixel_values",)
    fallback_template: ClassVar[str | None] = None  # for a checkpoint that has none
    default_layout: ClassVar[str] = "packed"
    position_rows: ClassVar[int] = 0  # stored rows, beside the text position
    boxes_in_pixels: ClassVar[bool] = False
    extra_token_inputs: ClassVar[tuple[str, ...]] = ()  # of "mm_token_type_ids" and "seq_idx"

    normalization: Normalization | None = None

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        raise NotImplementedError

    def resolve(self, recipe: Recipe) -> Recipe:
        """Return the recipe with this family's defaults in place of what is not set."""
        if recipe.task not in self.tasks:
            raise UsageError(f'task is "{recipe.task}", and {self.title} is for {" or ".join(self.tasks)}. Change one.')
        if recipe.video.with_audio and "audio" not in self.kinds:
            raise UsageError(f"video.with_audio is set, and {self.title} takes no sound. Use --recipe composed.")
        layout = recipe.pack.layout or (self.default_layout if recipe.task == "sft" else "padded")
        bucket = recipe.bucket
        if layout == "packed" and (bucket.count > 1 or bucket.by == "duration" or bucket.drop_last):
            raise UsageError('Length buckets would ruin the fill of packs. Set pack.layout = "padded", or remove them.')
        if layout == "packed" and bucket.budget is not None:
            raise UsageError('bucket.budget sizes padded batches. Set pack.layout = "padded", or use --seq-len.')
        if bucket.by == "duration" and bucket.budget is None and recipe.task != "asr":
            raise UsageError('bucket.by is "duration". Set bucket.budget, in seconds.')
        return replace(recipe, pack=replace(recipe.pack, layout=layout))

    def with_chunks(self, chunks: ChunkSettings) -> Self:
        """Return the family that sizes media for pooling in blocks."""
        raise UsageError(f"[chunks] is for the Qwen-VL families, not for {self.title}. Remove it.")

    def refuse(self, recipe: Recipe, *keys: str, because: str) -> None:
        for key in keys:
            if attrgetter(key)(recipe) is not None:
                raise UsageError(f"{key} has no meaning for {self.title}, {because}. Remove it.")

    def chat_template(self, checkpoint: Checkpoint) -> str | None:
        return checkpoint.chat_template()

    # Planning. `scale` (0 to 1) asks for about that share of the tokens.

    def plan_image(self, size: Size, settings: ImageSettings, scale: float) -> Plan:
        raise NotImplementedError

    def plan_video(self, timeline: Timeline, settings: VideoSettings, scale: float) -> tuple[Plan, list[SampleWarning]]:
        """Return the plan, and warnings."""
        raise NotImplementedError

    def plan_frame_list(
        self, timeline: Timeline, settings: VideoSettings, scale: float
    ) -> tuple[Plan, list[SampleWarning]]:
        """Plan frame files, which are sampled already: `settings.num_frames` of them are kept."""
        return self.plan_video(timeline, settings, scale)

    def plan_saved_frames(self, plan: Plan, scale: float) -> Plan:
        """Give a size to frames that are sampled and resized already."""
        image = self.plan_image(plan.source_size, ImageSettings(), 1.0)
        return replace(thinned(plan, int(len(plan.frame_indices) * scale)), views=image.views, filter=image.filter)

    def audio_window(self) -> int | None:
        """Return the most samples that the encoder takes, if there is a most."""
        return None

    def media_tokens(self, plan: Plan) -> int:
        raise NotImplementedError

    # Tokens

    def media_token_ids(self) -> dict[str, int]:
        """Return, by kind, the id whose places media features take."""
        return {}

    def pad_texts(self, spell: Spell) -> list[str]:
        """Return what stands for those ids in a render."""
        return [spell(token) for token in self.media_token_ids().values()]

    def control_texts(self, spell: Spell) -> list[str]:
        """Return what must stay plain text when a row's text holds it."""
        return self.pad_texts(spell)

    def expand(self, plan: Plan, spell: Spell) -> list[Expansion]:
        raise NotImplementedError

    def positions(self, length: int, runs: Sequence[tuple[int, Plan]]) -> np.ndarray:
        """Return [position_rows, length]. `runs` gives the start and the plan of each run of media tokens."""
        raise NotImplementedError

    def run_grid(self, plan: Plan) -> tuple[int, int, int]:
        """Return the time steps, rows and columns, in patches, of one run of media tokens. Chunks need them."""
        raise NotImplementedError

    # Tensors

    def normalization_of(self, key: str) -> Normalization:
        """Return how the argument `key`, one of `pixel_keys`, is normalised."""
        assert self.normalization is not None
        return self.normalization

    def dummy_plan(self, kind: Kind) -> Plan:
        """Return the plan of about the smallest input that the encoder takes."""
        if kind == "audio":
            return Plan("audio", samples=1600)
        image = self.plan_image((64, 64), ImageSettings(min_pixels=1, max_pixels=64 * 64), 1.0)
        return (
            image if kind == "image" else replace(image, kind=kind, frame_indices=(0,), source_fps=1.0, source_frames=1)
        )

    def media_inputs(self, items: Sequence[Item], output: PixelOutput, *, alone: bool) -> Arrays:
        """Return the model's media arguments. `alone` asks also for those that only the processor's output has."""
        raise NotImplementedError


def video_plan(timeline: Timeline, indices: list[int], settings: VideoSettings, *views: View, **more: Any) -> Plan:
    """Return the plan that takes these evenly spaced frames."""
    indices = timeline.frames_to_decode(indices, snap_seconds=settings.snap_seconds)
    return Plan(
        "video",
        timeline.size(square_pixels=settings.square_pixels),
        views,
        frame_indices=tuple(indices),
        timestamps_seconds=tuple(timeline.times(indices)),
        source_fps=timeline.fps,
        source_frames=timeline.frames,
        duration_seconds=timeline.duration_seconds,
        **more,
    )


def thinned(plan: Plan, count: int) -> Plan:
    """Keep at most `count` of a plan's frames, and at least one, evenly spaced."""
    frames = len(plan.frame_indices)
    places = spread_indices(first=0, last=frames - 1, count=max(1, min(count, frames)))
    return replace(
        plan,
        frame_indices=tuple(plan.frame_indices[place] for place in places),
        timestamps_seconds=tuple(plan.timestamps_seconds[place] for place in places),
    )


def frame_count_warnings(
    *, asked: float, taken: int, timeline: Timeline, settings: VideoSettings
) -> list[SampleWarning]:
    if timeline.frames < min(int(asked), settings.max_frames or int(asked)):
        return [
            SampleWarning(
                WarningCode.FRAMES_CLAMPED, f"{int(asked)} frames were asked for, and the video has {timeline.frames}"
            )
        ]
    if settings.max_frames is not None and int(asked) > settings.max_frames + 1:
        rate = taken / timeline.duration_seconds
        return [
            SampleWarning(
                WarningCode.FRAMES_CAPPED, f"video.max_frames keeps {taken} of {int(asked)} frames, {rate:.2g} a second"
            )
        ]
    return []


def with_frame_defaults(video: VideoSettings, *, fps: float, min_frames: int, max_frames: int) -> VideoSettings:
    """Fill in the frame settings. A default yields to a value that is set."""
    most = video.max_frames or max(max_frames, video.num_frames or 0, video.min_frames or 0)
    return replace(
        video,
        fps=None if video.num_frames else video.fps or fps,
        min_frames=video.min_frames or min(min_frames, most),
        max_frames=most,
    )


def with_frame_count(video: VideoSettings, default: int) -> VideoSettings:
    """Fill in the frame settings of a family that takes a fixed number of frames unless it is given a rate."""
    if video.fps is None and video.num_frames is None:
        video = replace(video, num_frames=min(max(default, video.min_frames or 0), video.max_frames or default))
    return with_frame_defaults(video, fps=1.0, min_frames=1, max_frames=32)


def frame_count(timeline: Timeline, settings: VideoSettings, scale: float) -> tuple[int, list[SampleWarning]]:
    """Return how many single frames to take, and warnings."""
    asked = settings.num_frames or max(round((settings.fps or 0) * timeline.duration_seconds), settings.min_frames or 1)
    count = min(asked, settings.max_frames or asked, timeline.frames)
    return max(1, int(count * scale)), frame_count_warnings(
        asked=asked, taken=count, timeline=timeline, settings=settings
    )


def with_pixel_defaults(settings: Any, *, min_pixels: int, max_pixels: int) -> Any:
    most = settings.max_pixels or max(max_pixels, settings.min_pixels or 0)
    return replace(settings, min_pixels=settings.min_pixels or min(min_pixels, most), max_pixels=most)
