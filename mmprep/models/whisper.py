"""Whisper takes audio in its encoder, and a transcript between control tokens in its decoder."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Self

from msgspec.structs import replace

from mmprep.codes import Reason
from mmprep.config.checkpoint import Checkpoint
from mmprep.config.recipe import Recipe
from mmprep.errors import RowError, UsageError
from mmprep.media.types import Plan
from mmprep.models.base import Arrays, Item, Tokenizer, TokenText
from mmprep.models.batch_formats import Seq2SeqFormat
from mmprep.models.log_mel import LogMel, LogMelFamily
from mmprep.models.pixels import PixelOutput
from mmprep.rows.dialects.speech import NO_SPEECH_TOKENS, is_no_speech
from mmprep.rows.languages import codes_of, is_english
from mmprep.rows.parsed import Transcript

_TIMESTAMP = re.compile(r"<\|(\d{1,9}\.\d{1,9})\|>")
_CONTROL_TOKEN = re.compile(r"<\|[^<>|\s]{1,40}\|>")
_TIMESTAMP_SECONDS = 0.02
_LAST_TIMESTAMP_SECONDS = 30


class Whisper(LogMelFamily, frozen=True, kw_only=True, tag="whisper"):
    title = "Whisper"
    model_types = ("whisper",)
    batch_format = Seq2SeqFormat()

    max_tokens: int
    multilingual: bool

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        config = checkpoint.config
        multilingual = checkpoint.json("generation_config.json").get("is_multilingual", config["vocab_size"] > 51_864)
        features = LogMel.from_checkpoint(checkpoint)
        return cls(features=features, max_tokens=config.get("max_target_positions", 448), multilingual=multilingual)

    def chat_template(self, checkpoint: Checkpoint) -> str | None:
        return ""

    def resolve(self, recipe: Recipe) -> Recipe:
        if recipe.pack.multiple > self.max_tokens:
            raise UsageError(f"Whisper takes up to {self.max_tokens} tokens. Lower or remove pack.align.")
        pack = replace(recipe.pack, seq_len=min(recipe.pack.seq_len, self.max_tokens))
        language = recipe.audio.language
        if language is not None and not codes_of(language):
            raise UsageError(f'audio.language: {language[:40]!r} is no language. Give a code such as "en".')
        if not self.multilingual and not is_english(language := language or "en"):
            raise UsageError(f"audio.language is {language!r}, and this model knows only English. Change one.")
        return super().resolve(replace(recipe, pack=pack, audio=replace(recipe.audio, language=language)))

    def control_texts(self, token_text: TokenText) -> list[str]:
        return ["<|"]  # Every one of Whisper's control tokens starts so.

    def transcript_ids(self, transcript: Transcript, tokenizer: Tokenizer, guard: Callable[[str], str]) -> list[int]:
        if is_no_speech(transcript.text):
            return self._no_speech_ids(tokenizer)
        pieces = _TIMESTAMP.split(transcript.text)  # text, seconds, text, and so on
        if token := _CONTROL_TOKEN.search(" ".join(pieces[::2])):
            cause = f"its text holds the control token {token[0]}, which cannot be trained on there"
            fix = 'Remove it. A row gives its language as "language", and silence as the whole text "<|nospeech|>"'
            raise RowError(Reason.BAD_TRANSCRIPT, f"{cause}. {fix}.")
        opening = self._opening(transcript, tokenizer)
        if len(pieces) == 1:
            return tokenizer.encode(f"{opening}<|notimestamps|>{guard(transcript.text)}<|endoftext|>").ids
        # Older tokenizers have no names for the timestamps, whose ids follow that of <|notimestamps|>.
        first_timestamp = tokenizer.encode("<|notimestamps|>").ids[0] + 1
        ids = tokenizer.encode(opening).ids
        for place, piece in enumerate(pieces):
            ids += (
                [first_timestamp + self._timestamp_number(piece)] if place % 2 else tokenizer.encode(guard(piece)).ids
            )
        return ids + tokenizer.encode("<|endoftext|>").ids

    def _no_speech_ids(self, tokenizer: Tokenizer) -> list[int]:
        """Whisper says that there is no speech in the place of the language."""
        token = next((token for token in NO_SPEECH_TOKENS if tokenizer.id_of(token) is not None), None)
        if token is None:
            raise RowError(Reason.BAD_TRANSCRIPT, "this model has no token for no speech. Give an empty text.")
        return tokenizer.encode(f"<|startoftranscript|>{token}<|endoftext|>").ids

    def _opening(self, transcript: Transcript, tokenizer: Tokenizer) -> str:
        if not self.multilingual and is_english(transcript.language):
            return "<|startoftranscript|>"
        code = _own_code(transcript.language, tokenizer.languages)
        if not self.multilingual or code is None or tokenizer.id_of(f"<|{code}|>") is None:
            cause = f"this model does not know the language {transcript.language[:40]!r}"
            fix = "Use a model that does, or give the code of the language whose token is to be trained for it"
            raise RowError(Reason.BAD_LANGUAGE, f"{cause}. {fix}.")
        return f"<|startoftranscript|><|{code}|><|{'translate' if transcript.translates else 'transcribe'}|>"

    def _timestamp_number(self, seconds: str) -> int:
        number = float(seconds) / _TIMESTAMP_SECONDS
        if abs(number - round(number)) > 1e-6 or float(seconds) > _LAST_TIMESTAMP_SECONDS:
            raise RowError(
                Reason.BAD_FIELD,
                f"the text has the timestamp <|{seconds}|>, for which the model has no token. Count from the start "
                f"of the segment, in steps of {_TIMESTAMP_SECONDS} s up to {_LAST_TIMESTAMP_SECONDS} s.",
            )
        return round(number)

    def media_tokens(self, plan: Plan) -> int:
        return 1  # The audio takes no place among the decoder's tokens, and any length will do.

    def media_inputs(self, items: Sequence[Item], output: PixelOutput, *, alone: bool) -> Arrays:
        features, mask = self.features([data for _, data in items])
        return {"input_features": features} | ({} if alone else {"attention_mask": mask})


def _own_code(language: str, code_of_name: Mapping[str, str]) -> str | None:
    """Return Whisper's code for a language, or else for its macrolanguage. Some, as "jw" and "tl", are not standard."""
    own_codes = {codes[0]: own for own in code_of_name.values() if (codes := codes_of(own))}
    by_name = code_of_name.get(language.strip().lower())
    return by_name or next((own_codes[code] for code in codes_of(language) if code in own_codes), None)
