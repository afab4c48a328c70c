"""A conversation and its media plans become one text, with the places of its answers and its media."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from mmprep import jsonvalues
from mmprep.codes import Reason, SampleWarning, WarningCode
from mmprep.errors import RowError
from mmprep.families.base import Expansion, Family, Spell
from mmprep.manifest.parsed import Conversation, Turn
from mmprep.media.types import Plan
from mmprep.text.guard import Guard
from mmprep.text.template import ChatTemplate, Message

Span = tuple[int, int]
_EMPTY_THOUGHT = re.compile(r"\s*<think>\s*</think>\s*")


@dataclass
class Rendered:
    """Spans count characters of `text`, in which each run of media tokens is a single token."""

    text: str
    unexpanded: str = ""
    trained: list[Span] = field(default_factory=list)
    media: list[Span] = field(default_factory=list)
    markers: list[str] = field(default_factory=list)  # what stands for each media item in `unexpanded`
    runs: list[tuple[int, int]] = field(default_factory=list)  # length, media number
    closing: int | None = None  # where the generation prompt starts
    warnings: list[SampleWarning] = field(default_factory=list)


@dataclass(frozen=True)
class Renderer:
    template: ChatTemplate
    family: Family
    spell: Spell
    guard: Guard

    def with_answers(self, conversation: Conversation, plans: Sequence[Plan]) -> Rendered:
        """Render a conversation to train on."""
        rendered = _expand(*self._written(conversation, plans, add_generation_prompt=False))
        self._find_answers(rendered, [turn for turn in conversation.turns if turn.role == "assistant"])
        return rendered

    def with_generation_prompt(self, conversation: Conversation, plans: Sequence[Plan], prefix: str) -> Rendered:
        """Render a conversation for the model to go on with, after the start of its response, `prefix`."""
        written, expansions = self._written(conversation, plans, add_generation_prompt=True)
        rendered = _expand(written + prefix, expansions)
        rendered.closing = self.template.generation_prompt_start(rendered.text)
        return rendered

    def _written(
        self, conversation: Conversation, plans: Sequence[Plan], *, add_generation_prompt: bool
    ) -> tuple[str, list[list[Expansion]]]:
        """Return what the template writes, and what then takes the place of each media item in it."""
        self._refuse_ignored(conversation)
        expansions = [self.family.expand(plan, self.spell) for plan in plans]
        messages = [self._message(turn, expansions) for turn in conversation.turns]
        tools = self._guarded_json(conversation.tools)
        return self.template.render(messages, tools=tools, add_generation_prompt=add_generation_prompt), expansions

    def _refuse_ignored(self, conversation: Conversation) -> None:
        needs = {
            "tools": bool(conversation.tools),
            "tool calls": any(turn.tool_calls for turn in conversation.turns),
            "tool replies": any(turn.role == "tool" for turn in conversation.turns),
            "system prompts": conversation.turns[0].role == "system",
        }
        if ignored := [name for name, needed in needs.items() if needed and name in self.template.ignores]:
            raise RowError(
                Reason.TEMPLATE_IGNORES_TOOLS if "tool" in ignored[0] else Reason.TEMPLATE_ERROR,
                f"the chat template ignores {' and '.join(ignored)}, which this row has. Use a model whose template "
                "renders them, or give one with prompt.chat_template, as --recipe tool-use does.",
            )

    def _guarded_json(self, text: str) -> Any:
        def guarded(value: Any) -> Any:
            if isinstance(value, dict):
                return {self.guard(key): guarded(item) for key, item in value.items()}
            if isinstance(value, list):
                return [guarded(item) for item in value]
            return self.guard(value) if isinstance(value, str) else value

        return guarded(jsonvalues.loads(text)) if text else None

    def _message(self, turn: Turn, expansions: list[list[Expansion]]) -> Message:
        content: Any
        if all(isinstance(part, str) for part in turn.parts):
            content = self.template.content(self.guard("".join(map(str, turn.parts))))
        elif self.template.takes_parts and not (self.template.takes_strings and _is_all_text(turn, expansions)):
            content = []
            for part in turn.parts:
                if isinstance(part, str):
                    content.append({"type": "text", "text": self.guard(part)})
                else:
                    content += [expansion.part for expansion in expansions[part]]
        else:
            content = "".join(
                self.guard(part) if isinstance(part, str) else "".join(each.markers[0] for each in expansions[part])
                for part in turn.parts
            )
        message = {"role": turn.role, "content": content} | {key: self.guard(v) for key, v in turn.details.items()}
        if turn.reasoning:
            message["reasoning_content"] = message["thinking"] = self.guard(turn.reasoning)
        if turn.tool_calls:
            message["tool_calls"] = self._guarded_json(turn.tool_calls)
        return message

    def _find_answers(self, rendered: Rendered, answers: list[Turn]) -> None:
        spans = self.template.assistant_spans(rendered.text)
        if len(spans) != len(answers):
            raise RowError(
                Reason.TEMPLATE_ERROR,
                f"the row has {len(answers)} assistant turns, and the chat template wrote {len(spans)}. "
                "Let user and assistant turns alternate.",
            )
        dropped = 0
        for turn, (start, end) in zip(answers, spans, strict=True):
            own = "".join(map(str, turn.parts))
            # An empty think block that the template adds is part of the prompt: training on it unlearns reasoning.
            if (empty := _EMPTY_THOUGHT.match(rendered.text, start, end)) and not _EMPTY_THOUGHT.match(own):
                start = empty.end()
            thought = turn.reasoning or (own.partition("</think>")[0].replace("<think>", "") * ("</think>" in own))
            dropped += self.guard(thought).strip() not in rendered.text[start:end]
            if turn.trained:
                rendered.trained.append((start, end))
        if dropped:
            rendered.warnings.append(
                SampleWarning(
                    WarningCode.REASONING_DROPPED, f"the chat template leaves out the reasoning of {dropped} turn(s)"
                )
            )


def _is_all_text(turn: Turn, expansions: list[list[Expansion]]) -> bool:
    return all(isinstance(part, str) or expansions[part][0].part["type"] == "text" for part in turn.parts)


def _expand(written: str, expansions: list[list[Expansion]]) -> Rendered:
    rendered, pieces, at, length = Rendered("", written), [], 0, 0
    for number, group in enumerate(expansions):
        start, first = None, at
        for expansion in group:
            found = re.compile("|".join(map(re.escape, expansion.markers))).search(written, at)
            if found is None:
                raise RowError(
                    Reason.TEMPLATE_ERROR,
                    "the chat template leaves out or reorders this row's media. Put the media in user turns.",
                )
            length += found.start() - at
            if start is None:
                start, first = length, found.start()
            pieces += [written[at : found.start()], expansion.text or found[0]]
            at, length = found.end(), length + len(pieces[-1])
            rendered.runs += [(run, number) for run in expansion.runs]
        rendered.media.append((start or 0, length))
        rendered.markers.append(written[first:at])
    rendered.text = "".join(pieces) + written[at:]
    return rendered
