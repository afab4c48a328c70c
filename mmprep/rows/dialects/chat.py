"""A list of turns: LLaMA-Factory, ms-swift, Hugging Face, OpenAI, LLaVA and ShareGPT."""

from typing import Any

from mmprep.rows.row import Row
from mmprep.rows.turns import DraftTurn, read_messages

SHAPES = (("messages",), ("conversations",))


def recognises(row: Row) -> bool:
    return row.peek("messages", "conversations") is not None


def read(row: Row) -> tuple[list[DraftTurn], Any]:
    name = "messages" if row.peek("messages") is not None else "conversations"
    return read_messages(row.take("messages", "conversations"), row, name), None
