"""A span is a range of characters in a text. It has to move when the text is edited."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence

Span = tuple[int, int]
Edit = tuple[int, int, str]  # a span, and what takes its place


def edited(text: str, edits: Iterable[Edit]) -> str:
    """Apply edits that are in order and do not overlap."""
    pieces, at = [], 0
    for start, end, replacement in edits:
        pieces += [text[at:start], replacement]
        at = end
    return "".join([*pieces, text[at:]])


def moved(spans: Sequence[Span], edits: Sequence[Edit]) -> list[Span]:
    """Return where `spans` lie after the edits. Text that is inserted at a span's end becomes part of it."""
    if not spans:
        return []
    ends, growths = [], [0]
    for start, end, replacement in edits:
        ends.append(end)
        growths.append(growths[-1] + len(replacement) - (end - start))

    def place(position: int) -> int:
        passed = bisect_right(ends, position)
        if passed < len(edits) and edits[passed][0] < position:  # It lies within an edit.
            position = edits[passed][0]
        return position + growths[passed]

    return [(place(start), place(end)) for start, end in spans]
