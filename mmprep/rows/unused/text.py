"""These keys hold text that the sample lacks: tools, context, a system prompt, an answer or reasoning."""

import re
from collections.abc import Callable
from typing import Any

from mmprep.rows.exchanges import names_an_answer
from mmprep.rows.key_words import Words, is_named, key_words, words
from mmprep.rows.media_values import media_in
from mmprep.rows.parsed import Conversation
from mmprep.rows.row import Inference, UnusedField
from mmprep.rows.tools import is_call
from mmprep.rows.turns import is_turns
from mmprep.rows.unused.base import Key, Reading, Rule, doubt, inferred
from mmprep.rows.values import as_flag, as_list

_SCHEMA_KEYS = words("parameters input_schema inputSchema required_parameters")
_CONTEXT = words("context contexts passage passages input article paragraph instruction question")
_MAY_BE_CONTEXT = words("hint hints subtitle subtitles document documents table body story premise scenario stem")
_SYSTEM = words("system sys")
_OF_TEXT = words("text content message msg prompt instruction")
_REASONING = words("reasoning cot thinking thought thoughts think")
_OF_REASONING = words("complex chain of content text process trace steps")
_OF_HISTORY = words("chat conversation dialog dialogue message messages turns")
_MORE_TEXT = words("content value text parts recipient refusal")
_TEMPLATE_SETTINGS = (words("chat template kwargs"), words("enable thinking"))
_NAME = re.compile(r"[\w:/-]{1,60}", re.ASCII)
_SHORTEST_REASONING = 40  # characters; a shorter one is a category


def _judge_tools(keys: list[UnusedField], reading: Reading) -> Inference | None:
    """Function schemas are the row's tools, unless its prompt spells them out already."""
    found = [(key, names) for key in keys if (names := _functions_in(key.value))]
    if not found or reading.conversation is None:
        return None
    offered = reading.question + reading.conversation.tools
    lacking = [key for key, names in found if not all(name in offered for name in names)]
    # A list is followed by the keys within it, of which "function" holds a schema again.
    lacking = [key for key in lacking if not any(key.path.startswith(f"{other.path}.") for other, _ in found)]
    if len(lacking) == 1 and not reading.conversation.tools:
        return inferred(lacking, "the tools", tools=_as_json(lacking[0].value))
    if lacking:
        raise doubt(lacking, "holds tools that the prompt does not offer", 'List all of them under "tools"')
    return None


def _as_json(value: Any) -> Any:
    if isinstance(value, str):
        return as_list(value) or (as_list(f"[{value}]") if value.startswith("{") else None)
    return value


