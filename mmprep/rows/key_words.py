"""A key is judged by the words of its name, so that "start_time", "startTime" and "Start time" are one key."""

import re
from functools import lru_cache

Words = frozenset[str]


def words(text: str) -> Words:
    """Return a vocabulary that is written with spaces between its words."""
    return frozenset(text.split())


_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W\d_]+")
# People join two of these with nothing between them, as in "starttime" and "lossmask".
_JOINABLE = words(
    "start end begin stop time times stamp stamps span range frame frames rate loss mask weight sample "
    "real system prompt ground truth image video audio id ids name is correct"
)
_JOINED_ALWAYS = words("timestamp timestamps")


@lru_cache(4096)
def key_words(key: str) -> Words:
    """Return the words of a key, in lower case: "videoID_2" has video, id and 2."""
    return frozenset(part for word in _WORD.findall(key) for part in _parts(word.lower()))


def _parts(word: str) -> tuple[str, ...]:
    halves = ((word[:cut], word[cut:]) for cut in range(2, min(len(word), 8)))
    joined = next((pair for pair in halves if _JOINABLE.issuperset(pair)), None)
    return (word,) if joined is None or word in _JOINED_ALWAYS else joined


def is_named(own: Words, *, by: Words, beside: Words = frozenset()) -> bool:
    """Say whether a name has one of the words `by`, and no other word but those `beside`."""
    return not own.isdisjoint(by) and own <= by | beside


_TRAINING = words("loss losses train trained training trainable weight weights learn learnable supervise supervised")
WEIGHT_WORDS = words("weight weights scale")
_NEGATING = words("masked ignore ignored skip skipped exclude excluded no not dont disable disabled frozen")
_BESIDE_TRAINING = words(
    "is on do use has for from in with compute calculate calc enable should need step scale mask masks flag flags "
    "turn turns message messages assistant response responses per"
)


@lru_cache(4096)
def trains_if_true(key: str) -> bool | None:
    """Return whether a true flag under this key asks for training or forbids it; None if the name does not say.

    A bare "mask" does not say: it is 1 for what is trained on in some tools, and for what is not in others.
    """
    own = key_words(key)
    if not is_named(own, by=_TRAINING | _NEGATING, beside=_BESIDE_TRAINING):
        return None
    return own.isdisjoint(_NEGATING)
