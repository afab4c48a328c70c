"""The keys that give the language of a speech row are found by the words of their names, and must agree."""

import re
from enum import Enum, auto
from functools import lru_cache
from typing import Any, NamedTuple

from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.rows.key_words import words
from mmprep.rows.languages import are_alike, is_english, standard_tag
from mmprep.rows.media_values import key_words
from mmprep.rows.row import Row
from mmprep.rows.values import as_text


class Subject(Enum):
    """This is what a key gives the language of."""

    SPEECH = auto()
    TEXT = auto()
    TRANSLATION = auto()
    UNKNOWN = auto()


class Claim(NamedTuple):
    path: str
    language: str  # as the row spells it
    subject: Subject


_LANGUAGE_WORD = re.compile(r"lang(?:uage)?s?|locales?|lng", re.IGNORECASE)
_FORM_WORDS = words("code codes id name tag token label key iso bcp ietf alpha full short str meta metadata info of")
_SPEECH_WORDS = words(
    "source src from input in audio wav speech spoken voice utterance utt recording rec clip segment seg sample asr "
    "stt whisper data dataset corpus content file main"
)
_TEXT_WORDS = words("text txt transcript transcription sentence caption subtitle subtitles written")
_TRANSLATION_WORDS = words("target tgt trg to dest destination output out translation translated")
# A key with one of these words is about a person, another text or languages at large, and not about this speech.
_OTHER_WORDS = words(
    "native mother first second l home heritage birth speaker speakers spk talker reader user client annotator "
    "author accent other known fluent preferred ui interface browser keyboard device system prompt instruction "
    "question title description translations family group branch model level proficiency skill programming"
)
_NO_LANGUAGE = words("auto unknown unk und none null nan n/a - ?")
_STANDARD_KEYS = ("language", "lang", "source_lang")  # Only these are kept out of the extras.


@lru_cache(4096)
def _subject_of(path: str) -> Subject | None:
    """Return what a key gives the language of, or None if that is nothing of this sample."""
    holder, _, key = path.rpartition(".")
    if not _LANGUAGE_WORD.search(key):
        holder, key = "", path  # as in "language.code"
    glued = "|".join(_FORM_WORDS | _SPEECH_WORDS | _TEXT_WORDS | _TRANSLATION_WORDS)
    pattern = re.compile(f"({glued})?(?:{_LANGUAGE_WORD.pattern})({glued})?")  # as in "srclang", but not "slang"
    matches = {word: pattern.fullmatch(word) for word in key_words(key) if not word.isdigit()}
    if not any(matches.values()):
        return None
    own_words = {part for word, match in matches.items() for part in (match.groups() if match else [word]) if part}
    all_words = own_words | key_words(holder)
    if all_words & _OTHER_WORDS:
        return None
    if not own_words <= _FORM_WORDS | _SPEECH_WORDS | _TEXT_WORDS | _TRANSLATION_WORDS:
        return Subject.UNKNOWN
    if all_words & _TRANSLATION_WORDS:
        return Subject.TRANSLATION
    return Subject.TEXT if all_words & _TEXT_WORDS and not own_words & _SPEECH_WORDS else Subject.SPEECH


def claims_in(row: Row) -> list[Claim]:
    """Return what the row's unused keys say of its languages. A key that the recipe maps overrules the others."""
    claims = []
    for name, subject in (("language", Subject.SPEECH), ("target_lang", Subject.TRANSLATION)):
        if name in row.renames and (value := row.peek(name)):
            claims.append(Claim(row.own_key(name), as_text(value, name), subject))
    mapped = {claim.path for claim in claims}
    overruled = {claim.subject for claim in claims}
    if Subject.SPEECH in overruled:
        overruled |= {Subject.TEXT, Subject.UNKNOWN}
    for path, _, value, *_ in row.unused_fields():
        found = _subject_of(path)
        if found is None or found in overruled or path in mapped or row.is_plain(path):
            continue
        if row.nested(path) is None:  # It lies within a list, and may be about one word or one of many translations.
            found = Subject.UNKNOWN
        claims += [Claim(path, language, found) for language in _languages_in(path, value, found)]
    return claims


