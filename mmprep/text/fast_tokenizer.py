"""The `fastokens` library is many times as fast as `tokenizers`, and young. So it is never simply believed.

For each vocabulary it must first pass probes. After that a sample of the texts is compared, and so is the
neighbourhood of every character that was not met before, since two libraries may know different versions of Unicode.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from itertools import product
from typing import Any, Self

import msgspec
import numpy as np
import tokenizers

from mmprep.common.hashing import unit_interval
from mmprep.errors import MmprepError
from mmprep.text.tokenized import Tokenized, WithLengths, WithOffsets

_COMPARED_SHARE = 1 / 64
_FIRST_COMPARED_CHARACTERS = 100_000
_NEIGHBOURS = 24  # characters on each side of a new one
_SPACE_AS_METASPACE = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")

_SPACES = (" ", "  ", "\n", "\n\n", " \n", "\r\n", "\t", "\x0b", "\x1c", "\x85", "\xa0", "\u2028", "\u3000", "\u200b")
_WORDS = (
    *("word", "Word", "camelCaseHTTPServer", "it's", "IT'S", "we’ll", "'ſ", "1", "1234567", "3.14", "x2", "...", "?!"),
    *(
        "a/b\\c",
        "<tag>",
        "café",
        "cafe\u0301",
        "İstanbul",
        "ﬁ",
        "ǅ",
        "Ⅻ",
        "²",
        "١٢٣",
        "日本語のテキスト",
        "한국어",
        "ไทย",
    ),
    *("हिन्दी", "עברית", "🙂", "👩🏽‍🔬", "🇫🇮", "𝔘𝔫𝔦", "\x00", "\x7f", "\ufeff", "\ufffd", "\ue000", "\U0010ffff", "▁"),
)


class FastTokenizerError(MmprepError):
    """It has passed its probes, and has then tokenized a row's text otherwise than `tokenizers` does."""


class _Steps(msgspec.Struct):
    """Only this much of a tokenizer's definition is decoded."""

    normalizer: dict[str, Any] | None = None
    pre_tokenizer: msgspec.Raw = msgspec.Raw()


class FastTokenizer:
    def __init__(self, encode_flat: Callable[[list[str]], Any], oracle: tokenizers.Tokenizer, steps: _Steps) -> None:
        self._encode_flat, self._oracle = encode_flat, oracle
        self._composes = "NFC" in str(steps.normalizer)
        self._byte_counts = _byte_counts(oracle, is_byte_level=b'"ByteLevel"' in bytes(steps.pre_tokenizer))
        self._known_characters = set(map(chr, range(128)))
        self._compared_characters = 0

    @classmethod
    def proved(cls, definition: str, oracle: tokenizers.Tokenizer, own_probes: Iterable[str]) -> Self | None:
        """Return it, or None if it does not take this vocabulary, or fails a probe. `oracle` has that definition."""
        import fastokens

        steps = msgspec.json.decode(definition, type=_Steps)
        if not _keeps_the_text(steps.normalizer):
            return None
        try:
            fast = cls(fastokens.Tokenizer.from_json_str(definition).encode_batch_flat, oracle, steps)
            added = [token.content for token in oracle.get_added_tokens_decoder().values()]
            for probe in (*_probes(added), *own_probes):
                fast._compared(probe)
        except (ValueError, FastTokenizerError):
            return None
        return fast if fast._with_lengths("A plain text.") else None

    def encode(self, text: str) -> Tokenized:
        """Return the tokens of `text`, or raise `FastTokenizerError`."""
        if not text.isascii():
            for character in set(text) - self._known_characters:
                place = text.index(character)
                self._compared(text[max(place - _NEIGHBOURS, 0) : place + _NEIGHBOURS])
                self._known_characters.add(character)
        is_sampled = self._compared_characters < _FIRST_COMPARED_CHARACTERS or unit_interval(text) < _COMPARED_SHARE
        if not is_sampled and (tokens := self._with_lengths(text)):
            return tokens
        self._compared_characters += len(text)
        return self._compared(text)

    def _ids(self, text: str) -> np.ndarray | None:
        """Return None for a text that is beyond the limits of its regular expressions."""
        try:
            ids = np.frombuffer(self._encode_flat([text])[0], np.uint32)
        except ValueError:
            return None
        if len(ids) and ids.max() >= len(self._byte_counts):
            raise FastTokenizerError("it gives an id beyond the vocabulary")
        return ids.astype(np.int32)

    def _with_lengths(self, text: str) -> WithLengths | None:
        """It tells no spans, so they are taken from the tokens' lengths. Return None where those do not tell them."""
        if (self._composes and not unicodedata.is_normalized("NFC", text)) or (ids := self._ids(text)) is None:
            return None
        byte_counts, utf8 = self._byte_counts[ids], text.encode()
        return WithLengths(ids, byte_counts, utf8) if byte_counts.sum() == len(utf8) else None

    def _compared(self, text: str) -> Tokenized:
        """Return the tokens that `tokenizers` gives, once ours are found to be the same."""
        theirs, ours = WithOffsets(self._oracle.encode(text, add_special_tokens=False)), self._with_lengths(text)
        ids = self._ids(text) if ours is None else ours.array
        if ids is not None and not np.array_equal(ids, theirs.array):
            raise FastTokenizerError("its ids differ")
        if ours is not None and not np.array_equal(ours.spans(), theirs.spans()):
            raise FastTokenizerError("the spans of its tokens differ")
        return theirs


def _keeps_the_text(normalizer: dict[str, Any] | None) -> bool:
    """Say whether the normalizer leaves each character of ordinary text in its place."""
    if normalizer is None or normalizer in ({"type": "NFC"}, _SPACE_AS_METASPACE):
        return True
    return normalizer["type"] == "Sequence" and all(map(_keeps_the_text, normalizer["normalizers"]))


def _byte_counts(tokenizer: tokenizers.Tokenizer, *, is_byte_level: bool) -> np.ndarray:
    """Return how many bytes of text each id stands for."""

    def count(token: str) -> int:
        return 1 if _BYTE_TOKEN.fullmatch(token) else len(token.replace("▁", " ").encode())

    vocabulary, added = tokenizer.get_vocab(), tokenizer.get_added_tokens_decoder()
    counts = np.zeros(max(vocabulary.values(), default=0) + 1, np.int64)
    counts[list(vocabulary.values())] = list(map(len if is_byte_level else count, vocabulary))
    counts[list(added)] = [len(token.content.encode()) for token in added.values()]
    return counts


def _probes(added_tokens: list[str]) -> Iterator[str]:
    """Yield texts on which tokenizers are known to disagree."""
    yield from ("", *_SPACES, *(piece * 300 for piece in ("a", " ", "\n", "7", "-", "猫")))
    for character in map(chr, range(128)):
        yield f"{character}a{character}1{character} {character}{character}\n{character}"
    for word in _WORDS:
        yield "".join(f"{word}{space}" for space in _SPACES)
        yield "".join(f"{word}{other}" for other in _WORDS if unicodedata.is_normalized("NFC", other))
    for start, around in product(range(0, len(added_tokens), 32), ("", "a", " ", "\n")):
        tokens = added_tokens[start : start + 32]
        yield around.join(["", *tokens, *(token[:-1] for token in tokens), ""])