def _functions_in(value: Any) -> list[str]:
    """Return the names of the functions that a value defines. A call has arguments, and describes nothing."""
    if isinstance(value, str) and '"name"' not in value and "'name'" not in value:
        return []
    value, names = _as_json(value), []
    for item in value if isinstance(value, list) else [value]:
        item = _as_json(item) if isinstance(item, str) and item.startswith("{") else item
        item = item[0] if isinstance(item, list) and len(item) == 1 else item
        function = item.get("function", item) if isinstance(item, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            return []
        schema = next((function[key] for key in _SCHEMA_KEYS if key in function), None)
        is_typed = isinstance(schema, dict) and ("properties" in schema or schema.get("type") == "object")
        is_described = "description" in function and (schema is not None or function is not item)
        if not is_typed and not is_described:
            return []
        names.append(function["name"])
    return names


def _judge_context(keys: list[UnusedField], reading: Reading) -> Inference | None:
    """Beside a question, its context belongs to it. A finished conversation may have been made from it."""
    if reading.conversation is None:
        return None
    lacking = [key for key in keys if _is_prose(key) and not all(map(reading.shows, _pieces(key.value)))]
    if reading.lists_its_turns:
        lacking = [key for key in lacking if key_words(key.key).isdisjoint(("question", "instruction"))]
    if not lacking:
        return None
    are_texts = all(isinstance(piece, str) for key in lacking for piece in _pieces(key.value))
    may_be_added = are_texts and not reading.lists_its_turns and not reading.row.is_named("context")
    if may_be_added and all(key_words(key.key) & _CONTEXT for key in lacking):
        return inferred(lacking, "a part of the question", context=[p for key in lacking for p in _pieces(key.value)])
    says, fix = (
        "may be a part of the question, and the sample lacks it",
        "Map it with fields.context, or use prompt.template",
    )
    raise doubt(lacking, says, fix, {"fields.context": lacking[0].path} if may_be_added else None)


def _pieces(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_prose(key: UnusedField) -> bool:
    """A "context" such as "casual" or "doc_17" is a category or an id. An "input" may be as short as it likes."""
    if not key.value or media_in(key.key, key.value):
        return False
    return "input" in key_words(key.key) or not all(_NAME.fullmatch(str(piece)) for piece in _pieces(key.value))


def _judge_history(keys: list[UnusedField], reading: Reading) -> Inference | None:
    """Earlier turns stand beside a question, as a list of turns or of pairs."""
    for key in keys if reading.conversation else ():
        items = key.value
        are_pairs = "history" in key_words(key.key) and all(isinstance(item, list) and len(item) == 2 for item in items)
        if not items or not (are_pairs or is_turns(items)):
            continue
        texts = [text for item in items for text in (item if are_pairs else [_content_of(item)])]
        if all(map(reading.shows, texts)):
            continue
        if (
            reading.lists_its_turns
            or reading.row.peek("history") not in (None, items)
            or reading.row.is_named("history")
        ):
            raise doubt([key], "holds turns that the sample lacks", "List all the turns in one field")
        return inferred([key], "the earlier turns", history=items)
    return None


def _content_of(turn: Any) -> Any:
    return turn.get("content") or turn.get("value") or "" if isinstance(turn, dict) else turn


def _judge_system(keys: list[UnusedField], reading: Reading) -> Inference | None:
    lacking = [key for key in keys if reading.conversation and not reading.shows(key.value)]
    # A bare "system" with no space in its value names the program that wrote the row.
    lacking = [key for key in lacking if len(key_words(key.key)) > 1 or not key.value.isascii() or " " in key.value]
    if len(lacking) == 1 and not reading.turns("system") and not reading.row.is_named("system"):
        return inferred(lacking, "the system prompt", system=lacking[0].value)
    if lacking:
        raise doubt(lacking, "is another system prompt than the sample has", "Keep one")
    return None


def _judge_answer(keys: list[UnusedField], reading: Reading) -> Inference | None:
    """A row that has no answer under the usual keys may have one key that is called so."""
    if reading.content_type is not Conversation or reading.answer or reading.row.peek("answer") is not None:
        return None
    keys = [key for key in keys if key.value not in ("", []) and not media_in(key.key, key.value)]
    if reading.is_trained:
        texts = [key for key in keys if key.level == "row" and names_an_answer(key_words(key.key))]
        texts = texts or [key for key in keys if key.path == "label" and isinstance(key.value, str)]
        is_sure = reading.parsed is None and len(texts) == 1 and not isinstance(texts[0].value, list | dict)
        return inferred(texts, "the answer", answer=texts[0].value) if is_sure else _calls_as_answer(keys, reading)
    if reading.parsed is None or not keys:
        return None
    if any(key.value != keys[0].value for key in keys):
        fix = "Map the right one with fields.answer"
        raise doubt(keys, "may each be the ground truth", fix, {"fields.answer": keys[0].path})
    return inferred(keys, "the ground truth", answer=keys[0].value)


def _calls_as_answer(keys: list[UnusedField], reading: Reading) -> Inference | None:
    """A list of answers may be several to choose from, but a list of calls is one answer."""
    calls = as_list(keys[0].value) if reading.parsed is None and len(keys) == 1 else None
    return inferred(keys, "the answer's calls", answer=calls) if calls and all(map(is_call, calls)) else None


def _judge_reasoning(keys: list[UnusedField], reading: Reading) -> None:
    """Beside an answer, reasoning may be the model's to learn, or that of whoever judged the row."""
    if not reading.is_trained or not reading.turns("assistant") or reading.content_type is not Conversation:
        return
    if lacking := [key for key in keys if len(key.value) >= _SHORTEST_REASONING and not reading.shows(key.value)]:
        says = "may be the reasoning of the answer, and the sample lacks it"
        raise doubt(lacking, says, "To train on it, map it with fields.reasoning")


def _judge_more_text(keys: list[UnusedField], reading: Reading) -> None:
    keys = [key for key in keys if key.value and key.value != "all"]  # "all" is the usual recipient
    if lacking := [key for key in keys if reading.conversation and not all(map(reading.shows, _pieces(key.value)))]:
        raise doubt(lacking, "is more text of a turn, and the sample lacks it", "Give it a text part")


def _judge_thinking(keys: list[UnusedField], reading: Reading) -> None:
    """A row may have its own settings of the chat template, as in TRL. A build has one set of them."""
    for key in keys if reading.conversation else ():
        values = key.value if isinstance(key.value, dict) else {"enable_thinking": key.value}
        if any(name != "enable_thinking" and value is not None for name, value in values.items()):
            raise doubt(
                [key], "has settings of the chat template for this row alone", "Put them in prompt.chat_template"
            )
        asked = as_flag(values.get("enable_thinking"))
        if asked is not None and asked != reading.settings.enable_thinking:
            settings = {"prompt.enable_thinking": asked} if reading.settings.enable_thinking is None else None
            fix = "Set prompt.enable_thinking, and build rows of the other kind apart"
            raise doubt([key], "is a setting of the chat template for this row alone", fix, settings)


def _at_top(*types: type, by: Words, beside: Words = frozenset()) -> Callable[[Key], bool]:
    return lambda key: key.level == "row" and key.type in types and is_named(key.words, by=by, beside=beside)


def _may_hold_tools(key: Key) -> bool:
    return not key.in_list and key.type in (list, dict, str)


def _names_a_truth(key: Key) -> bool:
    is_a_label = is_named(key.words, by=words("label answers"), beside=words("gold golden gt"))
    return key.is_of_row and (names_an_answer(key.words) or is_a_label)


def _names_more_text(key: Key) -> bool:
    return key.level not in ("row", "object") and key.type in (str, list) and is_named(key.words, by=_MORE_TEXT)


RULES = (
    Rule(_may_hold_tools, _judge_tools),
    Rule(_names_a_truth, _judge_answer, explains_failures=True),
    Rule(_at_top(str, by=_SYSTEM, beside=_OF_TEXT), _judge_system),
    Rule(_at_top(list, by=words("history context"), beside=_OF_HISTORY), _judge_history),
    Rule(_at_top(str, list, by=_CONTEXT | _MAY_BE_CONTEXT, beside=words("text")), _judge_context),
    Rule(_at_top(str, by=_REASONING, beside=_OF_REASONING), _judge_reasoning),
    Rule(_names_more_text, _judge_more_text),
    Rule(lambda key: key.level == "row" and key.words in _TEMPLATE_SETTINGS, _judge_thinking),
)
