"""This is the exported tokenizer. It runs on `tokenizers`, and for much text on the fast tokenizer."""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import tokenizers

from mmprep.errors import UsageError
from mmprep.text.control_tokens import GUARD
from mmprep.text.fast_tokenizer import FastTokenizer
from mmprep.text.settings import TokenizerInfo
from mmprep.text.tokenized import Tokenized, WithOffsets

# Tokenizing takes some 200 bytes of memory for each character. So a text over this length is first counted in windows.
_HUGE_CHARACTERS = 1 << 19
_WINDOW_CHARACTERS = 1 << 16
_EDGE_TOKENS = 64  # A window has far fewer tokens than this that are only there because it was cut out of a text.
_FAST_FROM_CHARACTERS = 300_000  # Loading the fast tokenizer takes a second, which a small build is spared.


class Excess(NamedTuple):
    """So many characters at one end of a text have at least so many tokens."""

    characters: int
    tokens: int


class TooManyTokens(Exception):
    """A huge text has at least `count` tokens, which is over the tokenizer's `max_tokens`."""

    def __init__(self, count: int) -> None:
        self.count = count


class Tokenizer:
    """`max_tokens` is the most that a sample may have. It only spares work: a smaller text is tokenized regardless."""

    max_tokens: int | None = None

    def __init__(self, definition: str, info: TokenizerInfo, *, may_be_fast: bool = False) -> None:
        self.info, self.languages = info, info.languages
        self._definition = definition
        self._plain = tokenizers.Tokenizer.from_str(definition)
        self._plain.post_processor = None  # It would trim offsets. `info` holds the tokens that it adds.
        added = self._plain.get_added_tokens_decoder().values()
        self.added_tokens = [token.content for token in added]
        self.special_tokens = [token.content for token in added if token.special]
        self.own_probes: list[str] = []  # The fast tokenizer must also get these texts right.
        self._may_be_fast, self._characters = may_be_fast, 0

    @cached_property
    def _fast(self) -> FastTokenizer | None:
        return FastTokenizer.proved(self._definition, self._plain, self.own_probes)

    @cached_property
    def _guarded(self) -> tokenizers.Tokenizer:
        definition = json.loads(self._definition) | {"post_processor": None}
        steps = [{"type": "Replace", "pattern": {"String": GUARD}, "content": ""}, definition["normalizer"]]
        definition["normalizer"] = {"type": "Sequence", "normalizers": [step for step in steps if step]}
        for token in definition["added_tokens"]:
            token["normalized"] = False  # Match before the guard is dropped.
        return tokenizers.Tokenizer.from_str(json.dumps(definition))

    def id_of(self, text: str) -> int | None:
        return self._plain.token_to_id(text)

    def ensure_tokens(self, texts: Sequence[str]) -> list[int]:
        """Return the ids of `texts`, after adding those that are not tokens yet."""
        if missing := [text for text in texts if self.id_of(text) is None]:
            self._plain.add_special_tokens(missing)
            self._definition = self._plain.to_str()
            vars(self).pop("_fast", None)
        return [token for text in texts if (token := self.id_of(text)) is not None]

    def token_text(self, token_id: int) -> str:
        text = self._plain.id_to_token(token_id)
        if text is None:
            raise UsageError(f"The model uses token {token_id}, which its tokenizer lacks. Save both together again.")
        return text

    def encode(self, text: str, *, is_bounded: bool = False) -> Tokenized:
        """Tokenize `text`, and add nothing around it. Unless the caller has bounded it, raise `TooManyTokens`."""
        if not is_bounded and self.max_tokens is not None and (excess := self.excess(text, self.max_tokens)):
            raise TooManyTokens(excess.tokens)
        if GUARD in text:
            return WithOffsets(self._guarded.encode(text, add_special_tokens=False))
        self._characters += len(text)
        if self._may_be_fast and self._characters > _FAST_FROM_CHARACTERS and self._fast is not None:
            return self._fast.encode(text)
        return WithOffsets(self._plain.encode(text, add_special_tokens=False))

    def excess(self, text: str, limit: int, *, from_end: bool = False) -> Excess | None:
        """Return how much of a huge text is surely over `limit` tokens. Return None if it may fit, or is not huge."""
        if len(text) <= _HUGE_CHARACTERS:
            return None
        count = 0
        for done in range(0, len(text), _WINDOW_CHARACTERS):
            start = len(text) - done - _WINDOW_CHARACTERS if from_end else done
            window = text[max(start, 0) : start + _WINDOW_CHARACTERS]
            count += max(len(self.encode(window, is_bounded=True).array) - _EDGE_TOKENS, 0)
            if count > limit + _EDGE_TOKENS:
                return Excess(min(done + _WINDOW_CHARACTERS, len(text)), count)
        return None
