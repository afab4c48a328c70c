"""A chat template: rendering it as transformers does, and finding the assistant's turns in one render.

Rendering prefixes goes wrong where a template treats the last turn specially, and searching for an answer goes wrong
where the question holds it too. So the text that opens and closes an assistant turn is learnt from a trial
conversation, and looked for in the render. A row cannot imitate it, because the guard breaks it up in rows' text.
"""

import json
import os
import re
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mmprep.codes import Reason
from mmprep.errors import RowError, UsageError

Message = dict[str, Any]
_TRIAL = ("mmprepQ1", "mmprepA1", "mmprepQ2", "mmprepA2")
_MARK = "mmprepMark"


class _GenerationTag(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def compile_chat_template(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _raise_exception, "strftime_now": lambda f: datetime.now().strftime(f)}
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise UsageError(f"The chat template, line {error.lineno}: {error.message} Fix the template.") from error


class ChatTemplate:
    def __init__(self, source: str, *, variables: dict[str, Any], added_tokens: Sequence[str]) -> None:
        self._template = compile_chat_template(source)
        self._variables = variables
        self._token = re.compile("|".join(map(re.escape, sorted(added_tokens, key=len, reverse=True))) or "(?!)")
        for self.takes_strings in (True, False):
            if gaps := self._trial_gaps():
                break
        else:
            raise UsageError(
                "The chat template does not render a plain conversation of four turns. "
                "Give one that does with prompt.chat_template."
            )
        opening, before_answer, after_answer, before_last, after_last = gaps
        closer = os.path.commonprefix([after_answer, after_last]).rstrip()
        if token := self._token.search(closer):
            closer = closer[: token.end()]
        self.end_of_turn = closer
        self._next_turn = after_answer.strip()
        self._header = self._own_part(os.path.commonprefix([before_answer, before_last]))
        if not self._header.strip() or not (closer or self._next_turn):
            raise UsageError(
                "The chat template writes nothing that marks an assistant turn, so labels cannot be placed. "
                "Give another with prompt.chat_template."
            )
        tokens = [
            token for token in self._token.findall(opening + before_answer + after_answer) if "think" not in token
        ]
        marks = [mark.strip() for mark in (self._header, closer or self._next_turn) if not self._token.search(mark)]
        self.control_texts = tokens + marks

    def _own_part(self, gap: str) -> str:
        """Return the end of `gap` that every assistant turn starts with, whoever spoke before."""
        gap = gap.partition("<think>")[0]
        closed = gap.find(self.end_of_turn) + len(self.end_of_turn) if self.end_of_turn in gap else 0
        token = self._token.search(gap, closed)
        return gap[token.start() if token else 0 :].strip(" ")

    def content(self, text: str) -> Any:
        return text if self.takes_strings else [{"type": "text", "text": text}]

    def _trial(self, *messages: Message, tools: Any = None) -> str:
        try:
            return self.render(list(messages), tools=tools)
        except RowError:
            return ""

    def _turn(self, role: str, text: str, **more: Any) -> Message:
        return {"role": role, "content": self.content(text), **more}

    def _trial_gaps(self) -> list[str] | None:
        text = self._trial(
            *(self._turn(role, text) for role, text in zip(["user", "assistant"] * 2, _TRIAL, strict=True))
        )
        gaps = re.split("|".join(_TRIAL), text)
        return gaps if len(gaps) == 5 and "'type': 'text'" not in text else None

    @cached_property
    def takes_parts(self) -> bool:
        text = self._trial({"role": "user", "content": [{"type": "text", "text": _MARK}]})
        return _MARK in text and "'type': 'text'" not in text

    @cached_property
    def ignores(self) -> frozenset[str]:
        """Which of "tools", "tool calls", "tool replies" and "system prompts" the template drops without a word."""
        question, answer = self._turn("user", "q"), self._turn("assistant", "a")

        def call(name: str) -> Message:
            calls = [{"type": "function", "id": "call12345", "function": {"name": name, "arguments": {"x": 1}}}]
            return self._turn("assistant", "", tool_calls=calls)

        schema = {"name": _MARK, "description": "d", "parameters": {"type": "object", "properties": {}}}
        trials = {
            "tools": self._trial(question, answer, tools=[{"type": "function", "function": schema}]),
            "tool calls": self._trial(question, call(_MARK)),
            "tool replies": self._trial(
                question, call("f"), self._turn("tool", _MARK, tool_call_id="call12345"), answer
            ),
            "system prompts": self._trial(self._turn("system", _MARK), question, answer),
        }
        return frozenset(name for name, text in trials.items() if _MARK not in text)

    def render(self, messages: list[Message], *, tools: Any = None, add_generation_prompt: bool = False) -> str:
        try:
            return self._template.render(
                self._variables,
                messages=messages,
                tools=tools,
                documents=None,
                add_generation_prompt=add_generation_prompt,
            )
        except Exception as error:  # The template is the checkpoint's or the user's, and may fail in any way.
            raise RowError(
                Reason.TEMPLATE_ERROR, f"the chat template fails on this row ({error}). Fix the row's turns."
            ) from error

    def assistant_spans(self, text: str) -> list[tuple[int, int]]:
        """Return where each assistant turn's content starts, and where its end-of-turn token ends."""
        spans, at = [], 0
        while (found := text.find(self._header, at)) >= 0:
            start = found + len(self._header)
            at = text.find(self.end_of_turn or self._next_turn, start)
            if at < 0:
                spans.append((start, len(text.rstrip())))
                break
            spans.append((start, at + len(self.end_of_turn) if self.end_of_turn else len(text[:at].rstrip())))
        return spans

    def generation_prompt_start(self, text: str) -> int:
        """Return where the last question's text ends, in a render that ends with the generation prompt."""
        header = text.rfind(self._header)
        if header < 0:
            return len(text)
        closer = text.rfind(self.end_of_turn, 0, header) if self.end_of_turn else -1
        return closer if closer >= 0 and not text[closer + len(self.end_of_turn) : header].strip() else header
