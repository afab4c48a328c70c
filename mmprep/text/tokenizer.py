"""The exported tokenizer, and the guard that keeps control tokens in users' text as plain text."""

import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property

import tokenizers
from msgspec import Struct

from mmprep.errors import UsageError

# Two Unicode noncharacters. Inside a control token they stop it from matching, and the normaliser then drops them.
GUARD = "\ufdd0\ufdef"


class TokenizerInfo(Struct, frozen=True):
    file: str  # in the dataset's folder
    special_tokens: dict[str, str]
    pad_token_id: int
    prefix_ids: tuple[int, ...]  # what `add_special_tokens` puts around a text
    suffix_ids: tuple[int, ...]
    languages: dict[str, str] = {}  # Whisper's, name → code


class Guard:
    def __init__(self, control_texts: Iterable[str]) -> None:
        texts = sorted({text for text in control_texts if len(text) > 1}, key=len, reverse=True)
        # Each match is one character long, so that control texts which overlap are all broken up.
        self._pattern = re.compile(f"(?=(?:{'|'.join(map(re.escape, texts)) or '(?!)'})).", re.DOTALL)
        self._any = re.compile("|".join(map(re.escape, texts)) or "(?!)")

    def __call__(self, text: str) -> str:
        return self._pattern.sub(lambda match: match[0] + GUARD, text) if self._any.search(text) else text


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

    def encode(self, texts: Sequence[str]) -> list[tokenizers.Encoding]:
        plain = iter(self._plain.encode_batch([text for text in texts if GUARD not in text], add_special_tokens=False))
        return [
            self._guarded.encode(text, add_special_tokens=False) if GUARD in text else next(plain) for text in texts
        ]
