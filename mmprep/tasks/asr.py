"""Speech recognition trains a decoder on the transcript of one piece of audio."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from mmprep.codes import Reason
from mmprep.config.recipe import Recipe
from mmprep.errors import RowError, UsageError
from mmprep.media.types import Plan
from mmprep.models.base import Family
from mmprep.models.batch_formats import Seq2SeqFormat
from mmprep.models.planning import PlanSettings, Probed, plan_media, source_warnings
from mmprep.rows.dialects import speech
from mmprep.rows.parsed import ParsedRow, Transcript
from mmprep.rows.row import Row
from mmprep.rows.settings import ParseSettings
from mmprep.tasks.base import Planned, Task
from mmprep.tasks.speech_invariants import check_script, check_speaking_time
from mmprep.text.encoded import Encoded
from mmprep.text.encoder import TextEncoder

_BATCH_SECONDS = 200.0


class Asr(Task[Transcript]):
    content_type = Transcript
    field_names = speech.FIELD_NAMES
    default_model = "openai/whisper-tiny"
    batch_formats = (Seq2SeqFormat,)
    overlong_fix = "Split it with offset and duration"

    def resolve(self, recipe: Recipe) -> Recipe:
        if recipe.pack.overlong in ("right", "left"):
            raise UsageError("A cut transcript would not match its audio. Remove pack.overlong.")
        if recipe.audio.overlong == "cut":
            raise UsageError("Cut audio would not match its transcript. Remove audio.overlong, and split long rows.")
        by = recipe.bucket.by or "duration"
        budget = recipe.bucket.budget or (_BATCH_SECONDS if by == "duration" else recipe.pack.seq_len)
        return replace(recipe, bucket=replace(recipe.bucket, by=by, budget=budget))

    def parse(self, row: Row, settings: ParseSettings) -> ParsedRow[Transcript]:
        return speech.read(row, settings)

    def check_contents(self, contents: Iterator[Transcript], recipe: Recipe) -> None:
        if recipe.audio.language is not None:
            return
        have_language = (bool(content.language) for content in contents if not speech.is_no_speech(content.text))
        if not next(have_language, True) and not any(have_language):
            raise UsageError(
                "No row names its language, and none is assumed. Set audio.language to that of the speech, as in "
                "--set audio.language=de, or map the key that holds it with fields.language."
            )

    def plan(
        self, content: Transcript, media: list[Probed], family: Family, settings: PlanSettings
    ) -> dict[int, Planned | RowError]:
        language = content.language or settings.audio.language
        if not language and not speech.is_no_speech(content.text):
            cause = "the row names no language, and none is assumed"
            raise RowError(Reason.BAD_LANGUAGE, f'{cause}. Add "language", or set audio.language for all such rows.')
        try:
            plans, warnings = plan_media(family, settings, media)
        except RowError as error:
            if error.reason != Reason.AUDIO_TOO_LONG:
                raise
            # The usual advice is to cut the audio, which would then not match its transcript.
            raise RowError(error.reason, f"{error.cause.rpartition('. ')[0]}. {self.overlong_fix}.") from error
        if language:
            check_script(content.text, "en" if content.translates else language)
        check_speaking_time(content.text, plans[0].duration_seconds)
        return {0: Planned(content, media, plans, warnings + source_warnings(media))}

    def encode(self, content: Transcript, plans: Sequence[Plan], text: TextEncoder) -> Encoded:
        language = content.language or text.settings.language or ""
        try:
            ids = text.family.transcript_ids(replace(content, language=language), text.tokenizer, text.guard)
        except RowError as error:
            if content.language or error.reason != Reason.BAD_LANGUAGE:
                raise
            raise UsageError(f"audio.language: {error.message}") from error
        return Encoded.plain(ids, media_count=1, trained=True).shifted()


ASR = Asr()
