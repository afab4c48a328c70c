"""The thinkers of Qwen2.5-Omni and Qwen3-Omni take Qwen-VL's images and videos, audio, and videos with their sound.

The processor orders a video's and its track's tokens in float64, and the model orders their positions in float32.
Each is followed in its own precision, so that both are what the model gets when it is served.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, ClassVar, Self

import numpy as np
from msgspec.structs import replace

from mmprep.codes import Reason
from mmprep.config.checkpoint import Checkpoint
from mmprep.config.recipe import ChunkSettings, Recipe
from mmprep.errors import RowError
from mmprep.media.types import Plan
from mmprep.models.base import Arrays, Expansion, Family, Item, TokenText
from mmprep.models.batch_formats import TransformersFormat
from mmprep.models.log_mel import LogMel
from mmprep.models.pixels import PixelOutput
from mmprep.models.qwen.omni_time import (
    FloatPositionsFormat,
    chunk_numbers,
    counting,
    grid_positions,
    last_stretch,
    stored_positions,
)
from mmprep.models.qwen.vl import Qwen2VL
from mmprep.models.transformers_versions import TransformersSupport

_MAX_LAG_SECONDS = 0.25


def _with_tracks(plans: Sequence[Plan]) -> Iterator[tuple[Plan, Plan | None]]:
    """Yield each item that is no sound track, with its track if it has one."""
    for plan, following in zip(plans, [*plans[1:], None], strict=False):
        if not plan.is_track:
            yield plan, following if following and following.is_track else None


class QwenOmni(Qwen2VL, frozen=True, kw_only=True):
    """This is what the two thinkers share. Positions are worked out in float32, step by step as the model does."""

    kinds = ("image", "video", "audio")
    batch_format = TransformersFormat()
    transformers_support = TransformersSupport(batches_since=(5, 27))  # In 4.57, clips hear each other.
    wrappers_share_positions: ClassVar[bool]  # whether the two tokens on each side of a video with sound count as one

    features: LogMel
    audio_token_id: int
    audio_start: str
    audio_end: str
    positions_per_second: float

    @classmethod
    def _model_config(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        config = checkpoint.config.get("thinker_config", checkpoint.config)
        return config | {key.replace("_token_index", "_token_id"): value for key, value in config.items()}

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, **more: Any) -> Self:
        config, tokens = cls._model_config(checkpoint), checkpoint.json("tokenizer_config.json")
        if isinstance(extra := tokens.get("extra_special_tokens"), dict):
            tokens = extra | tokens
        return super().from_checkpoint(
            checkpoint,
            features=LogMel.from_checkpoint(checkpoint),
            audio_token_id=config["audio_token_id"],
            audio_start=tokens["audio_bos_token"],
            audio_end=tokens["audio_eos_token"],
            positions_per_second=config.get("position_id_per_seconds", 25),
            **more,
        )

    def with_chunks(self, chunks: ChunkSettings) -> Self:
        return Family.with_chunks(self, chunks)

    def resolve(self, recipe: Recipe) -> Recipe:
        return self.features.at_its_rate(super().resolve(recipe), self.title)

    # Planning

    def plan_track(self, plan: Plan, lag_seconds: float) -> Plan:
        if abs(lag_seconds) > _MAX_LAG_SECONDS:
            raise RowError(
                Reason.SOUND_NOT_INTERLEAVED,
                f"its sound starts {abs(lag_seconds):.2f} s {'after' if lag_seconds > 0 else 'before'} its picture, "
                f'and {self.title} takes them to start together. Give a "video_start" above 0 at which both run.',
            )
        return replace(plan, is_track=True)

    def finish_plans(self, plans: list[Plan]) -> list[Plan]:
        if len({track is None for plan, track in _with_tracks(plans) if plan.kind == "video"}) > 1:
            raise RowError(
                Reason.SOUND_NOT_INTERLEAVED,
                f"one of its videos has sound and another has none, and {self.title} takes the sound of all of a "
                "sample's videos or of none. Give the silent one a sound track, or turn off video.with_audio.",
            )
        return plans

    def _audio_tokens(self, plan: Plan) -> int:
        raise NotImplementedError

    def media_tokens(self, plan: Plan) -> int:
        return self._audio_tokens(plan) if plan.kind == "audio" else super().media_tokens(plan)

    # Tokens

    def media_token_ids(self) -> dict[str, int]:
        return super().media_token_ids() | {"audio": self.audio_token_id}

    def control_texts(self, token_text: TokenText) -> list[str]:
        return [*super().control_texts(token_text), self.audio_start, self.audio_end]

    def expand(self, plan: Plan, token_text: TokenText) -> list[Expansion]:
        """The model counts on the tokens around an item, so a template may not write the bare one."""
        if plan.kind == "audio":
            marker = self.audio_start + token_text(self.audio_token_id) + self.audio_end
        else:
            marker = self._markers(plan, token_text)[0]
        return [Expansion({"type": plan.kind}, (marker,), None, (self.media_tokens(plan),))]

    def expand_all(self, plans: Sequence[Plan], token_text: TokenText) -> list[list[Expansion]]:
        expansions = []
        for plan, track in _with_tracks(plans):
            expansions += (
                [self.expand(plan, token_text)] if track is None else [[self._interleaved(plan, track, token_text)], []]
            )
        return expansions

    def _interleaved(self, video: Plan, track: Plan, token_text: TokenText) -> Expansion:
        steps, count = self.grid(video)[0], self.media_tokens(video)
        times = np.arange(steps).repeat(count // steps) * self._seconds_per_step(video) * self.positions_per_second
        ranks = np.concatenate([self._ranks(times), self._ranks(np.arange(self.media_tokens(track)))])
        of_track = (np.argsort(ranks, kind="stable") >= count).astype(int).tolist()
        owners, runs = zip(*((owner, len(list(run))) for owner, run in groupby(of_track)), strict=True)
        pads = token_text(self.video_token_id), token_text(self.audio_token_id)
        text = self.audio_start + "".join(pads[owner] for owner in owners) + self.audio_end
        (plain,) = self.expand(video, token_text)
        return dataclasses.replace(plain, text=plain.markers[0].replace(pads[0], text), runs=runs, owners=owners)

    def _seconds_per_step(self, plan: Plan) -> float:
        return self.temporal_patch_size / plan.achieved_fps

    def _ranks(self, times: np.ndarray) -> np.ndarray:
        """Return what tokens at these times are ordered by. Of equal ranks, the video's go first."""
        raise NotImplementedError

    # Positions

    def _run_times(self, plan: Plan) -> np.ndarray:
        seconds = np.float32(self._seconds_per_step(plan) if plan.kind == "video" else 0)
        return np.arange(self.grid(plan)[0], dtype=np.float32) * seconds * np.float32(self.positions_per_second)

    def _own_positions(self, plan: Plan) -> np.ndarray:
        if plan.kind == "audio":
            return counting(self.media_tokens(plan))
        _, rows, columns = self.grid(plan)
        return grid_positions(self._run_times(plan), rows // self.merge_size, columns // self.merge_size)

    def _merged_positions(self, video: np.ndarray, track: np.ndarray) -> tuple[np.ndarray, slice]:
        """Return the positions of both in their order, and those among them that what follows counts on from."""
        raise NotImplementedError

    def positions(self, length: int, runs: Sequence[tuple[int, Plan]]) -> np.ndarray:
        """Only the dummy sample asks for these, and nothing is learnt from it."""
        return stored_positions([counting(length)])

    def positions_of(
        self, ids: np.ndarray, types: np.ndarray, runs: Sequence[tuple[int, Plan]], plans: Sequence[Plan]
    ) -> np.ndarray:
        starts = np.flatnonzero(np.diff(types > 0, prepend=False))[::2].tolist()
        pieces, done, position = [], 0, np.float32(0)
        for start, (plan, track) in zip(starts, _with_tracks(plans), strict=True):
            wrapper = counting(1 if track is None else 2) * np.float32(not self.wrappers_share_positions)
            text_length = start - wrapper.shape[1] - done
            pieces.append(counting(text_length, float(position)))
            position += np.float32(text_length)
            pieces.append(wrapper + position)
            position += wrapper.max() + np.float32(1)
            media, last = self._own_positions(plan) + position, slice(None)
            if track is not None:
                media, last = self._merged_positions(media, self._own_positions(track) + position)
            pieces += [media, wrapper + (media[:, last].max() + np.float32(1))]
            position, done = pieces[-1].max() + np.float32(1), start + media.shape[1] + wrapper.shape[1]
        return stored_positions([*pieces, counting(len(ids) - done, float(position))])

    # Tensors

    def _audio_features(self, clips: Sequence[Item], *, alone: bool) -> tuple[np.ndarray, np.ndarray]:
        raise NotImplementedError

    def media_inputs(self, items: Sequence[Item], output: PixelOutput, *, alone: bool) -> Arrays:
        inputs = super().media_inputs(items, output, alone=alone)
        if seconds := [self._seconds_per_step(plan) for plan, _ in items if plan.kind == "video"]:
            inputs["video_second_per_grid"] = np.array(seconds, np.float32)
        if clips := [item for item in items if item[0].kind == "audio"]:
            inputs["input_features"], inputs["feature_attention_mask"] = self._audio_features(clips, alone=alone)
        if alone and any(plan.is_track for plan, _ in clips):  # The model reads it only to work out positions.
            inputs["use_audio_in_video"] = True
        return inputs

    def engine_arguments(self, plans: Sequence[Plan]) -> dict[str, Any]:
        if not (rates := [plan.achieved_fps for plan in plans if plan.kind == "video"]):
            return {}
        has_tracks = any(plan.is_track for plan in plans)
        return {"fps": rates[0] if len(set(rates)) == 1 else rates, "use_audio_in_video": has_tracks}

    # Serving and checks

    def processor_settings(self) -> dict[str, Any]:
        timing = {"position_id_per_seconds": self.positions_per_second}
        return super().processor_settings() | self.features.processor_settings() | timing


class Qwen25Omni(QwenOmni, frozen=True, kw_only=True, tag="qwen2_5_omni"):
    """A video and its sound take turns in chunks of time."""

    title = "Qwen2.5-Omni"
    model_types = ("qwen2_5_omni", "qwen2_5_omni_thinker")
    boxes_in_pixels = True
    wrappers_share_positions = True

    seconds_per_chunk: float

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, **more: Any) -> Self:
        seconds = cls._model_config(checkpoint).get("seconds_per_chunk", 2)
        return super().from_checkpoint(checkpoint, seconds_per_chunk=seconds)

    def audio_window(self) -> int | None:
        return self.features.max_samples

    def _audio_tokens(self, plan: Plan) -> int:
        return (self.features.frames(plan.samples) + 1) // 4

    def _ranks(self, times: np.ndarray) -> np.ndarray:
        return chunk_numbers(times, int(self.positions_per_second * self.seconds_per_chunk))

    def _run_times(self, plan: Plan) -> np.ndarray:
        return np.floor(super()._run_times(plan))

    def _merged_positions(self, video: np.ndarray, track: np.ndarray) -> tuple[np.ndarray, slice]:
        chunks = np.concatenate([self._ranks(each[0] - each[0, 0]) for each in (video, track)])
        order = np.argsort(chunks, kind="stable")
        return np.hstack([video, track])[:, order], last_stretch(order >= video.shape[1], chunks[order])

    def _audio_features(self, clips: Sequence[Item], *, alone: bool) -> tuple[np.ndarray, np.ndarray]:
        """The processor pads each clip to five minutes. A batch leaves out that silence, which the model drops."""
        features, waveforms = self.features, [waveform for _, waveform in clips]
        if not alone:
            heard = features.frames(max(map(len, waveforms)) + 2 * features.window) * features.hop
            features = replace(features, max_samples=min(heard, features.max_samples))
        return features(waveforms)

    def processor_settings(self) -> dict[str, Any]:
        return super().processor_settings() | {"seconds_per_chunk": self.seconds_per_chunk}


