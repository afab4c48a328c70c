"""The turns of a row in a standard shape are read here a second time, with none of the code that a build uses.

This reader is simple on purpose. It gives up on what it does not know, and never guesses.
"""

import json
from dataclasses import dataclass, field
from typing import Any

MEDIA = "\ufdd3"  # This noncharacter stands in a turn's text for one media item.
_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model", "bot"),
    "call": ("function_call", "tool_call"),
    "tool": ("tool", "observation", "function", "tool_response", "ipython"),
}
_FLAG_KEYS = ("loss_weight", "weight", "loss", "train")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_TURN_KEYS = {"role", "from", "content", "value", "text", "type", "name", "tool_call_id", "tool_calls", "function_call"}
_ROW_KEYS = {"system", "system_prompt", "history", "input", "tools", "answer", "ground_truth", "solution"}
_MEDIA_KEYS = {"image", "images", "video", "videos", "audio", "audios"}
_SPEECH_KEYS = {"task", "language", "lang", "source_lang", "locale"}
_ANSWER_KEYS = ("completion", "response", "answer", "ground_truth", "solution", "reward_model")
CAPTION_KEYS = ("caption", "text", "txt", "sentence", "transcription")
OPTIONAL_KEYS = {*_ROW_KEYS, *_MEDIA_KEYS, *_SPEECH_KEYS, *_FLAG_KEYS, *_REASONING_KEYS}  # that a row may go without


class UnknownShapeError(Exception):
    """The row is not in one of the standard shapes."""


@dataclass
class SourceTurn:
    """This is one turn as its row has it."""

    role: str
    text: str = ""
    trained: list[bool] | None = field(default_factory=list)  # for each character; None if this reader cannot tell
    reasoning: str = ""
    calls: list[Any] = field(default_factory=list)  # the name and the arguments of each
    has_other_keys: bool = False
    has_numbered_parts: bool = False  # whether a media part names a place in the row's list
    is_supplied: bool = False  # whether it is the question of a caption, which the recipe gives and not the row
    is_untagged: bool = False  # whether media is meant to stand before it, with no tag


def first(values: dict[str, Any], *keys: str) -> Any:
    """Return the first of these keys' values that is not null."""
    return next((values[key] for key in keys if values.get(key) is not None), None)


def renamed(values: dict[str, Any], renames: dict[str, Any]) -> dict[str, Any]:
    """Return a row or a turn with the recipe's `[fields]` applied."""
    if not all(isinstance(theirs, str) for theirs in renames.values()):
        raise UnknownShapeError
    kept = {key: value for key, value in values.items() if key not in renames.values()}
    return kept | {ours: values[theirs] for ours, theirs in renames.items() if theirs in values}


def from_json(value: Any) -> Any:
    """Return a value, parsed first if it is JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise UnknownShapeError from error


def source_turns(fields: dict[str, Any], renames: dict[str, Any], *, is_prompt: bool = False) -> list[SourceTurn]:
    """Return a row's turns, with an answer that stands apart as the last; or raise `UnknownShapeError`."""
    if any(theirs not in fields for ours, theirs in renames.items() if ours not in ("role", "content")):
        raise UnknownShapeError
    row = renamed(fields, renames)
    question = first(row, "prompt", "problem", "question")
    if (messages := first(row, "messages", "conversations")) is not None:
        turns = _messages(from_json(messages), renames)
    elif first(row, "instruction", "query") is not None and (
        question is None or first(row, "output", "response") is not None
    ):
        turns = _instruction(row)
    elif isinstance(row.get("prompt"), str) and first(row, *_ANSWER_KEYS) is None and not is_prompt:
        turns = _captioned(row["prompt"])
    elif question is not None:
        turns = turn_or_messages("user", question, renames)
        for turn in turns:
            turn.trained = [False] * len(turn.text)
        if (completion := first(row, "completion", "response")) is not None:
            turns += turn_or_messages("assistant", completion, renames)
    elif isinstance(row.get("texts"), list) and all(isinstance(pair, dict) for pair in row["texts"]) and row["texts"]:
        said = [(role, pair.get(role)) for pair in row["texts"] for role in ("user", "assistant")]
        turns = [_turn(role, {"content": text}) for role, text in said if text is not None]
        turns[0].is_untagged = True
    elif (caption := first(row, *(key for key in CAPTION_KEYS if key in renames), *CAPTION_KEYS)) is not None:
        turns = _captioned(caption)
    else:
        raise UnknownShapeError
    return with_system(turns, row)


def with_system(turns: list[SourceTurn], row: dict[str, Any]) -> list[SourceTurn]:
    """Return the turns, after the system prompt that stands apart from them if they have none."""
    if turns[0].role != "system" and (system := first(row, "system", "system_prompt")):
        turns.insert(0, _turn("system", {"content": system}))
    return turns


