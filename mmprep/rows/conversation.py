"""A row in any chat dialect becomes a `Conversation`, in two steps between which a task chooses how it ends."""

from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import msgspec

from mmprep.codes import Reason
from mmprep.common import json_values
from mmprep.errors import RowError
from mmprep.io.types import Kind
from mmprep.rows import question_parts
from mmprep.rows.dialects import captioned
from mmprep.rows.dialects.registry import DIALECTS, read_turns
from mmprep.rows.media_entries import KINDS, ROW_LEVEL_OPTIONS, source
from mmprep.rows.media_fields import listed_media
from mmprep.rows.objects import Tagged, pair_objects
from mmprep.rows.parsed import Conversation, MediaRef, ParsedRow, Turn
from mmprep.rows.placeholders import pair_media
from mmprep.rows.row import Row
from mmprep.rows.settings import ParseSettings
from mmprep.rows.text_media import place_numbered_media, place_own_media
from mmprep.rows.tools import places_of_calls, read_tools
from mmprep.rows.turns import DraftTurn, flags_of_answers, turn_of
from mmprep.rows.values import as_flags, as_text, bad_field

FIELD_NAMES = (
    *dict.fromkeys(key for dialect in DIALECTS for shape in dialect.SHAPES for key in shape),
    *(name for kind in KINDS for name in (kind, f"{kind}s")),
    *("role", "content", "system", "history", "tools", "ground_truth", "preprocessed_video", "objects"),
    *("caption", "loss_mask", "reasoning", *question_parts.FIELD_NAMES),
    *(name for names in ROW_LEVEL_OPTIONS.values() for name in names),
)


@dataclass
class Draft:
    """A conversation whose media is not yet paired with its placeholders."""

    turns: list[DraftTurn]
    answer: Any  # one that the dialect found apart from the turns, or None
    tools: list[dict[str, Any]]
    listed: dict[Kind, list[MediaRef]]  # the media that the row lists beside its turns
    is_untagged: bool = False  # whether its dialect has no tags, so that the media is meant to stand first
    assumed: list[str] = field(default_factory=list)


def read_draft(row: Row) -> Draft:
    """Read the row's turns, its system prompt, its tools and its lists of media."""
    return draft_of(row, *read_turns(row))


def draft_of(row: Row, turns: list[DraftTurn], answer: Any = None, is_untagged: bool = False) -> Draft:
    """Return these turns with the row's system prompt, its tools and its lists of media."""
    turns = in_order_of_calls(turns)
    _add_system_prompt(row, turns)
    question_parts.add_question_parts(row, turns)
    tools = row.take("tools") or row.read("functions")
    listed = listed_media(row, turns)
    return Draft(turns, answer, read_tools(tools, row) if tools else [], listed, is_untagged)


def in_order_of_calls(turns: list[DraftTurn]) -> list[DraftTurn]:
    """Return the turns with each run of tool replies in the order of its calls, by which chat templates pair them.

    A run that does not name its calls stays as it is.
    """
    ordered = list(turns)
    for number, turn in enumerate(turns):
        if len(turn.tool_calls) < 2:
            continue
        first = stop = number + 1
        while stop < len(turns) and turns[stop].role == "tool":
            stop += 1
        replies = turns[first:stop]
        places = places_of_calls(turn.tool_calls, [reply.details for reply in replies])
        if places is not None and None not in places:
            ordered[first:stop] = [replies[at] for at in sorted(range(len(replies)), key=lambda at: places[at] or 0)]
    return ordered


def read_caption_draft(row: Row, settings: ParseSettings, *, is_prompt: bool = False) -> Draft | None:
    """Read media with a caption as a question and its answer. Return None for any other row."""
    if (found := captioned.read(row, settings, is_prompt=is_prompt)) is None:
        return None
    _add_system_prompt(row, found.turns)
    return Draft(found.turns, None, [], found.listed, is_untagged=True, assumed=found.assumed)


def _add_system_prompt(row: Row, turns: list[DraftTurn]) -> None:
    if turns[0].role != "system" and (system := row.take("system", "system_prompt")):
        turns.insert(0, turn_of("system", system, row, "system"))


def stated_answer(row: Row, draft: Draft) -> Any:
    """Return the answer or the ground truth that the row gives apart from its turns, or None."""
    if draft.answer is not None:
        return draft.answer
    if (answer := row.nested("reward_model.ground_truth")) is not None:
        row.note_read("reward_model.ground_truth")
        return answer
    return row.take("ground_truth", "answer")


