"""This is the interface of a model family. An instance holds a checkpoint's facts, and is stored in dataset.json."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
from msgspec import Struct, to_builtins
from msgspec.structs import replace

from mmprep.codes import SampleWarning
from mmprep.config.checkpoint import Checkpoint
from mmprep.config.recipe import ChunkSettings, ImageSettings, Recipe, VideoSettings
from mmprep.errors import MmprepError, UsageError
from mmprep.io.types import Kind
from mmprep.media.frames import Change, with_changed_frames
from mmprep.media.frames import Item as Item
from mmprep.media.types import Plan, Size
from mmprep.media.video.timeline import Timeline
from mmprep.models.batch_formats import TYPE_SHIFT, BatchFormat, StoredTokens, TransformersFormat
from mmprep.models.encoder_facts import EncoderFacts
from mmprep.models.pixels import Normalization, PixelOutput
from mmprep.models.sampling import thinned
from mmprep.models.transformers_versions import TransformersSupport
from mmprep.rows.parsed import Transcript

TokenText = Callable[[int], str]  # token id → its text
Arrays = dict[str, Any]  # a model's arguments, before the arrays among them become tensors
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
    # For each run, how many items after this one its own is. Such an item has no expansion, and is cut with this one.
    owners: tuple[int, ...] = ()


class Tokenizer(Protocol):
    """This is what a speech recogniser's family needs of the build's tokenizer."""

    @property
    def languages(self) -> Mapping[str, str]: ...

    def id_of(self, text: str) -> int | None: ...

    def encode(self, text: str) -> Any: ...


class BlockShape(NamedTuple):
    merge_size: int  # the side of a token, in patches
    focus_size: int  # the side of a block, in tokens
    focus_steps: int  # the time steps of a block


class Family(Struct, frozen=True, kw_only=True, tag_field="name", forbid_unknown_fields=True):
    """A family says how a line of models wants its media: which frames, what size, which tokens, which tensors.

    Its `tag` is its name in the registry. Datasets store its fields, so one that is added later needs a default.
    """

    model_types: ClassVar[tuple[str, ...]]  # the values of `model_type` in config.json that it is chosen for
    min_audio_tokens: ClassVar[int] = 1
    fallback_template: ClassVar[str | None] = None  # for a checkpoint that has no chat template
    spare_tokens: ClassVar[tuple[str, ...]] = ()  # Its processor adds them to a tokenizer that lacks them.
    boxes_in_pixels: ClassVar[bool] = False  # of the stored image; otherwise they count from 0 to 1,000
    box_tokens: ClassVar[tuple[str, str, str, str] | None] = None  # that open and close a name, and then a box
    needs_trial: ClassVar[bool] = False  # whether a worker must try the checkpoint's processor before a build

    normalization: Normalization | None = None

    # Most families replace these properties with constants. For some, they depend on the checkpoint.

    @property
    def title(self) -> str:
        """The family's name in messages."""
        raise NotImplementedError

    @property
    def kinds(self) -> tuple[Kind, ...]:
        return ("image", "video")

    @property
    def batch_format(self) -> BatchFormat:
        return TransformersFormat()

    @property
    def transformers_support(self) -> TransformersSupport:
        return TransformersSupport()

    @property
    def default_layout(self) -> str:
        return "packed"

    @property
    def pixel_keys(self) -> tuple[str, ...]:
        """The model's arguments that hold pixels."""
        return ("pixel_values",)

    @property
    def position_rows(self) -> int:
        """How many rows of positions are stored beside the text position."""
        return 0

    @property
    def encoders(self) -> dict[str, EncoderFacts]:
        """The neural encoders that its media passes through in a build, by their keys under [encode]."""
        return {}

    @property
    def added_tokens(self) -> Mapping[int, str]:
        """The names of the control tokens that it puts after the tokenizer's last id."""
        return {}

    @property
    def vocab_size(self) -> int | None:
        """The size that the model's vocabulary must grow to, if the family adds ids."""
        return None

    @classmethod
    def takes(cls, checkpoint: Checkpoint) -> bool:
        """Say whether this is the checkpoint's family. One that no family takes goes to its own processor."""
        return checkpoint.config.get("model_type") in cls.model_types

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        """Read the family's settings from a checkpoint's JSON files."""
        raise NotImplementedError

    def stored_settings(self) -> dict[str, Any]:
        """Return what dataset.json keeps of the family, which is part of the fingerprint."""
        return to_builtins(self)

    def in_folder(self, folder: str) -> Self:
        """Return the family as it works from a checkpoint in `folder`. Most need nothing of that once they are made."""
        return self

    def notes(self) -> list[str]:
        """Return what a build tells the user about the family."""
        return []

    def refusal_of(self, kind: Kind) -> str | None:
        """Return the whole message for a row with a kind of media that is not in `kinds`, if there is a special one."""
        return None

    def resolve(self, recipe: Recipe) -> Recipe:
        """Return the recipe with this family's defaults in place of what is not set. The task's are in it already."""
        return recipe

    def with_chunks(self, chunks: ChunkSettings) -> Self:
        """Return the family that sizes media for pooling in blocks."""
        raise UsageError(f"[chunks] is for the Qwen-VL families, not for {self.title}. Remove it.")

    def refuse(self, recipe: Recipe, *keys: str, because: str) -> None:
        """Raise `UsageError` if the recipe sets one of these keys, which this family would ignore."""
        for key in keys:
            if attrgetter(key)(recipe) is not None:
                raise UsageError(f"{key} has no meaning for {self.title}, {because}. Remove it.")

    def chat_template(self, checkpoint: Checkpoint) -> str | None:
        return checkpoint.chat_template()

    # Planning. `scale` (0 to 1) asks for about that share of the tokens.

    def plan_image(self, size: Size, settings: ImageSettings, scale: float) -> Plan:
        """Return how to resize an image of this upright size."""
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

    def plan_track(self, plan: Plan, lag_seconds: float) -> Plan:
        """Return the plan of audio that is a video's sound track, and starts this long after that video's part."""
        return plan

    def finish_plans(self, plans: list[Plan]) -> list[Plan]:
        """Return a sample's plans once all are known. It comes before `media_tokens`, but for audio."""
        return plans

    def shape_key(self, plans: Sequence[Plan]) -> int:
        """Return a number for a sample's media. Samples whose numbers differ never share a batch."""
        return 0

    def to_store(self, plan: Plan, decoded: np.ndarray) -> np.ndarray:
        """Return what the codec is given of a decoded item."""
        return decoded

    def audio_window(self) -> int | None:
        """Return the most samples that the encoder takes, if there is a most."""
        return None

    def media_tokens(self, plan: Plan) -> int:
        """Return how many of the model's tokens the item takes."""
        raise NotImplementedError

    # Tokens

    def adds_special_tokens(self) -> bool:
        """Say whether a render that lacks the tokenizer's BOS token gets it. A processor adds it, a tokenizer not."""
        return True

    def media_token_ids(self) -> dict[str, int]:
        """Return, by kind, the id whose places media features take."""
        return {}

    def pad_texts(self, token_text: TokenText) -> list[str]:
        """Return what stands for those ids in a render."""
        return [token_text(token) for token in self.media_token_ids().values()]

    def control_texts(self, token_text: TokenText) -> list[str]:
        """Return what must stay plain text when a row's text holds it."""
        return self.pad_texts(token_text)

    def expand(self, plan: Plan, token_text: TokenText) -> list[Expansion]:
        """Return how the item passes through the chat template: usually as one part, or else as one for each frame."""
        raise NotImplementedError

    def expand_all(self, plans: Sequence[Plan], token_text: TokenText) -> list[list[Expansion]]:
        """Return `expand` of each of a sample's items. A family overrides this where they depend on each other."""
        return [self.expand(plan, token_text) for plan in plans]

    def transcript_ids(self, transcript: Transcript, tokenizer: Tokenizer, guard: Callable[[str], str]) -> list[int]:
        """Return all of a decoder's tokens for a transcript. A speech recogniser needs this in place of `expand`."""
        raise NotImplementedError

    def positions(self, length: int, runs: Sequence[tuple[int, Plan]]) -> np.ndarray:
        """Return [position_rows, length]. `runs` gives the start and the plan of each run of media tokens."""
        raise NotImplementedError

    def positions_of(
        self, ids: np.ndarray, types: np.ndarray, runs: Sequence[tuple[int, Plan]], plans: Sequence[Plan]
    ) -> np.ndarray:
        """Return `positions`. A family overrides this one if it needs the tokens, or the plans of the items in them."""
        return self.positions(len(ids), runs)

    def run_grid(self, plan: Plan) -> tuple[int, int, int]:
        """Return the time steps, rows and columns, in patches, of one run of media tokens. Chunks need them."""
        raise NotImplementedError

    def block_shape(self) -> "BlockShape":
        """Return how media tokens are pooled. Chunks need it."""
        raise NotImplementedError

    # Tensors

    def encoder_of(self, kind: Kind) -> Kind:
        """Return which of the model's encoder passes takes this kind of media."""
        return "image" if kind == "video" else kind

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

    def dummy_sample(self, kind: Kind) -> tuple[StoredTokens, Item]:
        """Return a small untrained sample that gives this kind's encoder something to do."""
        plan = self.dummy_plan(kind)
        count = self.media_tokens(plan)
        tokens = StoredTokens(
            np.array([count]),
            np.full(count, self.media_token_ids()[kind]),
            np.full(count, TOKEN_TYPES[kind] << TYPE_SHIFT, np.uint8),
            self.positions(count, [(0, plan)]).T if self.position_rows else None,
            np.zeros(1, np.int64) if self.batch_format.shifts_labels else None,
        )
        return tokens, (plan, np.zeros(plan.shape, np.float32 if kind == "audio" else np.uint8))

    def frame_editor(self) -> Callable[[Item, Change], Item]:
        """Return the function that gives a change the whole frames of a stored image or video."""
        return with_changed_frames

    def batch_inputs(self, samples: Sequence[Sequence[Item]], output: PixelOutput, *, alone: bool) -> Arrays:
        """Return `media_inputs`. A family overrides this one if it must know which sample each item is of."""
        return self.media_inputs([item for items in samples for item in items], output, alone=alone)

    def media_inputs(self, items: Sequence[Item], output: PixelOutput, *, alone: bool) -> Arrays:
        """Return the model's media arguments. `alone` asks also for those that only the processor's output has."""
        raise NotImplementedError

    def engine_takes(self, plan: Plan) -> bool:
        """Return whether a rollout engine can be given the stored item. It takes whole frames, and no tiles."""
        return len(plan.views) <= 1 and all(view.tile is None for view in plan.views)

    def engine_arguments(self, plans: Sequence[Plan]) -> dict[str, Any]:
        """Return what an engine's processor must be told about a sample's media, which the media does not say."""
        return {}

    # Comparing a processor with the family

    def processor_settings(self) -> dict[str, Any]:
        """Return the values that a processor must have to suit this family, by their dotted names on it."""
        return {}

    def processor_arguments(self, plan: Plan) -> dict[str, Any]:
        """Return what makes a processor cut an item as the plan does, whatever its own size limits."""
        return {}


class ShortcutError(MmprepError):
    """A shortcut that a family's trial has proved is wrong for an item of the build. `family` does without it."""

    def __init__(self, cause: str, family: Family) -> None:
        super().__init__(cause, family)
        self.cause, self.family = cause, family
