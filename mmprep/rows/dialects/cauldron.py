"""Pairs of a question and its answer, about images that have no tags: The Cauldron and FineVision."""

from typing import Any

from mmprep.rows.row import Row
from mmprep.rows.turns import DraftTurn, turn_of
from mmprep.rows.values import bad_field

SHAPES = (("texts", "images"),)
IS_UNTAGGED = True


def recognises(row: Row) -> bool:
    """OBELICS has "texts" too, which are strings and nulls."""
    pairs = row.peek("texts")
    return isinstance(pairs, list) and any(isinstance(pair, dict) and "user" in pair for pair in pairs)


def read(row: Row) -> tuple[list[DraftTurn], Any]:
    turns, pairs = [], row.take("texts")
    for number, pair in enumerate(pairs, 1):
        is_open = isinstance(pair, dict) and pair.get("assistant") is None
        if not isinstance(pair, dict) or pair.get("user") is None or (is_open and number < len(pairs)):
            raise bad_field("texts", pair, 'a list of objects, each with "user" and "assistant"')
        turns.append(turn_of("user", pair["user"], row, "texts"))
        if not is_open:
            turns.append(turn_of("assistant", pair["assistant"], row, "texts"))
        row.leave(pair, ("user", "assistant"), row.own_key("texts"), "turn")
    return turns, None
