"""A preference row, in the shapes of TRL, LLaMA-Factory and ms-swift, becomes a `Pair` of two conversations."""

import copy
import re
from typing import Any

from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.rows.conversation import Draft, draft_of, place_media
from mmprep.rows.dialects import alpaca, chat, named, problem
from mmprep.rows.media_entries import KINDS, media_refs
from mmprep.rows.objects import pair_objects
from mmprep.rows.parsed import Conversation, Pair, ParsedRow, Turn
from mmprep.rows.row import Row
from mmprep.rows.settings import ParseSettings
from mmprep.rows.turns import DraftTurn, read_messages, turn_of

_CHOSEN_KEYS = ("chosen", "chosen_messages", "chosen_response")
_REJECTED_KEYS = ("rejected", "rejected_messages", "rejected_response")
FIELD_NAMES = (*_CHOSEN_KEYS, *_REJECTED_KEYS, "better", "rejected_images", "rejected_videos", "rejected_audios")
_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")  # as in Anthropic's HH-RLHF

Turns = list[DraftTurn]


def read_sides(row: Row) -> tuple[Turns, Turns]:
    """Return the whole chosen conversation, and the whole rejected one."""
    if (answers := _two_outputs(row)) is not None:
        context = alpaca.read(row)[0][:-1]  # It takes the two for the parts of one answer.
        return context + answers[:1], copy.deepcopy(context) + answers[1:]
    context, chosen, rejected = _context(row), _side(row, _CHOSEN_KEYS), _side(row, _REJECTED_KEYS)
    if rejected is None:
        raise _bad_pair('the row has no "rejected" answer', "Add one, or name its field with fields.rejected")
    if chosen is None:  # The turns end in the chosen answer, as ms-swift's do.
        if not context or context[-1].role != "assistant":
            raise _bad_pair('the row has no "chosen" answer', "Add one, or name its field with fields.chosen")
        return context, rejected if _is_whole(rejected) else copy.deepcopy(_before_answer(context)) + rejected
    if context and context[-1].role == "assistant" and context[-1].text == chosen[-1].text:
        context = _before_answer(context)  # The row has the chosen side a second time, as UltraFeedback's do.
    return _joined(context, chosen), _joined(copy.deepcopy(context), rejected)


def _two_outputs(row: Row) -> Turns | None:
    """Return the answers of a row whose "output" lists the chosen one and then the rejected one."""
    outputs = row.peek("output")
    is_pair = isinstance(outputs, list) and len(outputs) == 2 and all(isinstance(each, str) for each in outputs)
    if not is_pair or not alpaca.recognises(row) or row.peek(*FIELD_NAMES) is not None:
        return None
    return [turn_of("assistant", each, row, "output") for each in outputs]


def _context(row: Row) -> Turns:
    """Return the turns that the row has apart from its two sides, if any."""
    for dialect in (chat, alpaca, problem):
        if dialect.recognises(row):
            turns, answer = dialect.read(row)
            return turns if answer is None else [*turns, turn_of("assistant", answer, row, "answer")]
    return named.read(row)[0] if named.has_question(row) else []


def _side(row: Row, keys: tuple[str, ...]) -> Turns | None:
    """Return one side as it is written: an answer as text or as one turn, or a list of turns."""
    name = next((key for key in keys if row.peek(key) is not None), None)
    if name is None:
        return None
    value = row.take(name)
    if _is_turn(value, row):
        return read_messages([value], row, name)
    if name.endswith("messages") or (isinstance(value, list) and any(_is_turn(each, row) for each in value)):
        return read_messages(value, row, name)
    if isinstance(value, list) and sum(not isinstance(part, dict) for part in value) > 1:
        raise _bad_pair(f'"{row.own_key(name)}" lists several answers', "Write a row for each pair, as --transform can")
    if isinstance(value, str) and _SPEAKER.match(value):
        _, *pieces = _SPEAKER.split(value)
        spoken = zip(pieces[::2], pieces[1::2], strict=True)
        return [turn_of("user" if speaker == "Human" else "assistant", text, row, name) for speaker, text in spoken]
    return [turn_of("assistant", value, row, name)]


def _is_turn(value: Any, row: Row) -> bool:
    return isinstance(value, dict) and any(value.get(key) for key in ("role", "from", row.renames.get("role")))


def _is_whole(side: Turns) -> bool:
    return side[0].role in ("system", "user")


