"""NeMo-style speech rows, for the task "asr"."""

from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.manifest.dialects.unknown import unknown_shape
from mmprep.manifest.media_entries import media_ref
from mmprep.manifest.parsed import ParsedRow, Transcript
from mmprep.manifest.row import Row, as_text

SHAPES = (("audio_filepath", "text", "offset", "duration", "language"),)


def read(row: Row) -> ParsedRow[Transcript]:
    if (entry := row.take("audio_filepath", "audio")) is None:
        raise unknown_shape(row, list(SHAPES))
    ref = media_ref("audio", entry, {name: row.take(name) for name in ("offset", "duration")})
    if (transcript := row.take("text", "sentence", "transcription")) is None:
        raise RowError(
            Reason.NOTHING_TO_TRAIN, 'the row has no "text". Add its transcript, or map it: --set fields.text=NAME'
        )
    language = as_text(row.take("language", "lang", "source_lang") or "", "language")
    return ParsedRow(Transcript(as_text(transcript, "text"), language), [ref])
