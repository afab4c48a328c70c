"""A chat template is rendered as transformers renders it, and is tried out to learn what it takes."""

import datetime
import re
from functools import cached_property
from typing import Any

from mmprep.codes import Reason
from mmprep.errors import RowError, UsageError

Message = dict[str, Any]
_TRIAL = ("mmprepQ1", "mmprepA1", "mmprepQ2", "mmprepA2")
_MARK = "mmprepMark"


def uses_date(source: str) -> bool:
    """Return whether what the template writes may depend on the day."""
    return "strftime_now" in source


class ChatTemplate:
    """`gaps` is what the template writes around the four texts of two questions and their answers."""

    def __init__(self, source: str, *, variables: dict[str, Any], date: datetime.date | None = None) -> None:
        from mmprep.text.compiling import compile_chat_template

        self._template = compile_chat_template(source, date)
        self._variables = variables
        for self.takes_strings in (True, False):
            roles = ["user", "assistant"] * 2
            text = self.trial(*(self.turn(role, text) for role, text in zip(roles, _TRIAL, strict=True)))
            self.gaps = re.split("|".join(_TRIAL), text)
            if len(self.gaps) == 5 and "'type': 'text'" not in text:
                return
        raise UsageError(
            "The chat template does not render a plain conversation of four turns. "
            "Give one that does with prompt.chat_template."
        )

    def content(self, text: str) -> Any:
        """Return a turn's text in the form that the template takes."""
        return text if self.takes_strings else [{"type": "text", "text": text}]

    def turn(self, role: str, text: str, **more: Any) -> Message:
        """Return a message for a trial."""
        return {"role": role, "content": self.content(text), **more}

    def calling_turn(self, text: str, *names: str, argument: str = "x") -> Message:
        """Return an assistant's message for a trial, which calls the tools with these names."""
        calls = [
            {"type": "function", "id": "call12345", "function": {"name": name, "arguments": {"x": argument}}}
            for name in names
        ]
        return self.turn("assistant", text, tool_calls=calls)

    def trial(self, *messages: Message, tools: Any = None, add_generation_prompt: bool = False) -> str:
        """Return the render of a made-up conversation, or nothing if the template refuses it."""
        try:
            return self.render(list(messages), tools=tools, add_generation_prompt=add_generation_prompt)
        except RowError:
            return ""

    @cached_property
    def takes_parts(self) -> bool:
        text = self.trial({"role": "user", "content": [{"type": "text", "text": _MARK}]})
        return _MARK in text and "'type': 'text'" not in text

    @cached_property
    def ignores(self) -> frozenset[str]:
        """Which of "tools", "tool calls", "tool replies" and "system prompts" the template drops without a word."""
        question, answer = self.turn("user", "q"), self.turn("assistant", "a")
        schema = {"name": _MARK, "description": "d", "parameters": {"type": "object", "properties": {}}}
        reply = self.turn("tool", _MARK, tool_call_id="call12345")
        trials = {
            "tools": self.trial(question, answer, tools=[{"type": "function", "function": schema}]),
            "tool calls": self.trial(question, self.calling_turn("", _MARK)),
            "tool replies": self.trial(question, self.calling_turn("", "f"), reply, answer),
            "system prompts": self.trial(self.turn("system", _MARK), question, answer),
        }
        return frozenset(name for name, text in trials.items() if _MARK not in text)

    def render(
        self,
        messages: list[Message],
        *,
        tools: Any = None,
        add_generation_prompt: bool = False,
        block_marks: tuple[str, str] = ("", ""),
    ) -> str:
        """Return what the template writes, with `block_marks` around each `{% generation %}` block."""
        try:
            return self._template.render(
                self._variables,
                messages=messages,
                tools=tools,
                documents=None,
                add_generation_prompt=add_generation_prompt,
                mmprep_block_start=block_marks[0],
                mmprep_block_end=block_marks[1],
            )
        except MemoryError:
            raise
        except Exception as error:  # The template is the checkpoint's or the user's, and may fail in any way.
            raise RowError(
                Reason.TEMPLATE_ERROR, f"the chat template fails on this row ({error}). Fix the row's turns."
            ) from error
