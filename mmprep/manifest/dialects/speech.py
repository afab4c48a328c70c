"""A speech row has a piece of audio and its transcript, as NeMo, Common Voice and Kaldi's converters write them."""

import re
from typing import Any

from msgspec.structs import replace

from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.manifest.dialects.unknown import unknown_shape
from mmprep.manifest.media_entries import channel_of, media_ref
from mmprep.manifest.media_fields import sole_entry
from mmprep.manifest.parsed import MediaRef, ParsedRow, Transcript
from mmprep.manifest.row import Row
from mmprep.manifest.settings import ParseSettings
from mmprep.manifest.values import as_number, as_text

SHAPES = (("audio_filepath", "text", "offset", "duration", "language"),)
FIELD_NAMES = (*SHAPES[0], "start", "end", "channel", "target_lang")
_START_KEYS = ("start", "start_time", "begin_time", "begin", "start_seconds", "audio_start")
_END_KEYS = ("end", "end_time", "stop", "end_seconds", "audio_end")
OTHER_KEYS = (  # that are read too, and that a recipe need not map
    *("sentence", "transcription", "translation", "locale", "lang", "source_lang", "task", "channel_selector"),
    *("language_code", "lang_code", "src_lang", "source_language", "tgt_lang", "target_language", "taskname"),
    *_START_KEYS,
    *_END_KEYS,
)
_TRANSLATING = ("translate", "translation", "ast", "s2t_translation")  # values of "task"


def read(row: Row, settings: ParseSettings) -> ParsedRow[Transcript]:
    ref = audio_of(row)
    language = row.take("language", "lang", "source_lang")
    language = language or row.read("locale", "language_code", "lang_code", "src_lang", "source_language")
    language = as_text(language or "", "language")
    translates = _translates(row, language or settings.language)
    text = row.read("translation") if translates else None
    text = row.take("text", "sentence", "transcription") if text is None else text
    text = row.take("caption", "txt") if text is None else text
    if text is None:
        raise RowError(Reason.NOTHING_TO_TRAIN, 'the row has no "text". Add its transcript.')
    return ParsedRow(Transcript(as_text(text, "text"), language, translates), [ref])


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


def language_code(name: str) -> str:
    """Return the start of a locale, in lower case, so that "en-GB" and "English" compare as equal to "en"."""
    code = re.split("[-_]", name.strip().lower())[0]
    return "en" if code in ("eng", "english") else code


def says_it_translates(row: Row) -> bool:
    """Say whether the row's text is in another language than its audio, whichever those are."""
    source, target = row.peek("language", "lang", "source_lang", "src_lang"), row.peek("target_lang", "tgt_lang")
    is_named = any(str(row.peek(key)).strip().lower() in _TRANSLATING for key in ("task", "taskname"))
    differs = bool(source and target) and language_code(str(source)) != language_code(str(target))
    return (is_named or differs) and row.peek("translation") is None


def _translates(row: Row, language: str) -> bool:
    """Say whether the row's text is an English translation. Whisper can be trained on no other."""
    task_key = next((key for key in ("task", "taskname") if str(row.peek(key)).strip().lower() in _TRANSLATING), None)
    says_so = task_key is not None and row.read(task_key) is not None
    target = row.read("target_lang", "tgt_lang", "target_language")
    source_code = language_code(language)
    target_code = language_code(as_text(target, "target_lang")) if target else "en" if says_so else source_code
    if source_code == target_code and not says_so:
        return False
    plain = "If that field is only data, add it to rows.plain_fields."
    if target_code != "en":
        cause = f"it translates {language[:40]!r} into {str(target)[:40]!r}, and the model does so only into English"
        raise RowError(Reason.BAD_LANGUAGE, f"{cause}. Leave the row out, or spell both languages alike. {plain}")
    if source_code == "en":
        cause = "the row is a translation into English, and names no other language for its audio"
        raise RowError(Reason.BAD_LANGUAGE, f'{cause}. Add "language", or set audio.language. {plain}')
    return True
