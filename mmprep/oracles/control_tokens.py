"""A pipeline takes a control token in a row's text for a real one. It is made to keep that as text, as a build does."""

import re
from collections.abc import Iterable
from typing import Any

from tokenizers import AddedToken, normalizers

from mmprep.text.guard import GUARD


def teach_breaks(tokenizer: Any) -> None:
    """Make a tokenizer drop what `broken_up` puts in."""
    backend = tokenizer.backend_tokenizer
    steps = [normalizers.Replace(GUARD, ""), *([] if backend.normalizer is None else [backend.normalizer])]
    backend.normalizer = normalizers.Sequence(steps)


def keep_broken(tokenizer: Any, text: str) -> None:
    """A normalised token is matched after its break is dropped. Have those that `text` breaks up matched before."""
    if GUARD not in text:
        return
    backend = tokenizer.backend_tokenizer
    for token in backend.get_added_tokens_decoder().values():
        if token.normalized and token.content[0] + GUARD + token.content[1:] in text:
            same = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "special")}
            backend.add_tokens([AddedToken(token.content, normalized=False, **same)])


def any_of(texts: Iterable[str]) -> str:
    """Return a pattern that matches each of these texts, and the longest where several would."""
    return "|".join(map(re.escape, sorted(set(texts), key=len, reverse=True))) or "(?!)"


def broken_up(value: Any, pattern: str) -> Any:
    """Return a text, or nested lists and dicts of texts, in which nothing matches `pattern` any more."""
    if isinstance(value, dict):
        return {broken_up(key, pattern): broken_up(item, pattern) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [broken_up(item, pattern) for item in value]
    return re.sub(f"(?={pattern})(.)", rf"\1{GUARD}", value) if isinstance(value, str) else value
