"""A span is a range of characters in a text. It has to move when the text is edited."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from mmprep.rows.parsed import Turn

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


def edited_turn(turn: Turn, edits_of: Callable[[str], list[Edit]]) -> Turn:
    """Return the turn with each of its texts edited, and with its untrained spans moved to match."""
    parts, all_edits, offset = [], [], 0
    for part in turn.parts:
        if isinstance(part, str):
            edits = edits_of(part)
            all_edits += [(offset + start, offset + end, text) for start, end, text in edits]
            offset += len(part)
            part = edited(part, edits)
        parts.append(part)
    return replace(turn, parts=parts, untrained_text=moved(turn.untrained_text, all_edits))
