"""Speech recognition trains a decoder on the transcript of one piece of audio."""

from collections.abc import Sequence

from msgspec.structs import replace

from mmprep.codes import Reason
from mmprep.errors import RowError, UsageError
from mmprep.families.batch_formats import Seq2SeqFormat
from mmprep.manifest.dialects import speech
from mmprep.manifest.parsed import ParsedRow, Transcript
from mmprep.manifest.row import Row
from mmprep.manifest.settings import ParseSettings
from mmprep.media.types import Plan
from mmprep.recipe.schema import Recipe
from mmprep.tasks.base import Task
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
        by = recipe.bucket.by or "duration"
        budget = recipe.bucket.budget or (_BATCH_SECONDS if by == "duration" else recipe.pack.seq_len)
        return replace(recipe, bucket=replace(recipe.bucket, by=by, budget=budget))

    def parse(self, row: Row, settings: ParseSettings) -> ParsedRow[Transcript]:
        return speech.read(row, settings)

    def encode(self, content: Transcript, plans: Sequence[Plan], text: TextEncoder) -> Encoded:
        language = content.language or text.settings.language
        try:
            ids = text.family.transcript_ids(replace(content, language=language), text.tokenizer, text.guard)
        except RowError as error:
            if content.language or error.reason != Reason.BAD_LANGUAGE:
                raise
            raise UsageError(f"audio.language: {error.message}") from error
        return Encoded.plain(ids, media_count=1, trained=True).shifted()


ASR = Asr()
