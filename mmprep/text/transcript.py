"""Transcripts → Whisper's decoder tokens."""

import re
from collections.abc import Sequence

import numpy as np

from mmprep.codes import Reason
from mmprep.errors import RowError, UsageError
from mmprep.manifest.sample import Text
from mmprep.media.types import Plan
from mmprep.text.encode import Tokens
from mmprep.text.tokenizer import Guard, Tokenizer


class TranscriptEncoder:
    def __init__(self, tokenizer: Tokenizer, *, multilingual: bool, language: str) -> None:
        self._tokenizer, self._multilingual, self._language = tokenizer, multilingual, language
        self._guard = Guard(["<|"])  # Every one of Whisper's control tokens starts so.
        try:
            self._opening(language)
        except RowError as error:
            raise UsageError(f"audio.language: {error.message}") from error

    def _opening(self, language: str) -> str:
        known = self._tokenizer.info.languages
        name = language.strip().lower()
        code = known.get(name) or re.split("[-_]", name)[0]
        if not self._multilingual and code == "en":
            return "<|startoftranscript|><|notimestamps|>"
        if not self._multilingual or code not in known.values() or self._tokenizer.id_of(f"<|{code}|>") is None:
            raise RowError(
                Reason.BAD_LANGUAGE,
                f'this model does not know the language {language[:40]!r}. Give a code such as "en".',
            )
        return f"<|startoftranscript|><|{code}|><|transcribe|><|notimestamps|>"

    def encode(self, samples: Sequence[tuple[Text, Sequence[Plan]]]) -> list[Tokens | RowError]:
        results: list[Tokens | RowError] = []
        for text, _ in samples:
            try:
                opening = self._opening(text.language or self._language)
            except RowError as error:
                results.append(error)
                continue
            transcript = self._guard(str(text.turns[1].parts[0]))
            ids = np.array(self._tokenizer.encode([f"{opening}{transcript}<|endoftext|>"])[0].ids, np.int32)
            results.append(Tokens(ids, np.zeros(len(ids), np.uint8), np.ones(len(ids), bool), (0, 1)).shifted())
        return results
