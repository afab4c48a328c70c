"""Chat templates pair a tool's reply with its call by position, so replies are put in the order of their calls."""

from typing import Any

from mmprep.rows.turns import DraftTurn


def in_order_of_calls(turns: list[DraftTurn]) -> list[DraftTurn]:
    """Return the turns with each run of replies sorted. A run that does not name its calls stays as it is."""
    ordered = list(turns)
    for number, turn in enumerate(turns):
        if len(turn.tool_calls) < 2:
            continue
        first = stop = number + 1
        while stop < len(turns) and turns[stop].role == "tool":
            stop += 1
        replies = turns[first:stop]
        places = places_of_calls(turn.tool_calls, [reply.details for reply in replies])
        if places is not None and None not in places:
            ordered[first:stop] = [replies[at] for at in sorted(range(len(replies)), key=lambda at: places[at] or 0)]
    return ordered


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
