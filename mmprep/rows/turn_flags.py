"""A row says which of its turns to train on by a flag in each of them, or by one list of flags beside them."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from mmprep.rows.key_words import is_named, key_words, words
from mmprep.rows.values import as_flag, as_list

_TRAINING = words("loss losses train trained training trainable weight weights learn learnable supervise supervised")
_NEGATING = words("masked ignore ignored skip skipped exclude excluded no not dont disable disabled frozen")
_BESIDE = words(
    "is on do use has for from in with compute calculate calc enable should need step scale mask masks flag flags "
    "turn turns message messages assistant response responses per"
)


@lru_cache(4096)
def trains_if_true(key: str) -> bool | None:
    """Return whether a true flag under this key asks for training or forbids it; None if the name does not say.

    A bare "mask" does not say: it is 1 for what is trained on in some tools, and for what is not in others.
    """
    own = key_words(key)
    if not is_named(own, by=_TRAINING | _NEGATING, beside=_BESIDE):
        return None
    return own.isdisjoint(_NEGATING)


def as_flags(value: Any) -> list[bool] | None:
    """Return a list of 0 and 1, or of false and true, as flags; None for any other value."""
    items = as_list(value)
    if not items or not all(as_flag(item) is not None or item in (0, 1) for item in items):
        return None
    return [bool(item) if as_flag(item) is None else bool(as_flag(item)) for item in items]


def flags_of_answers(flags: list[bool], roles: Sequence[str | None]) -> list[bool] | None:
    """Return each answer's flag, where there is one for each turn, each but the system prompt, or each answer."""
    for counted in (roles, [role for role in roles if role != "system"], [r for r in roles if r == "assistant"]):
        if len(counted) == len(flags):
            return [flag for flag, role in zip(flags, counted, strict=True) if role == "assistant"]
    return None
