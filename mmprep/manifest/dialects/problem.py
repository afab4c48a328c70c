"""A prompt with a completion or a ground truth: TRL, EasyR1 and verl."""

from typing import Any

from mmprep.manifest.parsed import Role
from mmprep.manifest.row import Row
from mmprep.manifest.turns import DraftTurn, read_messages, turn_of

SHAPES = (("prompt", "completion"), ("problem", "answer"), ("question", "answer"))


def recognises(row: Row) -> bool:
    return row.peek("prompt", "problem", "question") is not None


def read(row: Row) -> tuple[list[DraftTurn], Any]:
    turns = _turns(row, "user", row.take("prompt", "problem", "question"), "prompt")
    for turn in turns:
        turn.weight = 0.0  # An assistant turn within the prompt is context.
    if (completion := row.take("completion", "response")) is not None:
        return turns + _turns(row, "assistant", completion, "completion"), None
    return turns, row.take("answer")


def _turns(row: Row, role: Role, value: Any, name: str) -> list[DraftTurn]:
    role_keys = {"role", "from", row.renames.get("role")}
    if isinstance(value, list) and any(isinstance(item, dict) and role_keys & item.keys() for item in value):
        return read_messages(value, name, row.renames)
    return [turn_of(role, value, name)]
