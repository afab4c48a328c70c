"""Each family's reference is looked up here. Those that take only a few lines are defined here too."""

import re
from typing import Any

import torch
import transformers
from langcodes import closest_supported_match
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from mmprep.config.recipe import Recipe
from mmprep.models.base import Family
from mmprep.models.composed import Composed
from mmprep.models.llava_next import LlavaNext
from mmprep.models.no_model import NoModel
from mmprep.models.processor.family import ProcessorFamily
from mmprep.models.qwen.omni import QwenOmni
from mmprep.models.qwen.vl import Qwen2VL
from mmprep.models.smolvlm import SmolVLM
from mmprep.models.text_llm import TextLLM
from mmprep.models.whisper import Whisper
from mmprep.oracles.base import Case, ChatReference, Expected, Reference, SourceMedia
from mmprep.oracles.processor import ProcessorReference
from mmprep.oracles.qwen import OmniReference, QwenReference
from mmprep.oracles.smolvlm import SmolVLMReference
from mmprep.rows.dialects.speech import NO_SPEECH_TOKENS, is_no_speech
from mmprep.rows.languages import codes_of
from mmprep.rows.parsed import Turn


class TextReference(ChatReference):
    """A text-only model's pipeline is its tokenizer."""

    loader = transformers.AutoTokenizer
    packages = ()


_MEDIA = "<|verify:media|>"


class ComposedReference(ChatReference):
    """The composed family has only a tokenizer for a pipeline, so its runs of media tokens keep the build's lengths."""

    loader = transformers.AutoTokenizer
    has_model = False

    def turn_content(self, turn: Turn, case: Case) -> Any:
        return "".join(part if isinstance(part, str) else _MEDIA for part in turn.parts)

    def expected(self, case: Case, media: list[SourceMedia]) -> Expected | None:
        self.tokenizer.add_tokens([_MEDIA], special_tokens=True)
        result = super().expected(case, media)
        if result and media:
            result.unchecked.append("how many tokens media takes, since the family has no processor")
        return result

    def process(self, text: str, media: list[SourceMedia]) -> dict[str, Any]:
        placeholder, media_ids = self.tokenizer.convert_tokens_to_ids(_MEDIA), self.family.media_token_ids()
        runs = ([media_ids[item.plan.kind]] * self.family.media_tokens(item.plan) for item in media)
        ids: list[int] = []
        for token in self.tokenizer(text, **self.text_options(text))["input_ids"][0].tolist():
            ids += next(runs) if token == placeholder else [token]
        return {"input_ids": torch.tensor([ids])}


class LlavaNextReference(ChatReference):
    """LLaVA-NeXT's pipeline is its processor, which is given each frame of a video as an image."""

    def turn_content(self, turn: Turn, case: Case) -> Any:
        content = []  # Its templates take only lists of parts.
        for part in turn.parts:
            if isinstance(part, str):
                content.append({"type": "text", "text": part})
            else:
                frames = len(case.plans[part].frame_indices)
                content += [{"type": "image"}] * max(frames, 1)
        return content

    def item_arguments(self, item: SourceMedia) -> dict[str, list[Any]]:
        if item.plan.kind == "video":
            return {"images": item.pictures}
        return super().item_arguments(item)


_TIMESTAMP = re.compile(r"<\|\d+\.\d\d\|>")
_SAME_LANGUAGE = 0  # a distance, as langcodes measures it


class WhisperReference(Reference):
    """Whisper's pipeline is its feature extractor and its tokenizer."""

    family: Whisper

    def expected(self, case: Case, media: list[SourceMedia]) -> Expected | None:
        features = self.processor(media[0].stored, sampling_rate=media[0].plan.sample_rate, return_tensors="pt")
        return Expected({**features, "labels": self._labels(case)})

    def _labels(self, case: Case) -> torch.Tensor:
        text, added = case.content.text, self.tokenizer.get_added_vocab()
        if is_no_speech(text):
            no_speech = next(added[token] for token in NO_SPEECH_TOKENS if token in added)
            return torch.tensor([[no_speech, self.tokenizer.eos_token_id]])
        self.tokenizer.set_prefix_tokens(predict_timestamps=any(token in added for token in _TIMESTAMP.findall(text)))
        if self.family.multilingual:
            self.tokenizer.set_prefix_tokens(
                language=_language_code(case.content.language or self.recipe.audio.language or ""),
                task="translate" if case.content.translates else "transcribe",
            )
        return self.tokenizer(text, return_tensors="pt")["input_ids"][:, 1:]


def _language_code(written: str) -> str | None:
    matches = (closest_supported_match(code, list(LANGUAGES), _SAME_LANGUAGE) for code in codes_of(written))
    return TO_LANGUAGE_CODE.get(written.strip().lower()) or next(filter(None, matches), None)


REFERENCES: dict[type[Family], type[Reference]] = {
    Family: ChatReference,
    Composed: ComposedReference,
    LlavaNext: LlavaNextReference,
    NoModel: Reference,
    ProcessorFamily: ProcessorReference,
    Qwen2VL: QwenReference,
    QwenOmni: OmniReference,
    SmolVLM: SmolVLMReference,
    TextLLM: TextReference,
    Whisper: WhisperReference,
}


def reference_for(family: Family, recipe: Recipe, model: str | None) -> Reference:
    """Return the model's own pipeline. A family that is not listed has that of its nearest base class."""
    nearest = next(base for base in type(family).__mro__ if base in REFERENCES)
    return REFERENCES[nearest](family, recipe, None if nearest is NoModel else model)
