"""The processor family serves any checkpoint of transformers, as far as its trial has proved it.

Its methods that plan, store and expand run the checkpoint's processor, and so import torch and transformers. Those
that the loader calls work from the stored facts alone, but for `frame_editor`.
"""

import math
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Self

import msgspec
import numpy as np
from msgspec.structs import replace

from mmprep.codes import Reason, SampleWarning
from mmprep.common.hashing import key_of
from mmprep.config.checkpoint import Checkpoint
from mmprep.config.recipe import DecodeSettings, ImageSettings, Recipe, VideoSettings
from mmprep.errors import DatasetError, RowError, UsageError
from mmprep.io.limits import check_sample_frames
from mmprep.io.types import Kind
from mmprep.media.frames import Change
from mmprep.media.processed import ProcessedItem
from mmprep.media.types import Plan, Size, View
from mmprep.media.video.timeline import Timeline, spread_indices
from mmprep.models import sampling
from mmprep.models.base import TOKEN_TYPES, Arrays, Expansion, Item, TokenText
from mmprep.models.batch_formats import FLASH_ATTENTION_KEYS, TYPE_SHIFT, StoredTokens
from mmprep.models.pixels import Normalization, PixelOutput
from mmprep.models.processor.facts import ProcessorFacts, ProcessorFormat
from mmprep.models.processor.joining import joined
from mmprep.models.transformers_versions import TransformersSupport, Unwanted

DEFAULT_FRAMES = 16  # for a processor that would take every frame of a video
_LEAST_SIDE = 56
# These hand a pack's boundaries on to their vision tower. It decides for datasets whose trial ran no flash attention.
_HARMED_BY_BOUNDARIES = ("kimi_k25", "llava", "minimax_m3_vl")
_DUMMY = tuple[list[int], list[int], Plan, bytes]  # ids, token types, and the item