class Qwen3Omni(QwenOmni, frozen=True, kw_only=True, tag="qwen3_omni"):
    """A video and its sound are merged token by token, and positions in time are not rounded."""

    title = "Qwen3-Omni"
    model_types = ("qwen3_omni_moe", "qwen3_omni_moe_thinker")
    batch_format = FloatPositionsFormat()
    wrappers_share_positions = False

    block_frames: int  # The audio encoder convolves this many frames of features at a time.

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, **more: Any) -> Self:
        half = cls._model_config(checkpoint).get("audio_config", {}).get("n_window", 50)
        return super().from_checkpoint(checkpoint, block_frames=2 * half)

    def finish_plans(self, plans: list[Plan]) -> list[Plan]:
        """The processor pads a sample's clips to its longest, which can give each of the others one more frame."""
        longest = max((plan.samples for plan in plans), default=0)
        plans = super().finish_plans(plans)
        return [replace(plan, padded_samples=longest) if 0 < plan.samples < longest else plan for plan in plans]

    def shape_key(self, plans: Sequence[Plan]) -> int:
        """The encoder pads blocks to the longest in a batch, and hears that. So audio shorter than one keeps apart."""
        longest = max((self._frames(plan) for plan in plans if plan.kind == "audio"), default=0)
        return longest if longest < self.block_frames else 0

    def _frames(self, plan: Plan) -> int:
        return min(self.features.frames(plan.samples), (plan.padded_samples or plan.samples) // self.features.hop)

    def _audio_tokens(self, plan: Plan) -> int:
        blocks, rest = divmod(self._frames(plan), self.block_frames)
        return 13 * blocks + math.ceil(rest / 8)  # The model has both numbers built in.

    def _ranks(self, times: np.ndarray) -> np.ndarray:
        return times

    def _merged_positions(self, video: np.ndarray, track: np.ndarray) -> tuple[np.ndarray, slice]:
        both = np.hstack([video, track])
        order = np.argsort(both[0], kind="stable")
        return both[:, order], last_stretch(order >= video.shape[1])

    def _audio_features(self, clips: Sequence[Item], *, alone: bool) -> tuple[np.ndarray, np.ndarray]:
        """Each clip's features are those that it has in its own sample, whatever else the batch holds."""
        made = [replace(self.features, max_samples=plan.padded_samples or len(data))([data]) for plan, data in clips]
        width = max(mask.shape[1] for _, mask in made)
        features, masks = (
            np.zeros((len(made), self.features.mels, width), np.float32),
            np.zeros((len(made), width), "i4"),
        )
        for row, (own, mask) in enumerate(made):
            features[row, :, : mask.shape[1]], masks[row, : mask.shape[1]] = own[0], mask[0]
        return features, masks

    def processor_settings(self) -> dict[str, Any]:
        return super().processor_settings() | {"n_window": self.block_frames // 2}
