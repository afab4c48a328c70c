"""Speech generation trains on the codes of one piece of audio, after its text and perhaps a reference clip."""

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, cast

import numpy as np

from mmprep.codes import Reason
from mmprep.config.checkpoint import Checkpoint
from mmprep.config.recipe import Recipe
from mmprep.errors import RowError, UsageError
from mmprep.media.types import Plan
from mmprep.models.base import TOKEN_TYPES, Arrays, Family, Item
from mmprep.models.batch_formats import Arrangement
from mmprep.models.pixels import PixelOutput
from mmprep.models.planning import PlanSettings, Probed, plan_media, source_warnings
from mmprep.models.speech_generators import (
    CODES,
    SpeechFormat,
    SpeechGenerator,
    Spoken,
    speech_generator,
)
from mmprep.rows.dialects import utterances
from mmprep.rows.parsed import ParsedRow, Transcript
from mmprep.rows.row import Row
from mmprep.rows.settings import ParseSettings
from mmprep.tasks.base import Planned, StoredSamples, Task
from mmprep.tasks.speech_invariants import check_script, check_speaking_time
from mmprep.text.control_tokens import Guard
from mmprep.text.encoded import Details, Encoded
from mmprep.text.encoder import TextEncoder


class SpeechDetails(Details):
    text: str
    speaker: str
    language: str


class Tts(Task[Transcript]):
    content_type = Transcript
    details_type = SpeechDetails
    field_names = utterances.FIELD_NAMES
    own_keys = ("tts", "encode.audio", "encode.codebooks", "encode.peak")
    default_model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    batch_formats = (SpeechFormat,)
    can_pack = True
    takes_loss_weights = False
    uses_chat_template = False
    splits_by_first_file = True
    overlong_fix = "Raise --seq-len, or split it with offset and duration"

    def own_family(self, recipe: Recipe, checkpoint: Checkpoint | None, encoders: Mapping[str, Any]) -> Family:
        assert checkpoint is not None
        if (codec := encoders.get("audio")) is None:
            raise UsageError('The task "tts" needs a codec. Name one, as in --set encode.audio=kyutai/mimi.')
        return speech_generator(recipe, checkpoint, codec)

    def resolve(self, recipe: Recipe) -> Recipe:
        if recipe.pack.overlong in ("right", "left") or recipe.audio.overlong == "cut":
            raise UsageError("Cut speech would not match its text. Remove pack.overlong and audio.overlong.")
        if key := recipe.prompt.key_for_conversations:
            raise UsageError(f"prompt.{key} works on conversations, and not on speech. Change the text by --transform.")
        if recipe.chunks.is_set:
            raise UsageError("[chunks] works on conversations, and not on speech. Remove it.")
        return recipe

    def parse(self, row: Row, settings: ParseSettings) -> ParsedRow[Transcript]:
        return utterances.read(row, settings)

    def plan(
        self, content: Transcript, media: list[Probed], family: Family, settings: PlanSettings
    ) -> dict[int, Planned | RowError]:
        """A row lists its own audio first, and a sample has it after the reference clip."""
        generator, media = cast(SpeechGenerator, family), media[::-1]
        plans, warnings = plan_media(family, settings, media)
        if language := content.language or settings.audio.language:
            check_script(content.text, language)
        check_speaking_time(content.text, plans[-1].duration_seconds)
        if generator.most_tokens and (tokens := sum(map(family.media_tokens, plans))) > generator.most_tokens:
            cause = f"its audio alone has {tokens:,} tokens, and the limit is {generator.most_tokens:,}"
            raise RowError(Reason.OVERLONG, f"{cause}. {self.overlong_fix}.")
        plans = list(map(generator.codec.planned, plans))
        return {0: Planned(content, media, plans, warnings + source_warnings(media))}

    def encode(self, content: Transcript, plans: Sequence[Plan], text: TextEncoder) -> Encoded:
        """The last clip's codes are trained on, and what ends them."""
        family, tokenizer = cast(SpeechGenerator, text.family), text.tokenizer
        guard = _guard(tuple(tokenizer.special_tokens))
        texts = [content.reference_text, content.text][-len(plans) :]
        turns = [Spoken(guard(each), guard(content.speaker)) for each in texts]
        ids = np.array(family.spoken_ids(turns, tokenizer, partial(_rendered, tokenizer.info.special_tokens)))
        if len(starts := np.flatnonzero(ids == CODES)) != len(plans):
            raise RowError(
                Reason.TEMPLATE_ERROR, "the chat template does not write each clip once. Use the model's own."
            )
        lengths = np.ones(len(ids), np.int64)
        lengths[starts] = list(map(family.media_tokens, plans))
        is_audio, placeholder = np.repeat(ids == CODES, lengths), family.placeholder_id(tokenizer.info.pad_token_id)
        encoded = Encoded.plain(np.where(is_audio, placeholder, np.repeat(ids, lengths)), media_count=len(plans))
        encoded.types[is_audio] = TOKEN_TYPES["audio"]
        encoded.trained[lengths[: starts[-1]].sum() :] = True
        encoded.details = SpeechDetails(content.text, content.speaker, content.language or text.settings.language or "")
        return encoded

    def collate(self, samples: StoredSamples, family: Family, arrangement: Arrangement, output: PixelOutput) -> Arrays:
        codes = np.concatenate([data for _, data in samples.items], axis=1, dtype=np.int64)
        inputs = cast(SpeechGenerator, family).speech_inputs(samples.tokens, codes, arrangement)
        if "input_ids" in inputs:  # All of such a batch goes to the model.
            return inputs
        details = samples.load_details()
        return inputs | {
            f"{name}s": [getattr(each, name) for each in details] for name in ("text", "speaker", "language")
        }

    def encoded(self, items: Sequence[Item]) -> dict[str, np.ndarray]:
        return dict(zip(("audio_codes", "reference_audio_codes"), (data for _, data in reversed(items)), strict=False))

    def caption(self, details: SpeechDetails) -> str:
        return details.text

    def notes(self, details: SpeechDetails, plans: Sequence[Plan]) -> dict[str, Any]:
        return {name: value for name in ("speaker", "language") if (value := getattr(details, name))}


TTS = Tts()

_guard = lru_cache(1)(Guard)


def _rendered(special_tokens: dict[str, str], template: str, messages: list[dict[str, Any]]) -> str:
    from jinja2 import TemplateError  # Jinja is slow to import.

    from mmprep.text.compiling import compile_chat_template

    try:
        return compile_chat_template(template).render(messages=messages, **special_tokens)
    except TemplateError as error:
        raise RowError(Reason.TEMPLATE_ERROR, f"the chat template fails on it ({error}).") from error
