"""A trial's samples are made twice: as a build and the loader would make them, and by the processor alone."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import msgspec
import numpy as np
import torch
from PIL import Image
from transformers import AutoTokenizer

from mmprep.config.recipe import ImageSettings, PackSettings, Recipe, VideoSettings
from mmprep.errors import UsageError
from mmprep.io.types import Kind
from mmprep.media.types import Plan, Size, VideoProbe, video_metadata
from mmprep.media.video.timeline import Timeline
from mmprep.models.base import Item
from mmprep.models.batch_formats import TYPE_SHIFT, Arrangement, StoredTokens
from mmprep.models.pixels import PixelOutput
from mmprep.models.processor.family import ProcessorFamily
from mmprep.models.processor.running import first_line, runner_for
from mmprep.oracles.base import Case
from mmprep.oracles.processor import ProcessorReference
from mmprep.rows.parsed import Conversation, Turn
from mmprep.text.chat import ChatEncoder
from mmprep.text.encoded import Encoded
from mmprep.text.export_script import describe
from mmprep.text.settings import TokenizerInfo, TokenSettings
from mmprep.text.tokenizer import Tokenizer

_FPS = 12.0
_FRAMES = 52


@dataclass(frozen=True, eq=False)
class TrialItem:
    plan: Plan
    decoded: np.ndarray  # as a build would decode it
    whole: np.ndarray | None = None  # all of a video's frames, if the processor is to choose among them itself


Sample = tuple[TrialItem, ...]  # A trial's sample has this media, and a text that is made up for it.


@dataclass(frozen=True)
class TrialMedia:
    """These items are of one kind."""

    first: TrialItem
    alike: TrialItem  # of the first's size and length
    unlike: TrialItem
    blank: TrialItem


def trial_media(family: ProcessorFamily, kind: Kind) -> TrialMedia:
    if kind == "image":
        first, alike, unlike, blank = (
            TrialItem(family.plan_image(size, ImageSettings(), 1.0), _frames(1, size, seed))
            for seed, size in enumerate([(300, 460), (300, 460), (700, 250), (112, 112)])
        )
    elif kind == "video":
        first, alike, unlike, blank = (
            _video(family, size, seed, count)
            for seed, (size, count) in enumerate([((120, 160), 4), ((120, 160), 4), ((220, 120), 6), ((112, 112), 4)])
        )
    else:
        first, alike, unlike, blank = (
            _audio(family.sample_rate or 16_000, seconds, seed) for seed, seconds in enumerate([1.3, 1.3, 2.9, 1.0])
        )
    return TrialMedia(first, alike, unlike, TrialItem(blank.plan, np.zeros_like(blank.decoded)))


def sampled_by_processor(family: ProcessorFamily) -> TrialItem:
    """Return a video whose frames are chosen by the processor's own rule."""
    return _video(family, (120, 160), 4, None)


def awkward_item(family: ProcessorFamily, kind: Kind) -> TrialItem:
    """Return an image or a video whose sides and length divide by nothing, so that any padding shows."""
    if kind == "video":
        return _video(family, (83, 197), 5, 3)
    return TrialItem(family.plan_image(size := (173, 881), ImageSettings(), 1.0), _frames(1, size, 5))


def _video(family: ProcessorFamily, size: Size, seed: int, count: int | None) -> TrialItem:
    timeline, whole = Timeline.between(VideoProbe(size, _FRAMES, _FPS), None, None), _frames(_FRAMES, size, seed)
    plan, _ = family.plan_video(timeline, VideoSettings(num_frames=count), 1.0)
    return TrialItem(plan, whole[list(plan.frame_indices)], None if count else whole)


def _frames(count: int, size: Size, seed: int) -> np.ndarray:
    """Return waves of colour that move from frame to frame, and differ between the channels."""
    rates = np.random.default_rng(seed).uniform(0.02, 0.2, (3, 3)) * [[8], [1], [1]]
    times, rows, columns = np.ogrid[:count, : size[0], : size[1]]
    waves = [np.sin(along_time * times + down * rows + across * columns) for along_time, down, across in rates.T]
    return np.rint(127.5 + 127.5 * np.stack(waves, -1)).astype(np.uint8)


def _audio(rate: int, seconds: float, seed: int) -> TrialItem:
    count = round(rate * seconds)
    tone = 8000 * np.sin(np.arange(count) * (0.05 + 0.02 * seed)) + np.random.default_rng(seed).normal(0, 1000, count)
    return TrialItem(
        Plan("audio", sample_rate=rate, samples=count, duration_seconds=count / rate), tone.astype(np.int16)
    )


