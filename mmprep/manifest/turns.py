"""Chat messages in any spelling become drafts of turns, whose media is not yet paired with its placeholders."""

from dataclasses import dataclass, field
from typing import Any

from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.manifest.media_entries import KINDS, entry_keys, media_ref
from mmprep.manifest.parsed import MediaRef, Role
from mmprep.manifest.row import as_json, as_number, as_text, bad_field, without_nulls
from mmprep.media.types import Kind

_ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "tool_response", "ipython"), "tool"),
}
_MEDIA_TYPES = {name: kind for kind in KINDS for name in (kind, f"{kind}_url", f"input_{kind}")}


@dataclass(frozen=True)
class Slot:
    """A place for the next listed media of its kind."""

    kind: Kind


@dataclass
class DraftTurn:
    role: Role
    parts: list[str | Slot | MediaRef]
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    details: dict[str, str] = field(default_factory=dict)
    weight: float = 1.0


def turn_of(role: Role, content: Any, name: str) -> DraftTurn:
    turn = DraftTurn(role, [])
    _add_content(turn, content, name)
    return turn


def read_messages(messages: Any, name: str, renames: dict[str, str]) -> list[DraftTurn]:
    wanted = 'a list of turns, each like {"role": "user", "content": "…"}'
    messages = as_json(messages, name, wanted)
    if not isinstance(messages, list) or not messages or not all(isinstance(message, dict) for message in messages):
        raise bad_field(name, messages, wanted)
    turns: list[DraftTurn] = []
    for message in messages:
        spelling = _first(message, renames.get("role"), "role", "from")
        spelling = spelling.strip().lower() if isinstance(spelling, str) else spelling
        if not isinstance(spelling, str) or spelling not in _ROLES:
            found = "no role" if spelling is None else f"the role {str(spelling)[:40]!r}"
            raise RowError(Reason.BAD_ROLE, f"turn {len(turns) + 1} has {found}. Use system, user, assistant or tool.")
        content = _first(message, renames.get("content"), "content", "value", "text")
        if spelling in ("function_call", "tool_call"):
            if not turns or turns[-1].role != "assistant":
                turns.append(DraftTurn("assistant", [], weight=_weight(message)))
            turns[-1].tool_calls += _tool_calls(content)
        else:
            turns.append(_read_message(_ROLES[spelling], content, message, len(turns) + 1))
    return turns


def _first(message: dict[str, Any], *keys: str | None) -> Any:
    return next((message[key] for key in keys if key is not None and message.get(key) is not None), None)


def _read_message(role: Role, content: Any, message: dict[str, Any], number: int) -> DraftTurn:
    turn = DraftTurn(role, [], weight=_weight(message))
    if (reasoning := _first(message, "reasoning_content", "reasoning", "thinking")) is not None:
        turn.reasoning = as_text(reasoning, "reasoning_content")
    if calls := _first(message, "tool_calls", "function_call"):
        turn.tool_calls = _tool_calls(calls)
    if content is not None:
        _add_content(turn, content, "content")
    elif not turn.tool_calls and not turn.reasoning:
        raise RowError(Reason.BAD_FIELD, f'turn {number} has no "content". Give it its text, or remove the turn.')
    turn.details = {key: as_text(message[key], key) for key in ("name", "tool_call_id") if message.get(key)}
    return turn


def _weight(message: dict[str, Any]) -> float:
    for key in ("loss_weight", "weight", "loss", "train"):
        value = message.get(key)
        value = {"true": True, "false": False}.get(value.strip().lower(), value) if isinstance(value, str) else value
        if (weight := float(value) if isinstance(value, bool) else as_number(value, key)) is not None:
            return weight
    return 1.0


def _add_content(turn: DraftTurn, content: Any, name: str) -> None:
    for part in content if isinstance(content, list) else [content]:
        if not isinstance(part, dict):
            turn.parts.append(as_text(part, name))
            continue
        spelling = part.get("type") or next((key for key in ("text", *_MEDIA_TYPES) if part.get(key) is not None), "")
        spelling = str(spelling).strip().lower()
        if spelling in ("text", "input_text", "output_text"):
            turn.parts.append(as_text(_first(part, "text", "value", "content"), "text"))
        elif spelling in ("reasoning", "thinking"):
            turn.reasoning += as_text(_first(part, spelling, "value", "text"), spelling)
        elif spelling == "tool_call":
            turn.tool_calls += _tool_calls(_first(part, "value", "tool_call") or part)
        elif kind := _MEDIA_TYPES.get(spelling):
            turn.parts.append(media_ref(kind, part) if any(part.get(key) for key in entry_keys(kind)) else Slot(kind))
        else:
            raise RowError(
                Reason.BAD_FIELD,
                f"a content part has the type {spelling[:40]!r}. "
                "Use text, image, video, audio, reasoning or tool_call.",
            )


def _tool_calls(value: Any) -> list[dict[str, Any]]:
    """Return calls as chat templates take them, with their arguments as an object."""
    wanted = 'JSON like {"name": "…", "arguments": {…}}'
    value = as_json(value, "tool_calls", wanted)
    calls = []
    for call in value if isinstance(value, list) else [value]:
        function = (call.get("function") or call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise bad_field("tool_calls", call, wanted)
        given = _first(function, "arguments", "parameters") or {}
        # Nulls inside JSON text are meant. Those in an object may be Arrow's.
        arguments = as_json(given, "arguments", "a JSON object") if isinstance(given, str) else without_nulls(given)
        calls.append({"type": "function", "function": {"name": function["name"], "arguments": arguments}})
        if call.get("id"):
            calls[-1]["id"] = as_text(call["id"], "id")
    return calls


def read_tools(value: Any) -> list[dict[str, Any]]:
    wanted = "a list of tool definitions, or that list as JSON text"
    tools = as_json(value, "tools", wanted) if isinstance(value, str) else without_nulls(value)
    tools = [as_json(tool, "tools", wanted) for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise bad_field("tools", value, wanted)
    return [
        tool if "function" in tool or "name" not in tool else {"type": "function", "function": tool} for tool in tools
    ]
