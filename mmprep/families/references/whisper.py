"""Whisper's pipeline is its feature extractor and its tokenizer."""

import re

from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from mmprep.families.references.base import CONTROL_TOKENS, Case, Expected, Reference, SourceMedia
from mmprep.families.references.control_tokens import any_of, broken_up
from mmprep.families.whisper import Whisper

_TIMESTAMP = re.compile(r"<\|\d+\.\d\d\|>")


class WhisperReference(Reference):
    family: Whisper

    def expected(self, case: Case, media: list[SourceMedia]) -> Expected | None:
        text, added = case.content.text, self.tokenizer.get_added_vocab()
        self.tokenizer.set_prefix_tokens(predict_timestamps=any(token in added for token in _TIMESTAMP.findall(text)))
        if self.family.multilingual:
            name = (case.content.language or self.recipe.audio.language).strip().lower()
            self.tokenizer.set_prefix_tokens(
                language=TO_LANGUAGE_CODE.get(name) or re.split("[-_]", name)[0],
                task="translate" if case.content.translates else "transcribe",
            )
        corrected = broken_up(text, any_of(token for token in added if token and not _TIMESTAMP.match(token)))
        labels = self.tokenizer(corrected, return_tensors="pt")["input_ids"][:, 1:]
        features = self.processor(media[0].stored, sampling_rate=media[0].plan.sample_rate, return_tensors="pt")
        return Expected({**features, "labels": labels}, purposes=[] if corrected == text else [CONTROL_TOKENS])
