"""A language is understood as people write it: as a code, a locale, a model's token, or a name in any language."""

import re
from functools import lru_cache

_LONGEST = 80  # characters
_WRAPPING = re.compile(r"^<\||\|>$|^__(label__)?|__$|\.utf-?8$", re.IGNORECASE)  # of tokens and POSIX locales
_BETWEEN_WORDS = re.compile(r"[-_,;/+&|()\s]+")


@lru_cache(1024)
def standard_tag(written: str) -> str | None:
    """Return the BCP 47 tag of one language, or None if the text names none, or several."""
    from langcodes import Language, tag_is_valid  # It is slow to import, and only speech needs it.
    from langcodes.data_dicts import LIKELY_SUBTAGS

    text = _WRAPPING.sub("", written.strip())
    if len(text) > _LONGEST or not text.isprintable():
        return None
    if text.isascii() and tag_is_valid(text):
        language = Language.get(text)
        return str(language.prefer_macrolanguage()) if language.language else None
    if len(text) == 2 and text.isascii():  # People write "jp" and "cn", which are countries.
        return LIKELY_SUBTAGS.get(f"und-{text.upper()}", "").partition("-")[0] or None
    first, *others = [word for word in _BETWEEN_WORDS.split(text) if word] or [""]
    if others and all(len(word) <= 3 and word.isascii() and tag_is_valid(word) for word in (first, *others)):
        return None  # "zh-en" is a mixture or a translation.
    # langcodes ignores what follows a name, and so would take "Hindi-English" for Hindi.
    of_whole, of_first = _named(text, "en"), _named(first, "en")
    of_others = [tag for word in others if (tag := _named(word, "en"))]
    if of_first and of_first == of_whole and not all(are_alike(of_first, tag) for tag in of_others):
        return None
    return of_whole or next(iter(of_others), None) or _named(text, None)


def _named(name: str, in_language: str | None) -> str | None:
    """Return the tag of the language that has this name in one language, or in any."""
    from langcodes import find, standardize_tag

    try:
        return standardize_tag(find(name, in_language), macro=True)
    except LookupError:
        return None


@lru_cache(1024)
def codes_of(written: str) -> tuple[str, ...]:
    """Return a language's code, and then that of its macrolanguage if it has one: "nb" and "no" for "nb-NO"."""
    from langcodes.data_dicts import MACROLANGUAGES

    if (tag := standard_tag(written)) is None:
        return ()
    code = tag.partition("-")[0]
    return (code, MACROLANGUAGES[code]) if code in MACROLANGUAGES else (code,)


def are_alike(one: str, other: str) -> bool:
    """Say whether two spellings mean one language, or a language and its macrolanguage."""
    ones, others = codes_of(one), codes_of(other)
    if not ones or not others:
        return one.strip().lower() == other.strip().lower()
    return ones[0] in others or others[0] in ones


def is_english(written: str) -> bool:
    return codes_of(written) == ("en",)