def _before_answer(turns: Turns) -> Turns:
    """Return the turns up to the last question. The answer may be several turns, with calls to tools."""
    return turns[: 1 + max((number for number, turn in enumerate(turns) if turn.role == "user"), default=-1)]


def _joined(context: Turns, side: Turns) -> Turns:
    """Return the conversation of which `side` is the end. A side that is whole may repeat the context."""
    if not _is_whole(side):
        if context and context[-1].role == "assistant":
            raise _bad_pair("its turns end in an answer, and it has a chosen one too", "Remove that turn")
        return context + side
    if not context or context[-1].role == "assistant":
        return context + side
    repeated = {turn.text.strip() for turn in side}
    missing = [turn for turn in context if turn.text.strip() not in repeated]
    if any(turn.role != "system" or side[0].role == "system" for turn in missing):
        cause = "a side is a whole conversation, and the row's prompt is not within it"
        raise _bad_pair(cause, "Give the answers alone, or remove the prompt")
    return missing + side


def _bad_pair(cause: str, fix: str) -> RowError:
    return RowError(Reason.BAD_PAIR, f"{cause}. {fix}.")


def read_pair(row: Row, settings: ParseSettings) -> ParsedRow[Pair]:
    drafts = [draft_of(row, turns) for turns in read_sides(row)]
    for name, draft in zip(("chosen", "rejected"), drafts, strict=True):
        _check_side(name, draft)
    for kind in KINDS:
        name = f"rejected_{kind}s"
        if own := row.take(name):
            drafts[1].listed[kind] = media_refs(kind, own, row, row.own_key(name), is_plural=True)
    sides = [place_media(draft, row, settings) for draft in drafts]
    if row.peek("rejected_objects") is None:
        pair_objects(row, settings, sides)
    else:
        pair_objects(row, settings, sides[:1])
        pair_objects(row, settings, sides[1:], "rejected_objects")
    chosen, rejected = (side.parsed for side in sides)
    _leave_history_untrained(chosen.content, rejected.content, is_last_only=settings.train_on == "last")
    pair = Pair(chosen.content, rejected.content, len(chosen.media))
    warnings = list(dict.fromkeys(chosen.warnings + rejected.warnings))
    return ParsedRow(pair, chosen.media + rejected.media, warnings, chosen.assumed or rejected.assumed)


def answers_of(conversation: Conversation) -> list[tuple[str, str, str]]:
    """Return what each answer that is trained on says, without the white space around it."""
    return [_words(turn) for turn in conversation.turns if turn.role == "assistant" and turn.trained]


def _check_side(name: str, draft: Draft) -> None:
    if not any(turn.role == "user" for turn in draft.turns):
        cause = "the row has no question, and its sides are no whole conversations"
        raise RowError(Reason.BAD_PAIR, f'{cause}. Add a "prompt", or name its field with fields.prompt.')
    last = draft.turns[-1]
    if last.role != "assistant":
        raise RowError(Reason.BAD_PAIR, f"its {name} side ends in no answer. End it with an assistant turn.")
    if not last.is_trained:
        raise RowError(Reason.NOTHING_TO_TRAIN, f"its {name} answer is marked as not trained on. Remove that mark.")
    if name == "chosen" and not (last.text.strip() or last.tool_calls or last.reasoning):
        raise RowError(Reason.NOTHING_TO_TRAIN, "its chosen answer is empty. Add one, or leave the row out.")


def _words(turn: Turn) -> tuple[str, str, str]:
    return turn.text.strip(), turn.reasoning.strip(), turn.tool_calls


def _is_same(one: Turn, other: Turn) -> bool:
    return _words(one) == _words(other) and one.objects == other.objects


def _leave_history_untrained(chosen: Conversation, rejected: Conversation, *, is_last_only: bool) -> None:
    """The history ends at the first answer that the sides do not share. The last answer is never part of it."""
    sides = [[turn for turn in each.turns if turn.role == "assistant"] for each in (chosen, rejected)]
    shared = 0
    while shared < min(map(len, sides)) - 1 and _is_same(sides[0][shared], sides[1][shared]):
        shared += 1
    for answers in sides:
        for turn in answers[: len(answers) - 1 if is_last_only else shared]:
            turn.trained, turn.untrained_text, turn.untrained_calls, turn.untrained_reasoning = False, [], [], False
