"""Whisper's pipeline is its feature extractor and its tokenizer."""

from typing import Any

from mmprep.families.references.base import Case, Reference, SourceMedia
from mmprep.families.whisper import Whisper


class WhisperReference(Reference):
    family: Whisper

    def inputs(self, case: Case, media: list[SourceMedia]) -> dict[str, Any] | None:
        if self.family.multilingual:
            language = (case.content.language or self.recipe.audio.language).lower().replace("_", "-")
            self.tokenizer.set_prefix_tokens(language=language.partition("-")[0], task="transcribe")
        labels = self.tokenizer(case.content.text, return_tensors="pt")["input_ids"][:, 1:]
        features = self.processor(media[0].stored, sampling_rate=media[0].plan.sample_rate, return_tensors="pt")
        return {**features, "labels": labels}
