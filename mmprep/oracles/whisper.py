"""Whisper's pipeline is its feature extractor and its tokenizer."""

import re

import torch
from langcodes import closest_supported_match
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from mmprep.models.whisper import Whisper
from mmprep.oracles.base import Case, Expected, Reference, SourceMedia
from mmprep.rows.dialects.speech import NO_SPEECH_TOKENS, is_no_speech
from mmprep.rows.languages import codes_of

_TIMESTAMP = re.compile(r"<\|\d+\.\d\d\|>")
_SAME_LANGUAGE = 0  # a distance, as langcodes measures it


class WhisperReference(Reference):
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