def stated_answer(fields: dict[str, Any], renames: dict[str, Any]) -> SourceTurn | None:
    """Return the answer that stands apart from a row's turns, if it has exactly one."""
    row = renamed(fields, renames)
    stated = [row[key] for key in ("answer", "ground_truth") if row.get(key) is not None]
    stated = stated or [row[key] for key in ("solution",) if row.get(key) is not None]
    return _turn("assistant", {"content": stated[0]}) if len(stated) == 1 and "reward_model" not in row else None


def _captioned(caption: Any) -> list[SourceTurn]:
    if isinstance(caption, str) and caption.lstrip().startswith("[") and caption.rstrip().endswith("]"):
        raise UnknownShapeError  # In a cell of a CSV file it may be a list.
    return [SourceTurn("user", is_supplied=True, is_untagged=True), _turn("assistant", {"content": caption})]


def _instruction(row: dict[str, Any]) -> list[SourceTurn]:
    texts = [text for pair in from_json(row.get("history") or []) for text in pair]
    if row.get("instruction") is None:
        texts.append(row["query"])
    else:
        lines = [_text(row[key]) for key in ("instruction", "input") if row.get(key) is not None]
        texts.append("\n".join(filter(None, lines)))
    if (answer := first(row, "output", "response")) is not None:
        texts.append(answer)
    return [_turn(("user", "assistant")[number % 2], {"content": text}) for number, text in enumerate(texts)]


def turn_or_messages(role: str, value: Any, renames: dict[str, Any]) -> list[SourceTurn]:
    """Return the turns that a value lists, or else the value as one turn of this role."""
    if isinstance(value, str) and value.lstrip().startswith("[") and "{" in value:
        raise UnknownShapeError  # In a cell of a CSV file it may be turns.
    role_keys = {"role", "from", renames.get("role")}
    if isinstance(value, list) and any(isinstance(item, dict) and role_keys & item.keys() for item in value):
        return _messages(value, renames)
    return [_turn(role, {"content": value})]


def _messages(messages: Any, renames: dict[str, Any]) -> list[SourceTurn]:
    if not isinstance(messages, list) or not messages or not all(isinstance(each, dict) for each in messages):
        raise UnknownShapeError
    turns: list[SourceTurn] = []
    for written in messages:
        message = renamed(written, {key: renames[key] for key in ("role", "content") if key in renames})
        spelling = str(first(message, "role", "from")).strip().lower()
        role = next((role for role, spellings in _ROLES.items() if spelling in spellings), None)
        if role is None:
            raise UnknownShapeError
        if role != "call":
            turns.append(_turn(role, message))
            continue
        if not turns or turns[-1].role != "assistant":
            turns.append(SourceTurn("assistant"))
        turns[-1].calls += calls_of(first(message, "content", "value", "text"))
    return turns


def _turn(role: str, message: dict[str, Any]) -> SourceTurn:
    turn = SourceTurn(role, reasoning=_text(first(message, *_REASONING_KEYS) or ""), has_other_keys=_has_other(message))
    turn.calls = calls_of(first(message, "tool_calls", "function_call") or [])
    content, trained, is_sure = first(message, "content", "value", "text"), [], not turn.has_other_keys
    for given in [] if content is None else content if isinstance(content, list) else [content]:
        part = given if isinstance(given, dict) else {"text": given}
        kind = str(part.get("type") or ("text" if part.get("text") is not None else _first_key(part))).strip().lower()
        if kind in ("text", "input_text", "output_text"):
            text = _text(first(part, "text", "value", "content"))
            has_flag = first(part, *_FLAG_KEYS) is not None
            is_sure &= not _has_other(part) and (_is_trained(message) or not has_flag)
        elif kind in ("reasoning", "thinking"):
            turn.reasoning += _text(first(part, kind, "value", "text"))
            continue
        elif any(name in kind for name in ("image", "video", "audio")):
            text = MEDIA
            turn.has_numbered_parts |= part.get("index") is not None
        else:
            raise UnknownShapeError
        turn.text += text
        trained += [_is_trained(message) and _is_trained(part)] * len(text)
    turn.trained = trained if is_sure else None
    return turn


def _first_key(values: dict[str, Any]) -> str:
    """Return the first key whose value is not null."""
    return next((key for key, value in values.items() if value is not None), "")


def _has_other(values: dict[str, Any]) -> bool:
    known = {*_TURN_KEYS, *_FLAG_KEYS, *_REASONING_KEYS}
    return any(key not in known and value is not None for key, value in values.items())


def _is_trained(values: dict[str, Any]) -> bool:
    return all(str(values.get(key)).strip().lower() not in ("false", "no", "0", "0.0") for key in _FLAG_KEYS)


def _text(value: Any) -> str:
    if not isinstance(value, str | int | float):
        raise UnknownShapeError
    return value if isinstance(value, str) else json.dumps(value)


def calls_of(value: Any) -> list[Any]:
    """Return the name and the arguments of each tool call."""
    value, found = from_json(value), []
    for call in value if isinstance(value, list) else [value]:
        if not isinstance(call, dict):
            raise UnknownShapeError
        function = call.get("function") or call
        found.append([function.get("name"), from_json(first(function, "arguments", "parameters") or {})])
    return found