class ProcessorFamily(ProcessorFacts, frozen=True, kw_only=True, tag="processor"):
    model_types = ()
    needs_trial = True

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        folder = str(checkpoint.folder.absolute())
        return cls(model_type=checkpoint.config["model_type"], folder=folder, has_processor=checkpoint.has_processor)

    # What other families state for their whole class depends here on the checkpoint.

    @property
    def title(self) -> str:
        return f"the model type {self.model_type}"

    @property
    def kinds(self) -> tuple[Kind, ...]:
        return tuple(self.media)

    @property
    def batch_format(self) -> ProcessorFormat:
        return ProcessorFormat(token_arguments=self.token_arguments)

    @property
    def transformers_support(self) -> TransformersSupport:
        is_harmed = (
            self.model_type in _HARMED_BY_BOUNDARIES if self.takes_boundaries is None else not self.takes_boundaries
        )
        unwanted = (Unwanted(keys=FLASH_ATTENTION_KEYS),) if is_harmed else ()
        return TransformersSupport(packs_since=self.packs_on or (0, 0), unwanted=unwanted)

    @property
    def default_layout(self) -> str:
        return "packed" if self.packs_on else "padded"

    @property
    def pixel_keys(self) -> tuple[str, ...]:
        return tuple(self.pixel_scales)

    @property
    def position_rows(self) -> int:
        return self.rope_rows

    def stored_settings(self) -> dict[str, Any]:
        return msgspec.json.decode(msgspec.json.encode(replace(self, folder="")))

    def in_folder(self, folder: str) -> Self:
        return replace(self, folder=folder)

    def notes(self) -> list[str]:
        taken = " and ".join(self.media) or "text"
        notes = [f"Its own processor is used, and a trial shows that mmprep repeats it for {taken}."]
        notes += [f"Rows with {kind} are rejected: {why}." for kind, why in self.refused.items()]
        return notes + ([f"Batches are padded, and not packed: {self.why_padded}."] if self.why_padded else [])

    def refusal_of(self, kind: Kind) -> str | None:
        return self.refused.get(kind) and f"{kind} cannot be used with this model: {self.refused[kind]}. Leave it out."

    def resolve(self, recipe: Recipe) -> Recipe:
        because = "whose own processor sizes the media (max_pixels shrinks it before that)"
        self.refuse(recipe, "image.min_pixels", "video.min_pixels", "video.total_pixels", because=because)
        if recipe.decode.store != DecodeSettings().store:
            raise UsageError(f"decode.store has no meaning for {self.title}, whose tensors are stored. Remove it.")
        if recipe.pack.layout == "packed" and not self.packs_on:
            raise UsageError(f"Samples cannot be packed for {self.title}: {self.why_padded}. Remove pack.layout.")
        if recipe.audio.sample_rate not in (None, self.sample_rate):
            raise UsageError(f"audio.sample_rate is not the rate that {self.title} takes. Remove it.")
        if recipe.audio.overlong == "cut":
            raise UsageError(f"audio.overlong needs a known window, and {self.title} states none. Remove it.")
        video, facts = recipe.video, self.media.get("video")
        if facts and (video.fps or video.num_frames or video.min_frames or not facts.samples_frames):
            video = sampling.with_frame_count(video, DEFAULT_FRAMES)
        pack = recipe.pack if self.shares_batches else replace(recipe.pack, max_samples=1)
        return replace(recipe, video=video, pack=pack, audio=replace(recipe.audio, sample_rate=self.sample_rate))

    # Planning

    def plan_image(self, size: Size, settings: ImageSettings, scale: float) -> Plan:
        return Plan("image", size, (_view(size, settings.max_pixels, scale),))

    def plan_video(self, timeline: Timeline, settings: VideoSettings, scale: float) -> tuple[Plan, list[SampleWarning]]:
        size = timeline.size(square_pixels=settings.square_pixels)
        if settings.fps or settings.num_frames:
            count, warnings = sampling.frame_count(timeline, settings, 1.0)
            check_sample_frames(count)
            indices = spread_indices(first=timeline.first, last=timeline.last, count=count)
        else:
            indices, warnings = self._own_frames(timeline, settings, size)
        plan = sampling.video_plan(timeline, indices, settings, _view(size, settings.max_pixels, 1.0))
        plan = sampling.timed_from_start(plan, timeline)
        most = min(int(len(indices) * scale), settings.max_frames or len(indices))
        return (plan if most == len(indices) else sampling.thinned(plan, most)), warnings

    def _own_frames(
        self, timeline: Timeline, settings: VideoSettings, size: Size
    ) -> tuple[list[int], list[SampleWarning]]:
        from mmprep.models.processor.running import ProcessorError, runner_for

        try:
            numbers = runner_for(self.folder).frame_numbers(frames=timeline.frames, fps=timeline.fps, size=size)
        except ProcessorError as error:
            cause = f"the model's processor cannot choose among its {timeline.frames:,} frames ({error})"
            raise RowError(Reason.MEDIA_SHAPE, f"{cause}. Set video.num_frames or video.fps.") from error
        if not numbers or not 0 <= min(numbers) <= max(numbers) < timeline.frames or numbers != sorted(numbers):
            cause = f"the model's processor takes no run of frames from its {timeline.frames:,}"
            raise RowError(Reason.MEDIA_SHAPE, f"{cause}. Set video.num_frames or video.fps.")
        taken = min(len(numbers), settings.max_frames or len(numbers))
        asked = min(len(numbers), timeline.frames)  # It may take a frame twice.
        warnings = sampling.frame_count_warnings(asked=asked, taken=taken, timeline=timeline, settings=settings)
        return [timeline.first + number for number in numbers], warnings

    def finish_plans(self, plans: list[Plan]) -> list[Plan]:
        from mmprep.models.processor import items

        counts = Counter(plan.kind for plan in plans)
        if len(counts) > 1 and not self.mixes_kinds:
            raise _not_in_one_sample(" and ".join(counts))
        finished = [
            items.measured(self, plan, is_batched=counts[plan.kind] > 1 and self.media[plan.kind].depends_on_batching)
            for plan in plans
        ]
        for kind in (kind for kind, count in counts.items() if count > 1):
            if not self.media[kind].takes_several:
                raise _not_in_one_sample(f"several {kind} items")
            if not self.media[kind].joins_any_shapes and len(set(_shapes(finished, kind))) > 1:
                raise _not_in_one_sample(f"{kind} items of different lengths or sizes")
        return finished

    def shape_key(self, plans: Sequence[Plan]) -> int:
        rigid = [_shapes(plans, kind) for kind, facts in self.media.items() if not facts.joins_any_shapes]
        kinds = sorted({plan.kind for plan in plans})
        kinds = [] if self.mixes_samples or kinds == [self.text_joins] else kinds
        return int.from_bytes(key_of(rigid, kinds)[:8]) if any(rigid) or kinds else 0

    def media_tokens(self, plan: Plan) -> int:
        if plan.processed is None:
            return self.media_tokens(self.finish_plans([plan])[0])
        return plan.processed.tokens

    def to_store(self, plan: Plan, decoded: np.ndarray) -> np.ndarray:
        from mmprep.models.processor import items

        return items.processed(self, plan, decoded).to_array()

    # Tokens

    def adds_special_tokens(self) -> bool:
        return self.has_processor

    def media_token_ids(self) -> dict[str, int]:
        return {kind: facts.pad_id for kind, facts in self.media.items()}

    def pad_texts(self, token_text: TokenText) -> list[str]:
        return [facts.pad for facts in self.media.values()]

    def control_texts(self, token_text: TokenText) -> list[str]:
        return list(self.control_tokens)

    def expand_all(self, plans: Sequence[Plan], token_text: TokenText) -> list[list[Expansion]]:
        if not plans:
            return []  # Text alone needs no processor.
        from mmprep.models.processor import items

        return items.expansions(self, plans)

    def positions_of(
        self, ids: np.ndarray, types: np.ndarray, runs: Sequence[tuple[int, Plan]], plans: Sequence[Plan]
    ) -> np.ndarray:
        from mmprep.models.processor import items, rope

        by_token = {key: each.values(ids, types)[None] for key, each in self.token_arguments.items()}
        inputs = items.on_blanks(self, plans).tensors | by_token | {"input_ids": ids[None].astype(np.int64)}
        return rope.rope_positions(self.folder, inputs)

    # Tensors

    def encoder_of(self, kind: Kind) -> Kind:
        """A model runs its tower once for each argument of pixels, so video with its own is an encoder of its own."""
        shares_pixels = "image" in self.media and len(self.pixel_scales) < 2
        return "image" if kind == "video" and shares_pixels else kind

    def normalization_of(self, key: str) -> Normalization:
        """The loader always normalises these pixels itself, so only the scale is ever asked for."""
        return Normalization((self.pixel_scales[key],) * 3, (0.0,) * 3)

    def dummy_plan(self, kind: Kind) -> Plan:
        return self.dummy_sample(kind)[1][0]

    def dummy_sample(self, kind: Kind) -> tuple[StoredTokens, Item]:
        ids, types, plan, item = msgspec.msgpack.decode(zlib.decompress(self.media[kind].dummy), type=_DUMMY)
        positions = np.repeat(np.arange(len(ids))[:, None], self.rope_rows, 1) if self.rope_rows else None
        tokens = StoredTokens(np.array([len(ids)]), np.array(ids), np.array(types, np.uint8) << TYPE_SHIFT, positions)
        return tokens, (plan, np.frombuffer(item, np.uint8))

    def frame_editor(self) -> Callable[[Item, Change], Item]:
        from mmprep.models.processor.pixel_places import FrameEditor

        return FrameEditor(self)

    def batch_inputs(self, samples: Sequence[Sequence[Item]], output: PixelOutput, *, alone: bool) -> Arrays:
        self._refuse_untried([[plan for plan, _ in items] for items in samples])
        tensors = [[ProcessedItem.from_array(stored).tensors for _, stored in items] for items in samples]
        return {key: each.array(output.allocate) for key, each in joined(tensors, self.rules).items()}

    def _refuse_untried(self, samples: list[list[Plan]]) -> None:
        """A dataset's own packs pass. A batch of a user's, or one with a dummy, may hold what the model cannot take."""
        if len(samples) > 1 and (not self.shares_batches or len(set(map(self.shape_key, samples))) > 1):
            raise DatasetError(
                f"These samples cannot share a batch of {self.title}: their media differs in kind or in shape. "
                "Use the dataset's own packs without dummy_media, or batches of one sample."
            )

    def engine_takes(self, plan: Plan) -> bool:
        return False

    # Checks

    def processor_settings(self) -> dict[str, Any]:
        return self.settings


def dummy_bytes(ids: np.ndarray, types: np.ndarray, item: Item) -> bytes:
    """Return a sample of blank media as `KindFacts.dummy` keeps it."""
    assert types.any() and set(types.tolist()) <= {0, TOKEN_TYPES[item[0].kind]}
    return zlib.compress(msgspec.msgpack.encode((ids.tolist(), types.tolist(), item[0], item[1].data)), 9)


def _view(size: Size, max_pixels: int | None, scale: float) -> View:
    """The processor is given the picture as it is, unless a limit on pixels or on tokens asks for a smaller one."""
    pixels = size[0] * size[1]
    factor = math.sqrt(min(pixels, max_pixels or pixels) * scale / pixels)
    factor = min(max(factor, _LEAST_SIDE / min(size)), 1.0)
    return View(((max(int(size[0] * factor), 1), max(int(size[1] * factor), 1)),))


def _shapes(plans: Sequence[Plan], kind: Kind) -> list[str]:
    return [plan.processed.shapes for plan in plans if plan.kind == kind and plan.processed]


def _not_in_one_sample(what: str) -> RowError:
    return RowError(Reason.UNSUPPORTED_MEDIA, f"this model cannot be given {what} in one sample. Split the row.")
