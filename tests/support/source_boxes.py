"""A row's `objects` are written into its text a second time here, with none of the code that a build uses."""

import re
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from mmprep.media.types import Plan
from mmprep.models.base import Family
from mmprep.oracles.base import broken_up
from mmprep.rows.parsed import Box, Conversation, Turn
from mmprep.verify.findings import MismatchError
from mmprep.verify.text_checks import SourceRow
from tests.support import source_turns as source

_TAG = re.compile("<ref-object>|<bbox>")


def with_boxes_written(content: Any, row: SourceRow, plans: Sequence[Plan], family: Family) -> Any:
    """Return parsed content with the row's own names and boxes in the place of its tags."""
    if not isinstance(content, Conversation) or not any(turn.objects for turn in content.turns):
        return content
    fields = source.renamed(row.fields, row.recipe.fields)
    own = fields.get("rejected_objects") if row.side == "rejected" else None
    objects = source.from_json(own or fields.get("objects"))
    parsed = [each for turn in content.turns for each in turn.objects]
    parsed_boxes = [each for each in parsed if isinstance(each, Box)]
    if isinstance(objects, dict):  # A mapping with a dotted path is not followed here.
        _check_objects(objects, [each for each in parsed if isinstance(each, str)], parsed_boxes)
    images, is_plain = [plan for plan in plans if plan.kind == "image"], row.recipe.prompt.box_format == "plain"
    turns = [_filled(turn, [_text(each, images, family, is_plain) for each in turn.objects]) for turn in content.turns]
    return replace(content, turns=turns)


def _text(each: str | Box, images: list[Plan], family: Family, is_plain: bool) -> str:
    if isinstance(each, str):
        name = broken_up(each, r"<[^<>\s]+>")
        return name if is_plain else f"<|object_ref_start|>{name}<|object_ref_end|>"
    points = _points(each, images[each.image], family)
    if is_plain:
        return f"[{', '.join(f'{x}, {y}' for x, y in points)}]"
    return f"<|box_start|>{','.join(f'({x},{y})' for x, y in points)}<|box_end|>"


def _filled(turn: Turn, texts: list[str]) -> Turn:
    def fill(parts: Sequence[str | int]) -> list[str | int]:
        waiting = iter(texts)
        return [_TAG.sub(lambda _: next(waiting), part) if isinstance(part, str) else part for part in parts]

    def moved(place: int) -> int:
        before = "".join(part for part in turn.parts if isinstance(part, str))[:place]
        return len(str(fill([before])[0]))

    spans = [(moved(start), moved(end)) for start, end in turn.untrained_text]
    return replace(turn, parts=fill(turn.parts), objects=[], untrained_text=spans)


def _check_objects(objects: dict[str, Any], names: list[str], boxes: list[Box]) -> None:
    if names != [str(name) for name in objects.get("ref") or []][: len(names)]:
        raise MismatchError("the names of its objects are not those of its row")
    is_same_unit = all(box.is_fraction == (objects.get("bbox_type") == "norm1") for box in boxes)
    if [list(box.numbers) for box in boxes] != (objects.get("bbox") or [])[: len(boxes)] or not is_same_unit:
        raise MismatchError("its boxes are not those of its row")


def _points(box: Box, plan: Plan, family: Family) -> list[tuple[int, int]]:
    height, width = (1, 1) if box.is_fraction else plan.source_size
    bottom, right = plan.shape[1:3] if family.boxes_in_pixels else (1000, 1000)
    pairs = zip(box.numbers[::2], box.numbers[1::2], strict=True)
    return [(round(x / width * right), round(y / height * bottom)) for x, y in pairs]
