"""These keys hold the options of a question that does not show them."""

import re
from string import ascii_uppercase
from typing import Any

from mmprep.codes import Reason
from mmprep.common import json_values
from mmprep.rows.key_words import is_named, key_words, words
from mmprep.rows.media_values import media_in
from mmprep.rows.question_parts import LABEL, has_labels, option_lines
from mmprep.rows.row import Inference, UnusedField
from mmprep.rows.unused.base import Key, Reading, Rule, doubt, inferred, letters_of, refusal

_OPTIONS = words("options option choices choice candidates endings alternatives")
_BESIDE_OPTIONS = words("answer answers list all multiple mc text texts")
_ONE_OPTION = re.compile(r"(?:option|choice|opt?|answer|ans|a(?=\d))?[ _-]?([a-j]|(?<=[a-z _-])\d)", re.IGNORECASE)
_LETTER = re.compile(r"\W*([A-J])\W*")


def _judge_options(keys: list[UnusedField], reading: Reading) -> Inference | None:
    """Options are known by their key, by their labels, or by an answer that is a letter and refers to nothing."""
    if reading.conversation is None or reading.row.is_named("options"):
        return None
    letter = _LETTER.fullmatch(reading.answer) if len(reading.answer) < 8 else None
    for key in keys:
        is_called_so = is_named(key_words(key.key), by=_OPTIONS, beside=_BESIDE_OPTIONS)
        if isinstance(key.value, str) and not is_called_so:
            continue
        lines = None if media_in(key.key, key.value) else option_lines(key.value)
        if lines is None:
            if is_called_so and letter and key.value:
                raise doubt([key], "may hold options, in a shape that is not known", "Put them in with prompt.template")
        elif not _shows_options(lines, reading):
            is_labelled = has_labels(key.value) if isinstance(key.value, list) else has_labels(lines)
            if is_called_so or is_labelled:
                return _with_options([key], key.value, lines, reading)
            if letter and ascii_uppercase.index(letter[1]) < len(lines) and not re.search(r"\bB\b", reading.question):
                says = "may hold the options, since the answer is a letter"
                raise doubt([key], says, "Map it with fields.options", {"fields.options": key.path})
    return None


def _judge_sibling_options(keys: list[UnusedField], reading: Reading) -> Inference | None:
    """Each option has a key of its own, such as "A" or "option_1"."""
    keys = sorted((key for key in keys if key.value != ""), key=lambda key: key.key.lower())
    stems = {key.key[:-1].lower() for key in keys}
    if reading.conversation is None or reading.row.is_named("options") or len(stems) != 1:
        return None
    values = [key.value for key in keys]
    lines = option_lines(values) if keys[0].key[-1] in "Aa01" and not media_in("", values) else None
    return None if lines is None or _shows_options(lines, reading) else _with_options(keys, values, lines, reading)


def _shows_options(lines: list[str], reading: Reading) -> bool:
    question = letters_of(reading.question)
    texts = [letters_of(LABEL.sub("", line, count=1)) for line in lines]
    # Options such as "1" and "2" stand in many a question by chance.
    is_by_chance = all(len(text) < 2 for text in texts) and not re.search(r"\bB\b", reading.question)
    return all(text in question for text in texts) and not is_by_chance


def _with_options(keys: list[UnusedField], options: Any, lines: list[str], reading: Reading) -> Inference:
    if reading.lists_its_turns and len(reading.turns("user")) > 1:
        raise doubt(keys, "holds options, and the row has several questions", "Write them into their question")
    answer = reading.answer.strip()
    is_a_place = answer.isdigit() and not any(answer in (LABEL.sub("", line, count=1), line[0]) for line in lines)
    if is_a_place:
        says = "holds options, and the answer is a number that may count them from 0 or from 1"
        is_a_plain_list = keys[0].level == "row" and isinstance(options, list) and reading.settings.template is None
        settings = {"prompt.template": _numbering_template(keys)} if is_a_plain_list else {}
        raise refusal(Reason.UNUSED_FIELD, keys, says, "Number them with prompt.template", settings)
    return inferred(keys, "the options of the question", options=options)


def _numbering_template(keys: list[UnusedField]) -> str:
    """Return a template that numbers the options from 0, or from 1 if their own keys do."""
    fields = [f"row[{json_values.dumps(key.path)}]" for key in keys]
    options = fields[0] if len(keys) == 1 else f"[{', '.join(fields)}] | select('defined')"
    number = "loop.index" if len(keys) > 1 and keys[0].key.endswith("1") else "loop.index0"
    return "{{ content }}{% for option in " + options + " %}\n{{ " + number + " }}. {{ option }}{% endfor %}"


def _may_hold_options(key: Key) -> bool:
    return key.is_of_row and (key.type in (list, dict) or (key.type is str and bool(key.words & _OPTIONS)))


def _names_one_option(key: Key) -> bool:
    return key.level == "row" and key.type in (str, int, float) and _ONE_OPTION.fullmatch(key.name) is not None


RULES = (Rule(_may_hold_options, _judge_options), Rule(_names_one_option, _judge_sibling_options))
