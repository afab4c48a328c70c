"""Conversations of one shape share what was learnt of their render, which spares most rows a second one.

A shape is a conversation's messages with a stand-in for each text. If a row's render is its shape's with the texts
filled in, then every text has reached it, and the labels lie where the shape's do.
"""

from dataclasses import dataclass
from typing import Self

from mmprep.text.labels import Labels
from mmprep.text.pieces import Located, split_space
from mmprep.text.spans import edited, moved
from mmprep.text.template import Message


def shape_of(messages: list[Message]) -> tuple[list[Message], list[str]]:
    """Return messages that have no tool calls with a number in place of each text, and the texts."""
    texts: list[str] = []

    def stand_in(text: str) -> str:
        before, core, after = split_space(text)
        if not core:
            return text
        texts.append(core)
        return f"{before}{len(texts) - 1}{after}"

    shape = []
    for message in messages:
        content = message["content"]
        if isinstance(content, str):
            shaped = message | {"content": stand_in(content)}
        else:
            parts = [part | {"text": stand_in(part["text"])} if "text" in part else part for part in content]
            shaped = message | {"content": parts}
        if "thinking" in message:
            shaped["reasoning_content"] = shaped["thinking"] = stand_in(message["thinking"])
        shape.append(shaped)
    return shape, texts


@dataclass(frozen=True)
class ShapeRender:
    """This is the render of a shape. Each slot is the span of a stand-in, and the number of its text."""

    text: str
    slots: list[tuple[int, int, int]]
    labels: Labels
    turns_without_reasoning: frozenset[int]

    @classmethod
    def of(cls, text: str, located: Located, labels: Labels) -> Self:
        slots = [(place.start, place.end, int(place.piece.text)) for place in located.places]
        return cls(text, slots, labels, located.turns_without_reasoning)

    def labels_in(self, text: str, texts: list[str]) -> Labels | None:
        """Return the labels of a row's render, or None if the template has treated its `texts` otherwise."""
        edits = [(start, end, texts[number]) for start, end, number in self.slots]
        if edited(self.text, edits) != text:
            return None
        unended = [end for _, end in moved([(end, end) for end in self.labels.unended], edits)]
        return Labels(moved(self.labels.trained, edits), [], unended)
