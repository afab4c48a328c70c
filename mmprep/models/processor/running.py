"""A checkpoint's own processor runs here, in a build's worker: on decoded media, or on blanks of the same size."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.video_utils import VideoMetadata

from mmprep.errors import UsageError
from mmprep.io.retry import is_out_of_memory
from mmprep.io.types import Kind
from mmprep.media.processed import Quantisation
from mmprep.media.types import Plan, video_metadata
from mmprep.models.pixels import Normalization

_SEPARATOR = "\ue0f1"  # This character, which has no meaning, stands around each placeholder.
_PARTS: dict[Kind, tuple[str, ...]] = {
    "image": ("image_processor",),
    "video": ("video_processor",),
    "audio": ("audio_processor", "feature_extractor"),
}
_REMEMBERED = 4096


class ProcessorError(Exception):
    """The processor has failed, or has given something that cannot be stored."""


@dataclass(frozen=True)
class Output:
    """This is what the processor made of some media."""

    texts: list[str]  # what took the place of each item's placeholder
    tensors: dict[str, torch.Tensor]  # apart from those that have a value for each token


class _ListeningTokenizer:
    """This notes the text that the processor hands to its tokenizer, in which the placeholders are expanded."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self.heard = tokenizer, ""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)

    def __len__(self) -> int:
        return len(self._tokenizer)

    def __call__(self, text: Any = None, *arguments: Any, **options: Any) -> Any:
        first = text[0] if isinstance(text, list | tuple) and text else text
        if isinstance(first, str) and _SEPARATOR in first:
            self.heard = first
        return self._tokenizer(text, *arguments, **options)


def load_processor(folder: str) -> Any:
    """Return a checkpoint's processor, or its tokenizer if it has none. No code of the checkpoint runs."""
    try:
        return transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except Exception as error:  # Each of transformers' processors may raise anything.
        fix = "Save the model and its processor together again, where every worker can read them"
        if not find_spec("torchvision"):
            fix = 'It may need the extra "processor". In mmprep\'s folder: pip install ".[processor]"'
        raise UsageError(f"its processor cannot be loaded from {folder} ({first_line(error)}). {fix}.") from None


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


@lru_cache(1)
def runner_for(folder: str) -> "Runner":
    return Runner(load_processor(folder))


