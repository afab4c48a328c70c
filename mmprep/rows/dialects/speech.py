"""A speech row has a piece of audio and its transcript, as NeMo, Common Voice and Kaldi's converters write them."""

from typing import Any

from msgspec.structs import replace

from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.rows.dialects.unknown import unknown_shape
from mmprep.rows.language_keys import Subject, claims_in, read_languages
from mmprep.rows.languages import are_alike, is_english
from mmprep.rows.media_entries import channel_of, media_ref
from mmprep.rows.media_fields import sole_entry
from mmprep.rows.parsed import MediaRef, ParsedRow, Transcript
from mmprep.rows.row import Row
from mmprep.rows.settings import ParseSettings
from mmprep.rows.values import as_number, as_text

SHAPES = (("audio_filepath", "text", "offset", "duration", "language"),)
FIELD_NAMES = (*SHAPES[0], "start", "end", "channel", "target_lang")
_START_KEYS = ("start", "start_time", "begin_time", "begin", "start_seconds", "audio_start")
_END_KEYS = ("end", "end_time", "stop", "end_seconds", "audio_end")
OTHER_KEYS = (  # that are read too, and that a recipe need not map
    "transcript",
    *("sentence", "transcription", "translation", "locale", "lang", "source_lang", "task", "channel_selector"),
    *("language_code", "lang_code", "src_lang", "source_language", "tgt_lang", "target_language", "taskname"),
    *_START_KEYS,
    *_END_KEYS,
)
_TRANSLATING = ("translate", "translation", "ast", "s2t_translation")  # values of "task"
NO_SPEECH_TOKENS = ("<|nospeech|>", "<|nocaptions|>")  # Whisper's one token, by its newer and its older name


def read(row: Row, settings: ParseSettings) -> ParsedRow[Transcript]:
    ref = audio_of(row)
    task_key = _translating_key(row)
    says_so = task_key is not None and row.read(task_key) is not None
    language, target = read_languages(row, default=settings.language, is_translation=says_so)
    translates = _translates(language or settings.language, target, says_so=says_so)
    translation = row.read("translation") if translates else None
    text = transcript_of(row) if translation is None else as_text(translation, "text")
    return ParsedRow(Transcript(text, language, translates), [ref])


def transcript_of(row: Row) -> str:
    text = row.take("text", "sentence", "transcription", "transcript")
    text = row.take("caption", "txt") if text is None else text
    if text is None:
        raise RowError(Reason.NOTHING_TO_TRAIN, 'the row has no "text". Add its transcript.')
    return as_text(text, "text")


def is_no_speech(text: str) -> bool:
    """Say whether a transcript only says that its audio has no speech, and so no language."""
    return text.strip() in NO_SPEECH_TOKENS


def has_segment(row: Row) -> bool:
    """Say whether a part of the audio, or one channel, is given beside it. A duration alone describes the file."""
    return row.peek("offset", "channel", "channel_selector", *_START_KEYS, *_END_KEYS) is not None


def audio_of(row: Row) -> MediaRef:
    """Return the row's one audio file, with its segment and its channel."""
    key = "audio_filepath" if row.peek("audio_filepath") is not None else "audio"
    if (entry := row.take("audio_filepath", "audio")) is None:
        if (found := sole_entry(row, "audio")) is None:
            raise unknown_shape(row, list(SHAPES))
        key, entry = found
    settings: dict[str, Any] = {name: row.take(name) for name in ("offset", "duration")}
    channel_key = next((key for key in ("channel_selector", "channel") if channel_of(row.peek(key)) is not None), None)
    if channel_key is not None:
        settings["channel"] = row.read(channel_key)
    ref = media_ref("audio", entry, row, row.own_key(key), settings)
    if ref.options.start_seconds is not None:
        return ref
    start, end = (as_number(row.read(*keys), keys[0]) for keys in (_START_KEYS, _END_KEYS))
    if start is None and end is None:
        return ref
    # Beside an end, "duration" may be that of the whole recording.
    duration = ref.options.duration_seconds if end is None else None
    return replace(
        ref,
        options=replace(ref.options, start_seconds=start, end_seconds=end, duration_seconds=duration, may_be_cut=True),
    )


def says_it_translates(row: Row) -> bool:
    """Say whether the row's text is in another language than its audio, whichever those are."""
    claims = claims_in(row)
    spoken = [claim.language for claim in claims if claim.subject == Subject.SPEECH]
    written = [claim.language for claim in claims if claim.subject in (Subject.TEXT, Subject.TRANSLATION)]
    differs = bool(spoken and written) and not are_alike(spoken[0], written[0])
    return (_translating_key(row) is not None or differs) and row.peek("translation") is None


def _translating_key(row: Row) -> str | None:
    return next((key for key in ("task", "taskname") if str(row.peek(key)).strip().lower() in _TRANSLATING), None)


def _translates(language: str | None, target: str, *, says_so: bool) -> bool:
    """Say whether the row's text is an English translation. Whisper can be trained on no other."""
    if not says_so and (not target or (language and are_alike(language, target))):
        return False
    plain = "If that field is only data, add it to rows.plain_fields."
    if target and not is_english(target):
        cause = f"it translates into {target[:40]!r}, and the model does so only into English"
        fix = "Leave the row out" if language else 'If that is the language of its audio, add "language"'
        raise RowError(Reason.BAD_LANGUAGE, f"{cause}. {fix}. {plain}")
    if says_so and (not language or is_english(language)):
        cause = "the row is a translation into English, and names no other language for its audio"
        raise RowError(Reason.BAD_LANGUAGE, f'{cause}. Add "language", or set audio.language. {plain}')
    return bool(language)
