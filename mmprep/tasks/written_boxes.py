"""The boxes and points that a row has written into its text are found by how they are written.

Four numbers in brackets may as well be a list in a sum, and two a point of geometry. So numbers count where a key or a
tag names them as a place, where the row speaks of places in pictures, or where they have the shape of a box.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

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
    """Return the places in a text that may be in pixels, in order. Shares of a side, from 0 to 1, are not."""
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


def _groups(text: str, start: int, end: int) -> Iterator[list[Coordinate]]:
    """Yield the numbers between each two brackets. An odd one at the end, such as a score, is no coordinate."""
    for group in re.compile(r"[^\[\]()]+").finditer(text, start, end):
        numbers = list(re.compile(_NUMBER).finditer(text, *group.span()))
        if paired := numbers[: len(numbers) // 2 * 2]:
            yield [Coordinate(*each.span(), float(each[0]), place % 2 == 0) for place, each in enumerate(paired)]


def _has_shape_of_box(values: list[float]) -> bool:
    left, top, right, bottom = values
    return min(left, top) >= 0 and min(right - left, bottom - top) >= _SMALLEST_SIDE
