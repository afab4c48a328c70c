"""A transcript must fit its language and its audio. The limits are wide, so that no true transcript breaks them."""

import re
from functools import lru_cache
from typing import TYPE_CHECKING

from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.rows.languages import codes_of, standard_tag

if TYPE_CHECKING:
    from regex import Pattern

# Tokens, and notes such as [laughter], <unk> or (inaudible), are not said.
_NOT_SAID = re.compile(r"<[^<>]{0,80}>|\[[^\[\]]{0,80}\]|\{[^{}]{0,80}\}|\([^()]{0,80}\)|（[^（）]{0,80}）")
_TIMESTAMP = re.compile(r"<\|(\d{1,9}\.\d{1,9})\|>")

# People say about 13 letters a second, and the fastest some 25. A character for a whole syllable counts as three.
_MOST_LETTERS_A_SECOND = 36
_SYLLABLE = r"[\p{Han}\p{Hangul}\p{Ethiopic}\p{Hiragana}\p{Katakana}]--[ゃゅょャュョ\p{Block=HangulJamo}]"
_LETTERS_OF_A_SYLLABLE = 3
_SLACK_SECONDS = 0.5  # Segments are often cut tightly.

# Unicode knows characters by these scripts, where a language tag has one code for their mixture or their variant.
_UNICODE_SCRIPTS = {"Hans": "Hani", "Hant": "Hani", "Jpan": "Hani Hira Kana", "Kore": "Hang", "Aran": "Arab"}
# langcodes gives a language's usual script. These languages are commonly written in others too.
_MORE_SCRIPTS = {
    **dict.fromkeys(("az", "kk", "uz"), "Latn Cyrl Arab"),
    **dict.fromkeys(("bs", "sr", "tk", "tt"), "Latn Cyrl"),
    **{"ha": "Arab", "pa": "Arab", "jv": "Java", "mn": "Mong", "sd": "Deva", "su": "Sund", "zh": "Bopo"},
    "sa": "Latn Beng Gujr Knda Mlym Telu",
}
# The most that other scripts may have of a text's letters. Speakers of any language use words in the Latin script,
# so a few of its letters say less about a text than a few of any other.
_MOST_FOREIGN_BESIDE_LATIN, _MOST_FOREIGN = 0.7, 0.5
_MOST_WORDS_OF_A_NAME = 3


def check_speaking_time(text: str, seconds: float) -> None:
    """Raise `RowError` if nobody can say the text in this time, or if it has a timestamp after that."""
    fix = "Check that the text belongs to this file, and its offset and duration"
    last_timestamp = max(map(float, _TIMESTAMP.findall(text)), default=0.0)
    if last_timestamp > seconds + _SLACK_SECONDS:
        cause = f"its text has a timestamp at {last_timestamp:g} s, and its audio lasts {seconds:.2f} s"
        raise RowError(Reason.BAD_TRANSCRIPT, f"{cause}. Count from the start of the segment.")
    letters = _length(_NOT_SAID.sub(" ", text), r"\p{L}\p{N}")
    if letters > _MOST_LETTERS_A_SECOND * (seconds + _SLACK_SECONDS):
        cause = f"nobody can say its transcript of {len(text):,} characters in the {seconds:.2f} s of its audio"
        raise RowError(Reason.BAD_TRANSCRIPT, f"{cause}. {fix}.")


def check_script(text: str, language: str) -> None:
    """Raise `RowError` if the text is not in the language's script, but for names and words of other languages."""
    if (scripts := _scripts_of(language)) is None:
        return  # The model will not know the language either.
    said = _NOT_SAID.sub(" ", text)
    own_letters = "".join(rf"\p{{Script={script}}}" for script in scripts)
    own = _length(said, rf"\p{{L}}&&[{own_letters}]")
    foreign = _length(said, rf"\p{{L}}--[{own_letters}\p{{Latin}}\p{{Common}}]")
    if own or foreign:
        fits = foreign <= (own + foreign) * (_MOST_FOREIGN_BESIDE_LATIN if "Latn" in scripts else _MOST_FOREIGN)
    else:
        fits = _is_a_name_or_a_word(said)
    if not fits:
        cause = f"its text {text[:40]!r} is not in the script of its language, {language[:40]!r}"
        fix = 'Give the row its "language". A transliteration needs its script in the tag, as in "hi-Latn"'
        raise RowError(Reason.BAD_LANGUAGE, f"{cause}. {fix}.")


def _is_a_name_or_a_word(text: str) -> bool:
    """Such as "OK" or "iPhone 15 Pro", which may be all that someone says in any language."""
    words = [word for word in text.split() if any(map(str.isalpha, word))]
    return len(words) <= 1 or (len(words) <= _MOST_WORDS_OF_A_NAME and not any(map(str.islower, words)))


@lru_cache(256)
def _scripts_of(language: str) -> tuple[str, ...] | None:
    """Return the scripts that a language is written in, as Unicode names them, or None if they are not known."""
    from langcodes import Language
    from regex import error

    if (tag := standard_tag(language)) is None:
        return None
    codes = codes_of(language)
    usual = [Language.get(each).maximize().script or "" for each in (tag, *codes)]
    names = [_UNICODE_SCRIPTS.get(script, script) for script in usual] + [_MORE_SCRIPTS.get(code, "") for code in codes]
    scripts = tuple(dict.fromkeys(" ".join(names).split()))
    try:
        _runs_of("".join(rf"\p{{Script={script}}}" for script in scripts))
    except error:  # A tag may name a script that Unicode does not, such as Fraktur.
        return None
    return scripts


def _length(text: str, characters: str) -> int:
    """Return how many letters the text's characters of this class count as."""
    chosen = "".join(_runs_of(characters).findall(text))
    syllables = 0 if chosen.isascii() else sum(map(len, _runs_of(_SYLLABLE).findall(chosen)))
    return len(chosen) + (_LETTERS_OF_A_SYLLABLE - 1) * syllables


@lru_cache(256)
def _runs_of(characters: str) -> "Pattern[str]":
    import regex  # Unlike `re`, it knows scripts. It is slow to import, and only speech needs it.

    return regex.compile(f"[{characters}]+", regex.VERSION1)
