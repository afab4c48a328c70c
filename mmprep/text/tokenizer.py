"""This is the exported tokenizer. No other module of a build imports the `tokenizers` library."""

import json
from collections.abc import Sequence
from functools import cached_property

import tokenizers

from mmprep.errors import UsageError
from mmprep.text.guard import GUARD
from mmprep.text.settings import TokenizerInfo


class Tokenizer:
    def __init__(self, definition: str, info: TokenizerInfo) -> None:
        self.info = info
        self._definition = definition
        self._plain = tokenizers.Tokenizer.from_str(definition)
        self._plain.post_processor = None  # It would trim offsets. `info` holds the tokens that it adds.
        self.added_tokens = [token.content for token in self._plain.get_added_tokens_decoder().values()]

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
        return [token for text in texts if (token := self.id_of(text)) is not None]

    def spell(self, token_id: int) -> str:
        text = self._plain.id_to_token(token_id)
        if text is None:
            raise UsageError(f"The model uses token {token_id}, which its tokenizer lacks. Save both together again.")
        return text

    def encode(self, text: str) -> tokenizers.Encoding:
        """Tokenize `text`, and add nothing around it."""
        return (self._guarded if GUARD in text else self._plain).encode(text, add_special_tokens=False)
