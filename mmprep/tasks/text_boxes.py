"""Boxes in a row's own text are scaled, left as they are, or the row is rejected, as `prompt.text_boxes` says."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.media.types import Plan, Size
from mmprep.models.base import Family
from mmprep.rows.parsed import Conversation, Document, Turn
from mmprep.tasks.grounding import SLACK_PIXELS, box_range
from mmprep.tasks.written_boxes import Topic, WrittenPlace, places_in
from mmprep.text.spans import Edit, edited, edited_turn


def with_text_boxes(content: Conversation, plans: Sequence[Plan], family: Family, meaning: str | None) -> Conversation:
    """Return the conversation with its boxes as the model takes them. `meaning` is `prompt.text_boxes`."""
    if not _may_need_scaling(plans, family, meaning):
        return content
    texts = [text for turn in content.turns for text in (*turn.parts, turn.reasoning, turn.tool_calls)]
    topic = Topic.of("\n".join([*(text for text in texts if isinstance(text, str)), content.ground_truth]))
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
