"""A preference row becomes two lists of turns, in the shapes of TRL, LLaMA-Factory and ms-swift."""

import copy
import re
from typing import Any

from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.rows.dialects import alpaca, chat, named, problem
from mmprep.rows.row import Row
from mmprep.rows.turns import DraftTurn, read_messages, turn_of

_CHOSEN_KEYS = ("chosen", "chosen_messages", "chosen_response")
_REJECTED_KEYS = ("rejected", "rejected_messages", "rejected_response")
FIELD_NAMES = (*_CHOSEN_KEYS, *_REJECTED_KEYS, "better", "rejected_images", "rejected_videos", "rejected_audios")
_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")  # as in Anthropic's HH-RLHF

Turns = list[DraftTurn]


def read(row: Row) -> tuple[Turns, Turns]:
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
