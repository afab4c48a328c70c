"""Boxes in a row's own text are scaled, left as they are, or the row is rejected, as `prompt.text_boxes` says."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.media.types import Plan, Size
from mmprep.models.base import Family
from mmprep.rows.parsed import Conversation, Document, Turn
from mmprep.tasks.grounding import SLACK_PIXELS, box_range, with_outlines
from mmprep.text.encoded import Encoded
from mmprep.text.encoder import TextEncoder
from mmprep.text.spans import Edit, edited, edited_turn

_NUMBER = r"-?\d{1,6}(?:\.\d+)?"
_QUOTE = r"""\\?["']"""  # It is escaped within JSON.
_PLACE = r"(?:b?box(?:es)?|points?|coord(?:inate)?s?|position|location|rect|region|polygon|quad)(?:_2d|\d)?"
_ACTION = r"(?:click|tap|press|hover|move_?to|drag(?:_?to)?|swipe)"
_NAMING = "|".join(
    [
        rf"{_PLACE}(?:{_QUOTE}\s*:\s*|=){_QUOTE}?",  # "bbox_2d": and start_box=' and data-bbox="
        r"b?box(?:_2d)?\s*:",
        rf"<\|?{_PLACE}(?:_start)?\|?>",
        rf"{_ACTION}(?=\()",
    ]
)
_NAMED = re.compile(rf"(?:{_NAMING})[\s\[(]{{0,40}}({_NUMBER}(?:[\s,\[\]()]{{1,80}}{_NUMBER})+)", re.IGNORECASE)
_PAIR = rf"\s*{_NUMBER}\s*,\s*{_NUMBER}\s*"
_BARE = re.compile(rf"[\[(]{_PAIR}(?:(?:,|[\])]\s*,\s*[\[(]){_PAIR})?[\])]")
_BY_AXIS = re.compile(rf"(?<![\w-])([xy])(?:\d{{1,3}}|_?min|_?max)?(?:{_QUOTE})?\s*[=:]\s*(?:{_QUOTE})?({_NUMBER})")
_SPEAKS_OF_PLACES = re.compile(
    r"bbox|bounding|point_2d|<points?\b|\b(?:click|tap|swipe|locate|locali[sz]e|point (?:to|at|out)|pixel coord\w+)\b"
    "|边界框|检测框|点击",
    re.IGNORECASE,
)
_SPEAKS_OF_BOXES = re.compile(r"\b(?:box|boxes|detect|region|coordinates)\b", re.IGNORECASE)
_TWO_NUMBERS = re.compile(r"\d\D{1,80}\d")
_LOCATION_TOKEN = re.compile(r"<loc_?\d{1,4}>")  # as PaliGemma and Florence write them
_SMALLEST_SIDE = 5  # pixels, of a box that only its shape tells from a list


class Coordinate(NamedTuple):
    start: int
    end: int
    value: float
    is_x: bool


class WrittenPlace(NamedTuple):
    """This is a box, a point or a polygon, or one coordinate that has a key of its own."""

    coordinates: list[Coordinate]
    is_named: bool  # by a key or a tag


class Topic(NamedTuple):
    """This is what all the text of a row speaks of."""

    has_places: bool
    has_boxes: bool

    @classmethod
    def of(cls, text: str) -> "Topic":
        return cls(bool(_SPEAKS_OF_PLACES.search(text)), bool(_SPEAKS_OF_BOXES.search(text)))


def places_in(text: str, topic: Topic) -> list[WrittenPlace]:
    """Return the places in a text that may be in pixels, in order. Shares of a side, from 0 to 1, are not.

    Four numbers in brackets may as well be a list in a sum, and two a point of geometry. So numbers count where a
    key or a tag names them as a place, where the row speaks of places in pictures, or where they have the shape of a
    box.
    """
    places = [WrittenPlace(own, True) for found in _NAMED.finditer(text) for own in _groups(text, *found.span(1))]
    named = {coordinate.start for place in places for coordinate in place.coordinates}
    for found in _BARE.finditer(text):
        own = [coordinate for group in _groups(text, *found.span()) for coordinate in group]
        values = [coordinate.value for coordinate in own]
        is_box = len(own) == 4 and (topic.has_boxes or _has_shape_of_box(values))
        if (is_box or topic.has_places) and named.isdisjoint(coordinate.start for coordinate in own):
            places.append(WrittenPlace(own, False))
    if topic.has_places:
        for found in _BY_AXIS.finditer(text):
            places.append(WrittenPlace([Coordinate(*found.span(2), float(found[2]), found[1] == "x")], False))
    return sorted(place for place in places if any(each.value > 1 for each in place.coordinates))


def has_written_boxes(text: str) -> bool:
    """Say whether a text clearly gives a box or a point, in any measure."""
    if not _TWO_NUMBERS.search(text):  # Most texts are cleared by this.
        return False
    topic = Topic.of(text)
    is_bare = (topic.has_places or topic.has_boxes) and _BARE.search(text)
    return bool(
        _NAMED.search(text) or _LOCATION_TOKEN.search(text) or is_bare or (topic.has_places and _BY_AXIS.search(text))
    )


def with_boxes_noted(encoded: Encoded, content: Conversation, text: TextEncoder) -> Encoded:
    """Keep in a sample's details what its boxes are, or that its own text has some."""
    encoded = with_outlines(encoded, content, text)
    if encoded.media and not encoded.details.boxes:
        encoded.details.has_written_boxes = has_written_boxes(_all_text(content)) or None
    return encoded


def _all_text(content: Conversation) -> str:
    texts = [text for turn in content.turns for text in (*turn.parts, turn.reasoning, turn.tool_calls)]
    return "\n".join([*(text for text in texts if isinstance(text, str)), content.ground_truth])


def _groups(text: str, start: int, end: int) -> Iterator[list[Coordinate]]:
    """Yield the numbers between each two brackets. An odd one at the end, such as a score, is no coordinate."""
    for group in re.compile(r"[^\[\]()]+").finditer(text, start, end):
        numbers = list(re.compile(_NUMBER).finditer(text, *group.span()))
        if paired := numbers[: len(numbers) // 2 * 2]:
            yield [Coordinate(*each.span(), float(each[0]), place % 2 == 0) for place, each in enumerate(paired)]


def _has_shape_of_box(values: list[float]) -> bool:
    left, top, right, bottom = values
    return min(left, top) >= 0 and min(right - left, bottom - top) >= _SMALLEST_SIDE


def with_text_boxes(content: Conversation, plans: Sequence[Plan], family: Family, meaning: str | None) -> Conversation:
    """Return the conversation with its boxes as the model takes them. `meaning` is `prompt.text_boxes`."""
    if not _may_need_scaling(plans, family, meaning):
        return content
    topic = Topic.of(_all_text(content))
    pictures = [_pictures_in(turn, plans) for turn in content.turns]
    # A turn's boxes are on the pictures that were shown last, as an agent's clicks are on its latest screenshot.
    scaler, turns = _Scaler(family, meaning, topic, next(filter(None, pictures))), []
    for turn, own in zip(content.turns, pictures, strict=True):
        scaler = _Scaler(family, meaning, topic, own) if own else scaler
        turns.append(scaler.turn(turn))
    ground_truth = scaler.text(content.ground_truth)
    is_same = turns == content.turns and ground_truth == content.ground_truth
    return content if is_same else replace(content, turns=turns, ground_truth=ground_truth)


def document_with_text_boxes(
    document: Document, plans: Sequence[Plan], family: Family, meaning: str | None
) -> Document:
    """Each text of a document is taken as a turn, with the media that stands right before it."""
    if not _may_need_scaling(plans, family, meaning):
        return document
    turns = [Turn("user", [])]
    for part in document.parts:
        turns[-1].parts.append(part)
        if isinstance(part, str):
            turns.append(Turn("user", []))
    scaled = with_text_boxes(Conversation(turns), plans, family, meaning)
    return Document([part for turn in scaled.turns for part in turn.parts])


def _pictures_in(turn: Turn, plans: Sequence[Plan]) -> list[Plan]:
    return [plans[part] for part in turn.parts if isinstance(part, int) and plans[part].kind != "audio"]


def _may_need_scaling(plans: Sequence[Plan], family: Family, meaning: str | None) -> bool:
    if meaning == "as_written" or (family.box_tokens is None and meaning is None):
        return False
    sizes = [(plan.source_size, box_range(plan, family)) for plan in plans if plan.kind != "audio"]
    if meaning is None and not family.boxes_in_pixels:  # Only a number beyond the model's range shows pixels.
        return any(max(source) > max(own) for source, own in sizes)
    return any(source != own for source, own in sizes)


@dataclass(frozen=True)
class _Scaler:
    family: Family
    meaning: str | None
    topic: Topic
    pictures: list[Plan]  # those that the text may speak of

    def turn(self, turn: Turn) -> Turn:
        scaled = edited_turn(turn, self._edits)
        return replace(scaled, reasoning=self.text(turn.reasoning), tool_calls=self.text(turn.tool_calls))

    def text(self, text: str) -> str:
        return edited(text, self._edits(text))

    def _edits(self, text: str) -> list[Edit]:
        sizes = {(plan.source_size, box_range(plan, self.family)) for plan in self.pictures}
        if not text or all(source == own for source, own in sizes):
            return []
        edits = []
        for place in places_in(text, self.topic):
            is_in_source = any(_is_within(place, source) for source, _ in sizes)
            is_in_range = any(_is_within(place, own) for _, own in sizes)
            if not (place.is_named or is_in_source or is_in_range):
                continue  # These numbers are something else.
            shown = text[place.coordinates[0].start : place.coordinates[-1].end][:60]
            if self.meaning is not None:
                edits += self._scaled(place, shown, sizes)
            elif self.family.boxes_in_pixels or (place.is_named and not is_in_range):
                raise self._ambiguous(shown, may_be_source=is_in_source and len(sizes) == 1)
        return edits

    def _scaled(self, place: WrittenPlace, shown: str, sizes: set[tuple[Size, Size]]) -> list[Edit]:
        if self.family.box_tokens is None:
            cause = f"{self.family.title} has no known box format that {shown!r} could be scaled to"
            raise RowError(Reason.GROUNDING_TAGS, f"{cause}.", {"prompt.text_boxes": "as_written"})
        if len(sizes) > 1:
            cause = f"its text has the place {shown!r} after several pictures of different sizes"
            raise RowError(Reason.AMBIGUOUS_BOXES, f'{cause}. Give its boxes as "objects", with their "image_id".')
        ((source, own),) = sizes
        if not _is_within(place, source):
            cause = f"{shown!r} lies outside its picture, which is {source[1]} wide and {source[0]} high when upright"
            raise RowError(Reason.BAD_BOX, f"{cause}. Give it in pixels of that picture, or clip it.")
        return [
            (start, end, str(min(max(round(value / source[is_x] * own[is_x]), 0), own[is_x])))
            for start, end, value, is_x in place.coordinates
        ]

    def _ambiguous(self, shown: str, *, may_be_source: bool) -> RowError:
        source, own = self.pictures[-1].source_size, box_range(self.pictures[-1], self.family)
        cause = (
            f"its text has the place {shown!r}, in a picture of {source[1]}×{source[0]} that the model measures as "
            f'{own[1]}×{own[0]}. Set prompt.text_boxes to "source" if the numbers are pixels of the source, to be '
            'scaled; or to "as_written" if they are the model\'s already, or no place at all.'
        )
        return RowError(Reason.AMBIGUOUS_BOXES, cause, {"prompt.text_boxes": "source"} if may_be_source else None)


def _is_within(place: WrittenPlace, size: Size) -> bool:
    """A size is a height and then a width, so `is_x` picks the coordinate's own side."""
    return all(-SLACK_PIXELS <= each.value <= size[each.is_x] + SLACK_PIXELS for each in place.coordinates)
