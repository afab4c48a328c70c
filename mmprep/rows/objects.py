"""ms-swift's `objects` are paired, in order, with the `<ref-object>` and `<bbox>` tags of a row.

The tags stay in the text for now, since what is written for a box depends on the size that its image is stored at.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mmprep.codes import Reason
from mmprep.common import json_values
from mmprep.errors import RowError
from mmprep.rows.parsed import Box, Conversation, MediaRef, ParsedRow, Turn
from mmprep.rows.row import Row
from mmprep.rows.settings import ParseSettings
from mmprep.rows.values import as_json, as_number, as_text, bad_field

NAME_TAG, BOX_TAG = "<ref-object>", "<bbox>"
TAG = re.compile(f"{NAME_TAG}|{BOX_TAG}")
_KEYS = ("ref", "bbox", "bbox_type", "image_id")
_SHAPE = 'an object such as {"ref": ["a dog"], "bbox": [[x1, y1, x2, y2]]}'
_UPRIGHT = 'the boxes of "objects" are measured on the upright image, after any EXIF rotation'


@dataclass(frozen=True)
class Tagged:
    """This is a conversation whose tags are to be filled."""

    parsed: ParsedRow[Conversation]
    listed_images: Sequence[MediaRef]  # in the row's order, which `image_id` counts in
    removed_text: str = ""  # A prompt's closing answer has objects too, though it is left out.


def pair_objects(row: Row, settings: ParseSettings, sides: Sequence[Tagged], field: str = "objects") -> None:
    """Give each turn the names and boxes of its tags. Without the field, tags are plain text.

    Each side starts at the first object, and at least one must use them all.
    """
    if row.peek(field) is None:
        return
    tags = [_tags_of(side) for side in sides]
    if (value := row.read(field) if any(tags) else None) is None:
        return
    path = row.own_key(field)
    objects = as_json(value, path, _SHAPE)
    if not isinstance(objects, dict):
        raise bad_field(path, value, _SHAPE)
    row.leave(objects, _KEYS, path, "object")
    names = [as_text(name, f"{path}.ref") for name in _listed(objects, "ref", path)]
    boxes = _read_boxes(objects, path)
    for tag, key, count in ((NAME_TAG, "ref", len(names)), (BOX_TAG, "bbox", len(boxes))):
        if (tag_count := max(own.count(tag) for own in tags)) != count:
            cause = f'{tag_count} {tag} tag(s) but {count} in "{path}.{key}"'
            raise RowError(Reason.GROUNDING_TAGS, f"{cause}. Write one tag for each, in their order.")
    for side in sides:
        _hand_out(side, names, boxes)
        side.parsed.content.has_plain_boxes = settings.has_plain_boxes
        side.parsed.assumed += [_UPRIGHT] if boxes else []


def _tags_in(turn: Turn) -> list[str]:
    return [tag for part in turn.parts if isinstance(part, str) for tag in TAG.findall(part)]


def _tags_of(side: Tagged) -> list[str]:
    content = side.parsed.content
    in_turns = [tag for turn in content.turns for tag in _tags_in(turn)]
    elsewhere = [tag for turn in content.turns for tag in TAG.findall(turn.reasoning + turn.tool_calls)]
    return in_turns + elsewhere + (TAG.findall(content.ground_truth) or TAG.findall(side.removed_text))


def _listed(objects: dict[str, Any], key: str, path: str) -> list[Any]:
    value = objects.get(key)
    if not isinstance(value, list | None):
        raise bad_field(f"{path}.{key}", value, "a list")
    return value or []


def _read_boxes(objects: dict[str, Any], path: str) -> list[Box]:
    written, image_ids = _listed(objects, "bbox", path), _listed(objects, "image_id", path)
    unit = objects.get("bbox_type") or "real"
    if unit not in ("real", "norm1"):
        raise bad_field(f"{path}.bbox_type", unit, '"real" for pixels, or "norm1" for fractions from 0 to 1')
    if image_ids and len(image_ids) != len(written):
        cause = f'{len(written)} in "{path}.bbox" but {len(image_ids)} in "{path}.image_id"'
        raise RowError(Reason.BAD_BOX, f"{cause}. Give the image of every box.")
    boxes = []
    for numbers, image_id in zip(written, image_ids or [0] * len(written), strict=True):
        is_list = isinstance(numbers, list) and len(numbers) in (2, 4)
        if not is_list or not all(type(number) in (int, float) and abs(number) < 2**53 for number in numbers):
            cause = f'"{path}.bbox" holds {json_values.dumps(numbers)[:60]}'
            raise RowError(Reason.BAD_BOX, f"{cause}. Make it a list of boxes [x1, y1, x2, y2] or points [x, y].")
        if len(numbers) == 4 and (numbers[0] > numbers[2] or numbers[1] > numbers[3]):
            cause = f"the box {numbers} ends before it starts"
            raise RowError(Reason.BAD_BOX, f"{cause}. Write [left, top, right, bottom], not a width and a height.")
        image = as_number(image_id, f"{path}.image_id", whole=True)
        if image is None:
            raise bad_field(f"{path}.image_id", image_id, "a whole number of at least 0")
        boxes.append(Box(tuple(map(float, numbers)), image, is_fraction=unit == "norm1"))
    return boxes


def _hand_out(side: Tagged, names: list[str], boxes: list[Box]) -> None:
    content, places = side.parsed.content, _image_places(side)
    waiting_names, waiting_boxes = iter(names), iter(boxes)

    def next_object(tag: str) -> str | Box:
        if tag == NAME_TAG:
            return next(waiting_names)
        box = next(waiting_boxes)
        if box.image >= len(places):
            cause = f"a box is on image {box.image}, counted from 0, and the row has {len(places)} image(s)"
            raise RowError(Reason.BAD_BOX, f'{cause}. List its image under "images", or correct its "image_id".')
        return Box(box.numbers, places[box.image], box.is_fraction)

    for turn in content.turns:
        if TAG.search(turn.reasoning + turn.tool_calls):
            cause = f"{NAME_TAG} and {BOX_TAG} are not filled in a field of reasoning or in a tool call"
            raise RowError(Reason.GROUNDING_TAGS, f"{cause}. Write them in the turn's text.")
        turn.objects = [next_object(tag) for tag in _tags_in(turn)]
    content.ground_truth_objects = [next_object(tag) for tag in TAG.findall(content.ground_truth)]


def _image_places(side: Tagged) -> list[int]:
    """Return where each of the row's images stands among those of the prompt. Numbered tags may reorder them."""
    shown = [ref for ref in side.parsed.media if ref.kind == "image"]
    if shown != list(side.listed_images) and set(shown) == set(side.listed_images):
        return [shown.index(ref) for ref in side.listed_images]
    return list(range(len(shown)))
