"""An exchange is a question with its answer. The words of two keys say which is which."""

from functools import lru_cache
from typing import Any

from mmprep.rows.key_words import Words, is_named, key_words, words
from mmprep.rows.values import bad_field

_BESIDE = words("text message content")
_QUESTIONS = (words("question prompt problem query instruction"), words("input inputs user human"))  # the surer first
_ANSWER = words("answer response output outputs completion target targets reply assistant gpt bot gt truth")
_BESIDE_AN_ANSWER = _BESIDE | words("final gold golden ground reference correct expected ideal")


def names_an_answer(own: Words) -> bool:
    return is_named(own, by=_ANSWER, beside=_BESIDE_AN_ANSWER)


@lru_cache(256)
def keys_of_questions(keys: tuple[str, ...]) -> list[list[str]]:
    """Return the keys that surely name a question, and then those that do where there is no such key."""
    beside = _BESIDE | _QUESTIONS[1]
    return [[key for key in keys if is_named(key_words(key), by=names, beside=beside)] for names in _QUESTIONS]


def is_exchange(value: Any) -> bool:
    return isinstance(value, dict) and _keys_of_exchange(tuple(value)) is not None


@lru_cache(256)
def _keys_of_exchange(keys: tuple[str, ...]) -> tuple[str, str] | None:
    questions = next(filter(None, keys_of_questions(keys)), [])
    answers = [key for key in keys if names_an_answer(key_words(key))]
    is_turn = "role" in keys or "from" in keys
    return (questions[0], answers[0]) if len(questions) == len(answers) == 1 and not is_turn else None


def as_messages(exchange: dict[str, Any]) -> list[dict[str, Any]]:
    """Return an exchange such as {"system": …, "input": …, "output": …} as turns. Its other keys go with the answer."""
    question_key, answer_key = _keys_of_exchange(tuple(exchange)) or ("", "")
    answer = exchange[answer_key]
    while isinstance(answer, list) and len(answer) == 1:  # Some tools list the answers to choose from.
        answer = answer[0]
    if isinstance(answer, list) and not all(isinstance(part, dict) for part in answer):
        raise bad_field(answer_key, answer, "one answer: write a row for each, as --transform can")
    others = {key: value for key, value in exchange.items() if key not in (question_key, answer_key, "system")}
    system = [{"role": "system", "content": exchange["system"]}] if exchange.get("system") else []
    question = {"role": "user", "content": exchange[question_key]}
    return [*system, question, *([] if answer is None else [others | {"role": "assistant", "content": answer}])]
