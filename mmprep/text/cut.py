"""An overlong sample is cut where no media is split."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from mmprep.text.render import Rendered
from mmprep.text.settings import Cut

if TYPE_CHECKING:
    from mmprep.text.tokenizer import Tokenizer

_OPENING = 256  # characters, which show whether the template wrote the BOS token itself


def abridge(rendered: Rendered, cut: Cut, tokenizer: "Tokenizer") -> None:
    """Remove text that the cut is sure to drop from a huge render, so that it is never tokenized. Media stays."""
    text = rendered.text
    excess = tokenizer.excess(text, cut.max_tokens, from_end=cut.side == "left")
    if excess is None:
        return
    if cut.side == "left":
        start, end = _OPENING, len(text) - excess.characters
    else:
        start, end = excess.characters, len(text) if rendered.closing is None else rendered.closing
    edits = []
    for media_start, media_end in [*rendered.media, (end, end)]:
        if start < min(media_start, end):
            edits.append((start, min(media_start, end), ""))
        start = max(start, media_end)
    rendered.edit(edits)
    rendered.is_abridged = bool(edits)


def dropped_range(
    *, length: int, limit: int, side: Literal["left", "right"], media: Sequence[tuple[int, int]], keep_end: int = 0
) -> tuple[int, int]:
    """Return the tokens to drop so that at most `limit` remain. A media span is kept or dropped whole.

    A cut on the right spares the last `keep_end` tokens: a prompt must still end with its generation prompt.
    """
    if side == "left":
        stop = length - limit
        return 0, next((end for start, end in media if start < stop < end), stop)
    first = max(limit - keep_end, 0)
    return next((start for start, end in media if start < first < end), first), length - keep_end
