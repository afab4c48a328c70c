"""The sides of a preference row are read here a second time, with none of the code that a build uses."""

import re
from typing import Any

from tests.support import source_turns as source
from tests.support.source_turns import SourceTurn, UnknownShapeError

SIDES = ("chosen", "rejected")
_CONTEXT_KEYS = ("messages", "conversations", "instruction", "query", "prompt", "problem", "question")


def side_value(row: dict[str, Any], side: str) -> Any:
    """Return what a row has for one side, or None if it has no field for it."""
    value = source.first(row, side, f"{side}_messages", f"{side}_response")
    outputs = row.get("output")
    return outputs[SIDES.index(side)] if value is None and isinstance(outputs, list) and len(outputs) == 2 else value


def with_media_of(row: dict[str, Any], side: str) -> dict[str, Any]:
    """Return the row with one side's own lists of media in place of the common ones."""
    return row | {name: row[f"{side}_{name}"] for name in ("images", "videos", "audios") if row.get(f"{side}_{name}")}


def side_turns(fields: dict[str, Any], renames: dict[str, Any], side: str) -> list[SourceTurn]:
    """Return one side's whole conversation, in which the answers that both begin with are not trained on."""
    if {"role", "content"} & renames.keys():
        raise UnknownShapeError
    sides = {name: _turns(source.renamed(fields, renames), name) for name in SIDES}
    earlier_answers = ([turn for turn in sides[name][:-1] if turn.role == "assistant"] for name in SIDES)
    for both in zip(*earlier_answers, strict=False):
        if _said(both[0]) != _said(both[1]):
            break
        for turn in both:
            turn.trained = [False] * len(turn.text)
    return sides[side]


def _said(turn: SourceTurn) -> tuple[str, str, list[Any]]:
    return turn.text.strip(), turn.reasoning.strip(), turn.calls


def _turns(row: dict[str, Any], side: str) -> list[SourceTurn]:
    value, context = side_value(row, side), []
    if source.first(row, *_CONTEXT_KEYS) is not None:
        has_two_outputs = isinstance(row.get("output"), list)
        context = source.source_turns(row | {"output": None} if has_two_outputs else row, {}, is_prompt=True)
    if value is None:
        if not context:
            raise UnknownShapeError
        return context
    own = _own_turns(value)
    if own[0].role not in ("system", "user"):
        if context and context[-1].role == "assistant":  # This side takes the place of all after the last question.
            while context and context[-1].role != "user":
                context.pop()
        return context + own
    if own[0].role == "user" and context and context[0].role == "system":
        return context[:1] + own
    return source.with_system(own, row)


def _own_turns(value: Any) -> list[SourceTurn]:
    if isinstance(value, str) and re.match(r"\n\n(Human|Assistant):", value):
        spoken = re.findall(r"(?s)\n\n(Human|Assistant): ?(.*?)(?=\n\n(?:Human|Assistant):|\Z)", value)
        value = [{"role": speaker, "content": text} for speaker, text in spoken]
    return source.turn_or_messages("assistant", [value] if isinstance(value, dict) else value, {})
