"""A prompt with a completion or a ground truth: TRL, EasyR1 and verl."""

from typing import Any

from mmprep.rows.parsed import Role
from mmprep.rows.row import Row
from mmprep.rows.turns import DraftTurn, read_history, read_messages, turn_of

SHAPES = (("prompt", "completion"), ("problem", "answer"), ("question", "answer"))
_QUESTION_KEYS = ("prompt", "problem", "question")


def recognises(row: Row) -> bool:
    return row.peek(*_QUESTION_KEYS) is not None


def read(row: Row) -> tuple[list[DraftTurn], Any]:
    name = next(name for name in _QUESTION_KEYS if row.peek(name) is not None)
    turns = read_history(row.take_if_named("history"), row)
    turns += _turns(row, "user", row.take(*_QUESTION_KEYS), name)
    for turn in turns:
        turn.leave_untrained()  # An assistant turn within the prompt is context.
    if (completion := row.take("completion", "response")) is not None:
        return turns + _turns(row, "assistant", completion, "completion"), None
    return turns, row.take("answer")


def _turns(row: Row, role: Role, value: Any, name: str) -> list[DraftTurn]:
    role_keys = {"role", "from", row.renames.get("role")}
    if isinstance(value, list) and any(isinstance(item, dict) and role_keys & item.keys() for item in value):
        return read_messages(value, row, name)
    return [turn_of(role, value, row, name)]
