"""A text of any length is tokenized in little memory, in windows that overlap.

Only the tokens near a window's edges depend on where it was cut. So two windows are joined in the middle of their
overlap, once they are seen to agree there. Where they do not, the first one grows, and the join is tried further on.
"""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from mmprep.text.tokenizer import Tokenizer

WINDOW_CHARACTERS = 1 << 17
_OVERLAP_SHARE = 32


def tokens_with_spans(tokenizer: "Tokenizer", text: str, window: int = WINDOW_CHARACTERS) -> np.ndarray:
    """Return [tokens, 3]: each token's id, its first character, and the character after its last."""

    def tokens_between(start: int, stop: int) -> np.ndarray:
        encoding = tokenizer.encode(text[start:stop], is_bounded=True)
        spans = np.array(encoding.offsets, np.int64).reshape(-1, 2) + start
        return np.column_stack([np.array(encoding.ids, np.int64), spans])

    overlap, done = window // _OVERLAP_SHARE, []
    start, stop, taken = 0, window, 0  # `taken` of this window's tokens are done
    current = tokens_between(start, stop)
    while stop < len(text):
        # The next window begins where a token does, which keeps a run of digits or of one letter in step.
        begins = current[np.searchsorted(current[:, 1], stop - overlap) :, 1]
        next_start = int(begins[0]) if len(begins) else stop - overlap
        following = tokens_between(next_start, next_start + window)
        middle = [stop - overlap * 3 // 4, stop - overlap // 4]
        ours, theirs = (slice(*np.searchsorted(each[:, 1], middle)) for each in (current, following))
        if len(current[ours]) and np.array_equal(current[ours], following[theirs]):
            done.append(current[taken : ours.start])
            start, stop, taken, current = next_start, next_start + window, theirs.start, following
        else:
            stop += stop - start
            current = tokens_between(start, stop)
    return np.concatenate([*done, current[taken:]])
