"""An answer is never trained on without its reasoning.

Many chat templates write only the reasoning that follows the last question. An earlier answer then gets a sample of
its own, which ends with it, and is mere history in the longer samples, as it is when the model is served.
"""

import datetime
from collections.abc import Collection
from functools import lru_cache

from msgspec.structs import replace

from mmprep.codes import Reason
from mmprep.common import json_values
from mmprep.config.recipe import PromptSettings
from mmprep.errors import RowError
from mmprep.rows.parsed import Conversation, Turn
from mmprep.text.pieces import locate
from mmprep.text.template import ChatTemplate, Message

# What a template keeps depends neither on the date nor on its tokens, so planning need not wait for the tokenizer.
_STAND_IN_TOKENS = {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "pad", "unk", "sep")}
_STAND_IN_DATE = datetime.date(2025, 1, 1)


def divide_by_reasoning(conversation: Conversation, prompt: PromptSettings) -> list[Conversation]:
    """Return the conversations to train on, shortest first. Each trained answer is trained on in exactly one."""
    if not any(turn.trained and _has_reasoning(turn) for turn in conversation.turns[:-1]):
        return [conversation]
    assert prompt.chat_template is not None
    template = _template(prompt.chat_template, prompt.enable_thinking)
    turns, parts = conversation.turns, []
    waiting = {number for number, turn in enumerate(turns) if turn.role == "assistant" and turn.trained}
    while waiting:
        dropped = waiting & _turns_without_reasoning(template, turns, conversation.tools)
        if not dropped and turns is conversation.turns:
            return [conversation]
        if len(turns) - 1 in dropped:
            raise reasoning_left_out(len(turns) - 1)
        if trained := waiting - dropped:
            parts.append(replace(conversation, turns=_trained_only_on(trained, turns)))
        waiting, turns = dropped, turns[: max(dropped, default=0) + 1]
    return parts[::-1]


def reasoning_left_out(turn: int) -> RowError:
    return RowError(
        Reason.TEMPLATE_ERROR,
        f"the chat template leaves out the reasoning of turn {turn + 1}, whose answer would be trained on without it. "
        "Give a template that keeps it with prompt.chat_template, as --recipe tool-use does; or remove the reasoning.",
    )


def _has_reasoning(turn: Turn) -> bool:
    return turn.role == "assistant" and (bool(turn.reasoning) or any("</think>" in str(part) for part in turn.parts))


@lru_cache(4)
def _template(source: str, enable_thinking: bool | None) -> ChatTemplate:
    thinking = {} if enable_thinking is None else {"enable_thinking": enable_thinking}
    return ChatTemplate(source, variables=_STAND_IN_TOKENS | thinking, date=_STAND_IN_DATE)


def _turns_without_reasoning(template: ChatTemplate, turns: list[Turn], tools: str) -> frozenset[int]:
    def render(messages: list[Message], block_marks: tuple[str, str] = ("", "")) -> str:
        return template.render(messages, tools=json_values.loads(tools) if tools else None, block_marks=block_marks)

    messages = [_text_message(turn, template) for turn in turns]
    try:
        return locate(render(messages), messages, turns, render, []).turns_without_reasoning
    except RowError:  # Tokenizing has the last word on such a row, and also rejects any that loses reasoning.
        return frozenset()


def _text_message(turn: Turn, template: ChatTemplate) -> Message:
    text = "".join(part if isinstance(part, str) else "(media)" for part in turn.parts)
    message = template.turn(turn.role, text) | turn.details
    if turn.reasoning:
        message["reasoning_content"] = message["thinking"] = turn.reasoning
    if turn.tool_calls:
        message["tool_calls"] = json_values.loads(turn.tool_calls)
    return message


def _trained_only_on(numbers: Collection[int], turns: list[Turn]) -> list[Turn]:
    return [
        turn
        if number in numbers or turn.role != "assistant"
        else replace(turn, trained=False, untrained_text=[], untrained_reasoning=False, untrained_calls=[])
        for number, turn in enumerate(turns)
    ]