def _languages_in(path: str, value: Any, subject: Subject) -> list[str]:
    """A key that surely gives a language counts even if its text is not understood, so that the row is rejected."""
    if path in _STANDARD_KEYS and isinstance(value, int):
        return [str(value)]
    texts = [each.strip() for each in (value if isinstance(value, list) else [value]) if isinstance(each, str)]
    texts = [text for text in texts if text and text.lower() not in _NO_LANGUAGE]
    if subject == Subject.UNKNOWN:
        return [text for text in texts if standard_tag(text)]
    return [text for text in texts if path in _STANDARD_KEYS or any(map(str.isalpha, text))]


def read_languages(row: Row, *, default: str | None, is_translation: bool) -> tuple[str, str]:
    """Return the language of the speech and that of its translation, each empty if the row does not give it.

    `default` is the recipe's language, and `is_translation` says whether the row calls its text one.
    """
    claims = claims_in(row)
    row.take(*_STANDARD_KEYS)
    for claim in claims:
        row.note_read(claim.path)
    by_subject = {subject: [claim for claim in claims if claim.subject == subject] for subject in Subject}
    spoken, targets = by_subject[Subject.SPEECH], by_subject[Subject.TRANSLATION]
    # The text is a transcript, unless the row says that it is a translation and holds no other.
    is_text_translated = (is_translation or bool(targets)) and row.peek("translation") is None
    has_other_language = [claim for claim in by_subject[Subject.TEXT] if not _is_among(claim.language, spoken)]
    if is_text_translated and (spoken or is_translation):
        targets = targets + has_other_language
    else:
        spoken = spoken + by_subject[Subject.TEXT]
    language, target = _agreed(spoken, "language"), _agreed(targets, "target_lang")
    _refuse_doubts(by_subject[Subject.UNKNOWN], row, language=language, others=[target, language or default or ""])
    return language, target


def _is_among(language: str, claims: list[Claim]) -> bool:
    return any(are_alike(language, claim.language) for claim in claims)


def _agreed(claims: list[Claim], field: str) -> str:
    """Return the language on which the claims agree. A key with several, as for code-switching, need only have it."""
    by_path = _by_path(claims)
    if not by_path:
        return ""
    first = min(by_path.values(), key=lambda own: (len(own), own[0].path not in _STANDARD_KEYS))[0]
    if not all(are_alike(first.language, claim.language) for claim in by_path[first.path]):
        cause = f'"{first.path[:80]}" names several languages, and a sample has one. Give the main one as "language"'
        raise RowError(Reason.BAD_LANGUAGE, f"{cause}.")
    other = next((own[0] for own in by_path.values() if not _is_among(first.language, own)), None)
    if other is None:
        return first.language
    cause = f"{_quoted(first)}, and {_quoted(other)}"
    of_text = next((claim for claim in (first, other) if claim.subject == Subject.TEXT), None)
    if of_text and first.subject != other.subject and field == "language" and is_english(of_text.language):
        fix = "Its text may be a translation; if it is none, map the right key with fields.language"
        raise RowError(Reason.BAD_LANGUAGE, f"{cause}. {fix}.", {"fields.target_lang": of_text.path})
    raise RowError(Reason.BAD_LANGUAGE, f"{cause}. Map the right key.", {f"fields.{field}": (of_text or first).path})


def _refuse_doubts(claims: list[Claim], row: Row, *, language: str, others: list[str]) -> None:
    """A key that may or may not be about the speech does no harm if it names one of the sample's languages."""
    for path, own in _by_path(claims).items():
        if any(_is_among(known, own) for known in others):
            continue
        cause = f"{_quoted(own[0])}, which may be the language of the speech"
        if language or row.nested(path) is None:
            fix = 'If it is, give it as "language"'
            raise RowError(Reason.BAD_LANGUAGE, f"{cause}. {fix}.", {"rows.plain_fields": [path]})
        fix = "If it is not, add the key to rows.plain_fields"
        raise RowError(Reason.BAD_LANGUAGE, f"{cause}. {fix}.", {"fields.language": path})


def _by_path(claims: list[Claim]) -> dict[str, list[Claim]]:
    by_path: dict[str, list[Claim]] = {}
    for claim in claims:
        by_path.setdefault(claim.path, []).append(claim)
    return by_path


def _quoted(claim: Claim) -> str:
    return f'"{claim.path[:80]}" says {claim.language[:40]!r}'
