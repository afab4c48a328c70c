"""A question and its answer, or a list of turns, under other names whose words leave no doubt."""

from typing import Any

from mmprep.rows.exchanges import is_exchange, keys_of_questions, names_an_answer
from mmprep.rows.key_words import key_words, words
from mmprep.rows.media_values import media_in
from mmprep.rows.row import Row
from mmprep.rows.turns import DraftTurn, is_turns, read_history, read_messages, turn_of

SHAPES = ()
_TURNS = words("message messages conversation conversations dialog dialogs dialogue chat turns trajectory context data")


def recognises(row: Row) -> bool:
    """A question alone may be any text, so an answer must stand beside it."""
    has_answer = any(names_an_answer(key_words(key)) for key in row.values)
    return _turns_key(row) is not None or (has_answer and _question_key(row) is not None)


def has_question(row: Row) -> bool:
    return _turns_key(row) is not None or _question_key(row) is not None


def read(row: Row) -> tuple[list[DraftTurn], Any]:
    """The answer is left to the rule for unused keys, which finds it beside every dialect's question."""
    if (key := _turns_key(row)) is not None:
        return read_messages(row.take(key), row, key), None
    key = str(_question_key(row))
    return [*read_history(row.take_if_named("history"), row), turn_of("user", row.take(key), row, key)], None


def _question_key(row: Row) -> str | None:
    for keys in keys_of_questions(tuple(row.values)):
        texts = [key for key in keys if isinstance(row.peek(key), str) and row.peek(key) and not row.is_plain(key)]
        if texts:
            return texts[0] if len(texts) == 1 and not media_in(texts[0], row.peek(texts[0])) else None
    return None


def _turns_key(row: Row) -> str | None:
    keys = [
        key for key in row.values if key_words(key) <= _TURNS and _lists_turns(row.peek(key)) and not row.is_plain(key)
    ]
    return keys[0] if len(keys) == 1 else None


def _lists_turns(value: Any) -> bool:
    return is_turns(value) or (isinstance(value, list) and bool(value) and is_exchange(value[0]))
