"""A text's tokens have ids, and each has a span of the text's characters."""

from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from functools import cached_property
from typing import TYPE_CHECKING, cast

import numpy as np

from mmprep.text.spans import Span

if TYPE_CHECKING:
    import tokenizers


class Tokenized(ABC):
    """Spans are worked out only when they are asked for."""

    array: np.ndarray  # the ids, as int32

    @property
    def ids(self) -> list[int]:
        return self.array.tolist()

    @abstractmethod
    def spans(self) -> np.ndarray:
        """Return [tokens, 2]: each token's first character, and the one after its last."""

    @abstractmethod
    def overlapping(self, span: Span) -> Span:
        """Return the first token that overlaps a span of characters, and the token after the last."""


class WithOffsets(Tokenized):
    """The `tokenizers` library tells the spans."""

    def __init__(self, encoding: "tokenizers.Encoding") -> None:
        self.array, self._encoding = np.array(encoding.ids, np.int32), encoding

    def spans(self) -> np.ndarray:
        return np.array(self._encoding.offsets, np.int64).reshape(-1, 2)

    def overlapping(self, span: Span) -> Span:
        # Bisection asks for few tokens' characters. Listing them all would add a fifth to the cost of tokenizing.
        def characters(place: int) -> Span:
            return cast(Span, self._encoding.token_to_chars(place))

        places = range(len(self.array))
        first = bisect_right(places, span[0], key=lambda place: characters(place)[1])
        return first, bisect_left(places, span[1], key=lambda place: characters(place)[0])


class WithLengths(Tokenized):
    """The tokens' bytes, end to end, are the text's. One that holds a part of a character spans all of it."""

    def __init__(self, ids: np.ndarray, byte_counts: np.ndarray, utf8: bytes) -> None:
        self.array, self._byte_counts, self._utf8 = ids, byte_counts, utf8

    @cached_property
    def _starts_and_ends(self) -> tuple[np.ndarray, np.ndarray]:
        ends = self._byte_counts.cumsum()
        starts = ends - self._byte_counts
        if self._utf8.isascii():
            return starts, ends
        top_bits = np.frombuffer(self._utf8, np.uint8) >> 6
        begins_character = top_bits != 0b10  # UTF-8 marks a character's later bytes so.
        characters_begun = begins_character.cumsum()  # up to and with each byte
        return characters_begun[starts] - 1, characters_begun[ends - 1]

    def spans(self) -> np.ndarray:
        return np.column_stack(self._starts_and_ends)

    def overlapping(self, span: Span) -> Span:
        starts, ends = self._starts_and_ends
        return int(ends.searchsorted(span[0], "right")), int(starts.searchsorted(span[1]))
