"""A row for speech generation is a speech row, which may also name its speaker and a reference clip of that voice."""

import re

from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.rows.dialects import speech
from mmprep.rows.language_keys import read_languages
from mmprep.rows.media_entries import media_ref
from mmprep.rows.parsed import ParsedRow, Transcript
from mmprep.rows.row import Row
from mmprep.rows.settings import ParseSettings
from mmprep.rows.values import as_text

FIELD_NAMES = (*speech.FIELD_NAMES, "speaker", "reference_audio", "reference_text")
_REFERENCE_KEYS = ("reference_audio", "ref_audio", "prompt_audio", "speaker_wav", "context_audio_filepath")
_REFERENCE_TEXT_KEYS = ("reference_text", "ref_text", "prompt_text", "context_text")
_TIMESTAMP = re.compile(r"<\|\d+\.\d+\|>")


def read(row: Row, settings: ParseSettings) -> ParsedRow[Transcript]:
    media, reference_text = [speech.audio_of(row)], None
    if key := next((key for key in _REFERENCE_KEYS if row.peek(key) and not row.is_plain(row.own_key(key))), None):
        media.append(media_ref("audio", row.take(key), row, row.own_key(key)))
        reference_text = row.take(*_REFERENCE_TEXT_KEYS)
    if speech.says_it_translates(row):
        raise RowError(Reason.BAD_LANGUAGE, "its text is a translation, and not what its audio says. Give that.")
    language, _ = read_languages(row, default=settings.language, is_translation=False)
    text = speech.transcript_of(row)
    if not text.strip() or speech.is_no_speech(text):
        raise RowError(Reason.NOTHING_TO_TRAIN, "its text is empty. Add what is said, or leave the row out.")
    if timestamp := _TIMESTAMP.search(text):
        raise RowError(
            Reason.BAD_TRANSCRIPT, f"its text has the timestamp {timestamp[0]}, which nobody says. Remove it."
        )
    speaker = row.read("speaker", "speaker_id")
    content = Transcript(
        text,
        language,
        speaker="" if speaker is None else as_text(speaker, "speaker"),
        reference_text=as_text(reference_text or "", "reference_text"),
    )
    return ParsedRow(content, media)