class Runner:
    def __init__(self, processor: Any) -> None:
        self.processor = processor
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self._listener = _ListeningTokenizer(self.tokenizer)
        if self.tokenizer is not processor:
            processor.tokenizer = self._listener
        self.on_blanks = lru_cache(_REMEMBERED)(self._on_blanks)

    def part(self, kind: Kind) -> Any:
        """Return the part of the processor that takes this kind of media, or None."""
        parts = (getattr(self.processor, name, None) for name in _PARTS[kind])
        return next((part for part in parts if part is not None), None)

    def run(
        self,
        plans: Sequence[Plan],
        markers: Sequence[str],
        media: Sequence[Any],
        by_token: frozenset[str],
        *,
        unscaled: bool = False,
    ) -> Output:
        """Process one sample's media: uint8 tensors [T, 3, H, W], and float32 waveforms.

        `by_token` names the outputs that have a value for each token, which are left out. `unscaled` asks the
        processor not to rescale or normalise pixels.
        """
        by_kind = {
            kind: [each for plan, each in zip(plans, media, strict=True) if plan.kind == kind] for kind in _PARTS
        }
        arguments: dict[str, Any] = {"do_rescale": False, "do_normalize": False} if unscaled else {}
        if by_kind["image"]:
            arguments["images"] = [[frames[0] for frames in by_kind["image"]]]
        if by_kind["video"]:
            metadata = [video_metadata(plan) for plan in plans if plan.kind == "video"]
            arguments |= {"videos": by_kind["video"], "video_metadata": metadata, "do_sample_frames": False}
        if by_kind["audio"]:
            arguments["audio"] = by_kind["audio"]
        self._listener.heard, text = "", _SEPARATOR.join(["", *markers, ""])
        try:
            with warnings.catch_warnings(action="ignore"):
                result = self._call(text, arguments)
        except Exception as error:
            if is_out_of_memory(error) or "can't allocate memory" in str(error):
                raise MemoryError from error
            raise ProcessorError(first_line(error)) from error
        texts = self._listener.heard.split(_SEPARATOR)[1:-1]
        if len(texts) != len(plans) or "input_ids" not in result:
            raise ProcessorError("it does not expand each placeholder within the text")
        return Output(texts, _tensors(result, by_token | {"input_ids", "attention_mask"}))

    def _call(self, text: str, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            return dict(self.processor(text=[text], return_tensors="pt", **arguments))
        except (TypeError, ValueError):  # Some processors take images only as pictures.
            if "images" not in arguments:
                raise
        pictures = [Image.fromarray(image.permute(1, 2, 0).numpy()) for image in arguments["images"][0]]
        return dict(self.processor(text=[text], return_tensors="pt", **arguments | {"images": [pictures]}))

    def _on_blanks(
        self, plans: tuple[Plan, ...], markers: tuple[str, ...], by_token: frozenset[str], without_values: bool
    ) -> Output:
        """Process black frames and silence. The result is remembered, so large tensors keep only their shapes."""
        output = self.run(plans, markers, [_blank(plan, without_values) for plan in plans], by_token)
        tensors = {key: each.to("meta") if each.numel() > _REMEMBERED else each for key, each in output.tensors.items()}
        return Output(output.texts, tensors)

    def frame_numbers(self, *, frames: int, fps: float, size: tuple[int, int]) -> list[int]:
        """Return the frames that the processor takes of such a video."""
        part = self.part("video")
        metadata = VideoMetadata(total_num_frames=frames, fps=fps, duration=frames / fps, height=size[0], width=size[1])
        try:
            # Its own call passes every setting on, and some processors read them only from there.
            settings = {name: getattr(part, name, None) for name in part.valid_kwargs.__annotations__}
            return [int(number) for number in part.sample_frames(metadata=metadata, **settings)]
        except Exception as error:
            raise ProcessorError(first_line(error)) from error

    def quantisations(self, kind: Kind, shape: Sequence[int]) -> list[Quantisation]:
        """Return the ways in which a tensor of this shape may hold the part's normalised pixels."""
        if kind == "audio" or len(shape) < 2:
            return []
        # The channels may have an axis of their own, or lie within the last one, which then holds a whole patch.
        runs = [math.prod(shape[axis + 1 :]) for axis, side in enumerate(shape) if side == 3]
        runs += [shape[-1] // 3, 1, shape[-1] // 6] if shape[-1] % 3 == 0 else []
        return list(dict.fromkeys(self.quantisation(kind, run) for run in runs or [1] if run))

    def quantisation(self, kind: Kind, run: int) -> Quantisation:
        """Return how the part normalises pixels whose channel changes after every `run` values."""
        terms = Normalization.from_settings(_normalising(self.part(kind)), mean=(0, 0, 0), std=(1, 1, 1))
        if len(set(terms.scale)) == len(set(terms.shift)) == 1:
            return Quantisation(terms.scale[:1], terms.shift[:1], 1)
        return Quantisation(terms.scale, terms.shift, run)


def _normalising(part: Any) -> dict[str, Any]:
    """Return the settings by which a part of a processor normalises."""
    terms = {name: getattr(part, name, None) for name in ("rescale_factor", "image_mean", "image_std")}
    switches = {name: bool(getattr(part, name, False)) for name in ("do_rescale", "do_normalize")}
    return {name: value for name, value in terms.items() if value is not None} | switches


def _tensors(result: dict[str, Any], left_out: frozenset[str]) -> dict[str, torch.Tensor]:
    tensors = {key: value for key, value in sorted(result.items()) if value is not None and key not in left_out}
    for key, value in tensors.items():
        if not isinstance(value, torch.Tensor):
            raise ProcessorError(f"it gives {key} as {type(value).__name__}, and only tensors can be stored")
    return tensors


def as_array(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()  # NumPy has no bfloat16.


def as_input(decoded: np.ndarray) -> Any:
    """Return decoded frames or int16 audio as `Runner.run` takes them."""
    if decoded.ndim == 1:
        return decoded / np.float32(32768)
    return torch.from_numpy(np.require(decoded, requirements=["C", "W"])).permute(0, 3, 1, 2)


def _blank(plan: Plan, without_values: bool) -> Any:
    if plan.kind == "audio":
        return np.zeros(plan.samples, np.float32)
    return torch.zeros(plan.shape, dtype=torch.uint8, device="meta" if without_values else "cpu").permute(0, 3, 1, 2)
