"""Tool calls and tool definitions, in any spelling, take the form that chat templates expect."""

from typing import Any

from mmprep.rows.row import Row
from mmprep.rows.values import as_json, as_text, bad_field

_CALL_KEYS = ("type", "id", "function", "name", "arguments", "parameters", "args")


def _named_function(call: Any) -> dict[str, Any] | None:
    """Return the object that names a call's function: the one under "function", or else the call itself."""
    function = (call.get("function") or call) if isinstance(call, dict) else None
    return function if isinstance(function, dict) and isinstance(function.get("name"), str) else None


def is_call(value: Any) -> bool:
    """Say whether a value is a call. A definition has a name too, but no arguments."""
    function = _named_function(value)
    return function is not None and "arguments" in function


def read_calls(value: Any, row: Row, path: str) -> list[dict[str, Any]]:
    """Return one call or a list of them as a list, each with its arguments as an object."""
    wanted = 'JSON like {"name": "…", "arguments": {…}}'
    is_text = isinstance(value, str)  # A schema adds no null to what is JSON within a string.
    value = as_json(value, "tool_calls", wanted)
    calls = []
    for call in value if isinstance(value, list) else [value]:
        if (function := _named_function(call)) is None:
            raise bad_field("tool_calls", call, wanted)
        given: Any = next((function[key] for key in ("arguments", "parameters", "args") if function.get(key)), {})
        if isinstance(given, str):
            arguments = as_json(given, "arguments", "a JSON object")
        else:
            arguments = given if is_text else row.as_written(given)
        calls.append({"type": "function", "function": {"name": function["name"], "arguments": arguments}})
        if call.get("id"):
            calls[-1]["id"] = as_text(call["id"], "id")
        row.leave(call, _CALL_KEYS, path, "part")
        if function is not call:
            row.leave(function, _CALL_KEYS, f"{path}.function", "part")
    return calls


def read_tools(value: Any, row: Row) -> list[dict[str, Any]]:
    """Return the tools that the model is offered. All of a definition reaches the template."""
    wanted = "a list of tool definitions, or that list as JSON text"
    tools = as_json(value, "tools", wanted) if isinstance(value, str) else row.as_written(value)
    tools = [as_json(tool, "tools", wanted) for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise bad_field("tools", value, wanted)
    return [
        tool if "function" in tool or "name" not in tool else {"type": "function", "function": tool} for tool in tools
    ]


def places_of_calls(calls: list[dict[str, Any]], replies: list[dict[str, str]]) -> list[int | None] | None:
    """Return the place of the call that each reply names, by its id or else by its function.

    A place is None for a reply that names no call, or one that has its reply. The whole is None if nothing is named.
    """
    ids = [call.get("id") for call in calls]
    functions = [call["function"]["name"] for call in calls]
    if all(ids) and all("tool_call_id" in reply for reply in replies):
        labels, named = ids, [reply["tool_call_id"] for reply in replies]
    elif all(reply.get("name") in functions for reply in replies):
        labels, named = functions, [reply["name"] for reply in replies]
    else:
        return None
    waiting: dict[Any, list[int]] = {}
    for place in reversed(range(len(calls))):
        waiting.setdefault(labels[place], []).append(place)
    return [waiting[label].pop() if waiting.get(label) else None for label in named]