# The same resize may round a few pixels the other way when it is given a picture, and not a tensor.
_MIN_PSNR = 45
_TOLERANCE = 1e-3


class DifferenceError(Exception):
    """What mmprep would make is not what the processor makes, or the processor makes nothing."""


def conversation(sample: Sample, variant: int = 0) -> Conversation:
    """Return a conversation about the sample's media. Each variant has another length."""
    more = " And what else, 12 or 13?" * variant
    turns = [Turn("user", [*range(len(sample)), f"What is this?{more}"]), Turn("assistant", ["It's a trial."])]
    return Conversation([*turns, Turn("user", ["Are you sure?"])])


class Calibration:
    def __init__(self, folder: str, recipe: Recipe, template: str, family: ProcessorFamily) -> None:
        self.runner, self.template = runner_for(folder), template
        prompt = msgspec.structs.replace(recipe.prompt, response_prefix="")
        self._recipe = Recipe(prompt=prompt, pack=PackSettings(seq_len=1 << 30))
        self.reference = ProcessorReference(family, self._recipe, folder)
        try:
            described = describe(AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True))
        except (Exception, SystemExit) as error:
            raise UsageError(
                f"its tokenizer cannot be used ({first_line(error)}). Save it as tokenizer.json."
            ) from None
        definition = described.pop("tokenizer")
        self.tokenizer = Tokenizer(definition, msgspec.convert(described | {"file": ""}, TokenizerInfo))
        self._stored: dict[tuple[TrialItem, Plan], np.ndarray] = {}
        self.theirs = cache(self._theirs)

    def render(self, sample: Sample, variant: int = 0) -> str:
        """Return what the processor's `apply_chat_template` writes."""
        plans = [item.plan for item in sample]
        case = Case(conversation(sample, variant), [plan.kind for plan in plans], plans, True, self.template)
        try:
            return self.reference.render(case) or ""
        except Exception as error:
            raise DifferenceError(f"the chat template fails ({first_line(error)})") from error

    def _theirs(self, samples: tuple[Sample, ...], first_variant: int = 0) -> dict[str, Any]:
        """Return the processor's own padded batch."""
        texts = [self.render(sample, number) for number, sample in enumerate(samples, first_variant)]
        options = self.reference.text_options(texts[0])
        options |= {"padding": True, "padding_side": "right"} if len(samples) > 1 else {}
        if len(samples) > 1 and any(item.plan.kind == "audio" for sample in samples for item in sample):
            # On its own, `padding` would also reach the feature extractor, and undo its padding to a fixed window.
            options = {"text_kwargs": options, "return_tensors": options.pop("return_tensors")}
        processor = self.reference.processor if any(samples) else self.reference.tokenizer
        try:
            with warnings.catch_warnings(action="ignore"):
                result = processor(text=texts, **options, **_media_arguments(samples))
        except Exception as error:
            raise DifferenceError(f"the processor fails ({first_line(error)})") from error
        return {key: value for key, value in result.items() if value is not None}

    def encoder(self, family: ProcessorFamily) -> ChatEncoder:
        settings = TokenSettings.of(self._recipe, family, self.tokenizer.info, self.template)
        return ChatEncoder(self.tokenizer, family, settings)

    def encoded(self, family: ProcessorFamily, sample: Sample, variant: int = 0) -> Encoded:
        plans = family.finish_plans([item.plan for item in sample])
        return self.encoder(family).for_generation(conversation(sample, variant), plans)[0]

    def items(self, family: ProcessorFamily, sample: Sample) -> list[Item]:
        plans = family.finish_plans([item.plan for item in sample])
        for item, plan in zip(sample, plans, strict=True):
            if (item, plan) not in self._stored:
                self._stored[item, plan] = family.to_store(plan, item.decoded)
        return [(plan, self._stored[item, plan]) for item, plan in zip(sample, plans, strict=True)]

    def ours(
        self, family: ProcessorFamily, samples: Sequence[Sample], layout: Literal["packed", "padded"] = "padded"
    ) -> dict[str, Any]:
        """Return the batch that the loader would give, without its labels."""
        encoded = [self.encoded(family, sample, number) for number, sample in enumerate(samples)]
        tokens = StoredTokens.joined([_as_stored(each, family.position_rows) for each in encoded])
        inputs = family.batch_format.token_inputs(
            tokens, Arrangement(kind=layout, pad_token_id=self.tokenizer.info.pad_token_id)
        )
        inputs |= family.batch_inputs([self.items(family, sample) for sample in samples], PixelOutput(), alone=False)
        for key in ("labels", *family.transformers_support.unwanted_keys()):
            inputs.pop(key, None)
        return {key: torch.from_numpy(each) if isinstance(each, np.ndarray) else each for key, each in inputs.items()}

    def check(self, family: ProcessorFamily, *samples: Sample) -> None:
        """Raise `DifferenceError` unless our padded batch of these samples is the processor's."""
        theirs, ours = self.theirs(samples), self.ours(family, samples)
        if "input_ids" not in theirs:
            raise DifferenceError("the processor gives no input_ids")
        is_token = ours["attention_mask"].bool()
        if (
            ours["input_ids"].shape != theirs["input_ids"].shape
            or (ours["input_ids"] != theirs["input_ids"])[is_token].any()
        ):
            raise DifferenceError(self._first_other_token(ours["input_ids"], theirs["input_ids"]))
        if extra := ours.keys() - theirs.keys() - family.token_arguments.keys() - {"attention_mask", "use_cache"}:
            raise DifferenceError(f"the processor gives no {min(extra)} for a whole sample")
        for key in theirs.keys() - {"input_ids"}:
            if key in family.token_arguments and theirs[key].shape == is_token.shape:
                require_equal(key, ours[key][is_token], theirs[key][is_token])
            else:
                require_equal(key, ours.get(key), theirs[key])

    def _first_other_token(self, ours: torch.Tensor, theirs: torch.Tensor) -> str:
        our_ids, their_ids = ours.flatten().tolist(), theirs.flatten().tolist()
        pairs = enumerate(zip(our_ids, their_ids, strict=False))
        place = next((place for place, (one, other) in pairs if one != other), min(len(our_ids), len(their_ids)))
        our_text, their_text = (self.reference.tokenizer.decode(ids[place : place + 4]) for ids in (our_ids, their_ids))
        return f"input_ids differ from token {place} on, where the processor has {their_text!r} for our {our_text!r}"