def finish_draft(draft: Draft, row: Row, settings: ParseSettings) -> ParsedRow[Conversation]:
    """Apply `prompt.template`, put each media item in its place, and pair the row's objects with their tags."""
    _apply_loss_mask(row, draft.turns)
    if reasoning := row.take_if_named("reasoning"):
        answer = next(turn for turn in reversed(draft.turns) if turn.role == "assistant")
        answer.add_reasoning(as_text(reasoning, row.own_key("reasoning")), answer.loss_weight)
    tagged = place_media(draft, row, settings)
    pair_objects(row, settings, [tagged])
    return tagged.parsed


def _apply_loss_mask(row: Row, turns: list[DraftTurn]) -> None:
    """Leave those answers untrained that have a 0 in the row's list of flags."""
    if (value := row.take_if_named("loss_mask")) is None:
        return
    flags, answers = as_flags(value) or [], [turn for turn in turns if turn.role == "assistant"]
    if as_written := flags_of_answers(flags, [turn.role for turn in turns for _ in range(turn.messages)]):
        waiting = iter(as_written)
        own_flags = [set(islice(waiting, turn.messages)) for turn in answers]
    else:
        own_flags = [{flag} for flag in flags_of_answers(flags, [turn.role for turn in turns]) or ()]
    if not own_flags or any(len(own) > 1 for own in own_flags):
        raise bad_field(
            row.own_key("loss_mask"), value, "a list with a 0 or a 1 for each turn, alike for an answer and its calls"
        )
    for turn, own in zip(answers, own_flags, strict=True):
        if own == {False}:
            turn.leave_untrained()


def place_media(draft: Draft, row: Row, settings: ParseSettings) -> Tagged:
    """Do all of `finish_draft` but the objects, for a task that has more tags than those of these turns."""
    listed_images = list(draft.listed["image"])
    place_own_media(draft.turns, row, draft.listed)
    if settings.template is not None:
        from mmprep.rows.prompt_template import apply_prompt_template  # Jinja is slow to import.

        apply_prompt_template(settings.template, row, draft.turns, draft.listed)
    _use_preprocessed(row, draft.turns, draft.listed, settings.preprocessed)
    if any(draft.listed.values()):
        place_numbered_media(draft.turns, draft.listed)
    turns, media, warnings = pair_media(draft.turns, draft.listed, settings, is_untagged=draft.is_untagged)
    if settings.with_audio:
        media = with_audio_tracks(turns, media)
    content = Conversation(turns, json_values.dumps(draft.tools) if draft.tools else "")
    return Tagged(ParsedRow(content, media, warnings, draft.assumed), listed_images)


def with_audio_tracks(turns: list[Turn], media: list[MediaRef]) -> list[MediaRef]:
    """Put each video's audio right after it."""
    extended: list[MediaRef] = []
    numbers = []
    for ref in media:
        start = len(extended)
        extended.append(ref)
        if ref.sources[-1].kind == "video":
            track = msgspec.structs.replace(ref.sources[-1], kind="audio")
            extended.append(MediaRef("audio", (track,), ref.options, is_audio_track=True))
        numbers.append(range(start, len(extended)))
    for turn in turns:
        turn.parts = [new for part in turn.parts for new in ([part] if isinstance(part, str) else numbers[part])]
    return extended


def _use_preprocessed(row: Row, turns: list[DraftTurn], listed: dict[Kind, list[MediaRef]], mode: str) -> None:
    """Put each video's saved frames before it (`prefer`), or in its place (`only`)."""
    if mode == "never":
        return
    value = row.take("preprocessed_video") or []
    if not value and mode == "prefer":
        return
    saved = [source("tensor", entry) for entry in (value if isinstance(value, list) else [value])]
    places: list[tuple[list[Any], int]] = [(listed["video"], place) for place in range(len(listed["video"]))]
    for turn in turns:
        places += [(turn.parts, at) for at, p in enumerate(turn.parts) if isinstance(p, MediaRef) and p.kind == "video"]
    if not places:
        listed["video"] = [MediaRef("video", (entry,)) for entry in saved]
    elif len(saved) == len(places):
        for (holder, place), entry in zip(places, saved, strict=True):
            fallback = holder[place].sources if mode == "prefer" else ()
            holder[place] = msgspec.structs.replace(holder[place], sources=(entry, *fallback))
    elif saved or mode == "only":
        raise RowError(
            Reason.PREPROCESSED_MISSING,
            f'{len(places)} video(s) but {len(saved)} "preprocessed_video" file(s). '
            'Give one for each video, or set video.preprocessed = "never".',
        )
