"""One question and its answer, after an optional history: Alpaca, and ms-swift's `query` and `response`."""

from typing import Any

from mmprep.rows.dialects import problem
from mmprep.rows.row import Row
from mmprep.rows.turns import DraftTurn, read_history, turn_of
from mmprep.rows.values import as_text

SHAPES = (("instruction", "input", "output"), ("query", "response"))
_ANSWER_KEYS = ("output", "response")


def recognises(row: Row) -> bool:
    """Beside another question, an "instruction" or a "query" that has no answer is only one more field."""
    if row.peek("instruction", "query") is None:
        return False
    return row.peek(*_ANSWER_KEYS) is not None or not problem.recognises(row)


def read(row: Row) -> tuple[list[DraftTurn], Any]:
    turns = read_history(row.take("history"), row)
    if (instruction := row.take("instruction")) is not None:
        given = row.take("input")
        lines = [as_text(instruction, "instruction"), "" if given is None else as_text(given, "input")]
        turns.append(turn_of("user", "\n".join(line for line in lines if line), row, "instruction"))
    else:
        turns.append(turn_of("user", row.take("query"), row, "query"))
    if (answer := row.take(*_ANSWER_KEYS)) is not None:
        turns.append(turn_of("assistant", answer, row, "output"))
    return turns, None