def require_equal(key: str, ours: torch.Tensor | None, theirs: Any) -> None:
    if ours is None or not isinstance(theirs, torch.Tensor):
        raise DifferenceError(f"the processor's {key} cannot be reproduced")
    if ours.shape != theirs.shape:
        raise DifferenceError(f"{key} has the shape {list(ours.shape)}, and the processor's {list(theirs.shape)}")
    if not theirs.is_floating_point():
        is_equal = torch.equal(ours, theirs)
    elif "pixel" in key and theirs.numel():
        span, error = theirs.max() - theirs.min(), (ours.float() - theirs.float()).square().mean().sqrt()
        is_equal = bool(error <= span * 10 ** (-_MIN_PSNR / 20))
    else:
        is_equal = torch.allclose(ours.float(), theirs.float(), rtol=_TOLERANCE, atol=_TOLERANCE)
    if not is_equal:
        raise DifferenceError(f"{key} has other values than the processor's")


def _as_stored(encoded: Encoded, rows: int) -> StoredTokens:
    length = len(encoded.ids)
    positions = np.tile(np.arange(length), (rows, 1)) if encoded.positions is None else encoded.positions
    return StoredTokens(np.array([length]), encoded.ids, encoded.types << TYPE_SHIFT, positions.T if rows else None)


def _media_arguments(samples: Sequence[Sample]) -> dict[str, Any]:
    """Return the media as a user would pass it: pictures by sample, videos as arrays, and audio as floats."""
    arguments: dict[str, Any] = {}
    images = [[Image.fromarray(item.decoded[0]) for item in sample if item.plan.kind == "image"] for sample in samples]
    if any(images):
        arguments["images"] = images
    items = [item for sample in samples for item in sample]
    if videos := [item for item in items if item.plan.kind == "video"]:
        metadata = [video_metadata(item.plan) for item in videos]
        if videos[0].whole is None:
            arguments |= {"videos": [item.decoded for item in videos], "do_sample_frames": False}
        else:
            arguments["videos"] = [item.whole for item in videos]
            height, width = videos[0].plan.source_size
            metadata = [each | {"frames_indices": None, "height": height, "width": width} for each in metadata]
        arguments["video_metadata"] = metadata
    if audio := [item.decoded / np.float32(32768) for item in items if item.plan.kind == "audio"]:
        arguments["audio"] = audio
    return arguments
