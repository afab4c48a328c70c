"""A row's names and boxes are written into its text in the family's own way, for the stored size of each image."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from mmprep.codes import Reason
from mmprep.common import json_values
from mmprep.errors import RowError
from mmprep.media.types import Plan, Size
from mmprep.models.base import Family
from mmprep.rows.objects import TAG
from mmprep.rows.parsed import Box, Conversation, Outline, Turn
from mmprep.text.control_tokens import Guard
from mmprep.text.encoded import Encoded
from mmprep.text.encoder import TextEncoder
from mmprep.text.spans import edited_turn

_TOKEN_LIKE = re.compile(r"<[^<>\s]+>")
SLACK_PIXELS = 0.5  # A corner that was worked out as x + width often lies a hair outside.


def has_objects(content: Conversation) -> bool:
    """Say whether any tag of the conversation is still to be filled."""
    return bool(content.ground_truth_objects) or any(turn.objects for turn in content.turns)


def fill_objects(content: Conversation, plans: Sequence[Plan], family: Family) -> Conversation:
    """Return the conversation with text in the place of each tag, and with the outlines that `show` draws."""
    if family.box_tokens is None:
        raise RowError(
            Reason.GROUNDING_TAGS,
            f'{family.title} has no box format that "objects" could be written in. Use a Qwen-VL or Qwen-Omni model, '
            "or write the names and boxes into the text, in the model's own format.",
        )
    images = [number for number, plan in enumerate(plans) if plan.kind == "image"]
    writer = _Writer(family, plans, images, () if content.has_plain_boxes else family.box_tokens)
    objects = [*(each for turn in content.turns for each in turn.objects), *content.ground_truth_objects]
    return replace(
        content,
        turns=[writer.fill_turn(turn) for turn in content.turns],
        ground_truth=writer.fill_json(content.ground_truth, content.ground_truth_objects),
        ground_truth_objects=[],
        outlines=[writer.outline(box, name) for box, name in _named_boxes(objects)],
        needed_tokens=writer.tokens,
    )


def with_outlines(encoded: Encoded, content: Conversation, text: TextEncoder) -> Encoded:
    """Keep a conversation's outlines in its details. Raise `RowError` if its tokens would not mean its boxes."""
    for token in content.needed_tokens:
        if token not in text.tokenizer.added_tokens:
            cause = f"the model's tokenizer has no {token} token"
            raise RowError(
                Reason.GROUNDING_TAGS, f"{cause}. Write boxes without tokens.", {"prompt.box_format": "plain"}
            )
    if any(outline.media not in encoded.media for outline in content.outlines):
        raise RowError(Reason.OVERLONG, "a cut would drop an image that has boxes. Raise --seq-len.")
    encoded.details.boxes = renumbered(content.outlines, -encoded.media.start) or None
    return encoded


def box_range(plan: Plan, family: Family) -> Size:
    """Return what the model calls the bottom and the right edge of an image or a frame."""
    return (plan.shape[1], plan.shape[2]) if family.boxes_in_pixels else (1000, 1000)


def renumbered(outlines: Sequence[Outline] | None, shift: int) -> list[Outline]:
    """Return the outlines for a sample that has `shift` more media items before them."""
    return [replace(outline, media=outline.media + shift) for outline in outlines or ()]


def _named_boxes(objects: list[str | Box]) -> list[tuple[Box, str]]:
    """Pair boxes and names in order if there are as many of each. Otherwise a box takes the last name before it."""
    names = [each for each in objects if isinstance(each, str)]
    boxes = [each for each in objects if isinstance(each, Box)]
    if len(names) == len(boxes):
        return list(zip(boxes, names, strict=True))
    named, name = [], ""
    for each in objects:
        if isinstance(each, str):
            name = each
        else:
            named.append((each, name))
    return named


@dataclass(frozen=True)
class _Writer:
    family: Family
    plans: Sequence[Plan]
    images: list[int]  # the media number of each image
    tokens: tuple[str, ...]  # that open and close a name, and then a box; none for plain text

    def fill_turn(self, turn: Turn) -> Turn:
        texts = (self._text(each, is_tokenized=True) for each in turn.objects)
        filled = edited_turn(turn, lambda part: [(*tag.span(), next(texts)) for tag in TAG.finditer(part)])
        return replace(filled, objects=[])

    def fill_json(self, encoded: str, objects: list[str | Box]) -> str:
        """A tag can only stand within a JSON string, so its text is escaped as one."""
        texts = (json_values.dumps(self._text(each, is_tokenized=False))[1:-1] for each in objects)
        return TAG.sub(lambda _: next(texts), encoded)

    def outline(self, box: Box, name: str) -> Outline:
        """The outline follows the numbers that the model is given, and not the row's."""
        height, width = self._range(box)
        shares = (number / side for number, side in zip(self._numbers(box), (width, height) * 2, strict=False))
        return Outline(self.images[box.image], name, tuple(round(share, 5) for share in shares))

    def _text(self, each: str | Box, *, is_tokenized: bool) -> str:
        if isinstance(each, str):
            lookalikes = _TOKEN_LIKE.findall(each) if is_tokenized else []
            name = Guard(lookalikes)(each) if lookalikes else each
            return f"{self.tokens[0]}{name}{self.tokens[1]}" if self.tokens else name
        numbers = self._numbers(each)
        if not self.tokens:
            return str(numbers)
        points = ",".join(f"({x},{y})" for x, y in zip(numbers[::2], numbers[1::2], strict=True))
        return f"{self.tokens[2]}{points}{self.tokens[3]}"

    def _range(self, box: Box) -> Size:
        return box_range(self.plans[self.images[box.image]], self.family)

    def _numbers(self, box: Box) -> list[int]:
        """Return the whole numbers that the model is given, or raise `RowError` for a box outside its image."""
        source_size, tops = self.plans[self.images[box.image]].source_size, self._range(box)
        numbers = []
        for given, axis in zip(box.numbers, (1, 0, 1, 0), strict=False):  # x goes with the width, and y the height
            share = given if box.is_fraction else given / source_size[axis]
            number = round(share * tops[axis])  # In this order, and with ties to even, as in ms-swift.
            pixels_outside = max(-share, share - 1) * source_size[axis]
            if pixels_outside > SLACK_PIXELS or not 0 <= number <= tops[axis]:
                raise _outside(box, source_size)
            numbers.append(number)
        return numbers


def _outside(box: Box, size: Size) -> RowError:
    shown = f"[{', '.join(f'{number:g}' for number in box.numbers)}]"
    if box.is_fraction:
        cause = f'the box {shown} is not within 0 to 1, as "norm1" says'
        return RowError(Reason.BAD_BOX, f'{cause}. Clip it, or set "bbox_type" to "real" if it is in pixels.')
    cause = f"the box {shown} lies outside its image, which is {size[1]} wide and {size[0]} high when upright"
    return RowError(Reason.BAD_BOX, f'{cause}. Give it in pixels of that image, clip it, or correct its "image_id".')
