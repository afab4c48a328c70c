"""A conversation and its media plans become one text, with the places of its answers and its media."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from msgspec.structs import replace

from mmprep.codes import Reason, SampleWarning, WarningCode
from mmprep.common import json_values
from mmprep.common.hashing import key_of
from mmprep.errors import RowError
from mmprep.media.types import Plan
from mmprep.models.base import Expansion, Family, TokenText
from mmprep.rows.parsed import Conversation, Turn
from mmprep.text.control_tokens import Guard
from mmprep.text.delimiters import Delimiters
from mmprep.text.labels import Labels, find_labels
from mmprep.text.pieces import SWITCH, Located, locate, split_space
from mmprep.text.reasoning import reasoning_left_out
from mmprep.text.spans import Edit, Span, edited, moved
from mmprep.text.template import ChatTemplate, Message


def shape_of(messages: list[Message]) -> tuple[list[Message], list[str]]:
    """Return messages that have no tool calls with a number in place of each text, and the texts."""
    texts: list[str] = []

    def stand_in(text: str) -> str:
        before, core, after = split_space(text)
        if not core:
            return text
        texts.append(core)
        return f"{before}{len(texts) - 1}{after}"

    shape = []
    for message in messages:
        content = message["content"]
        if isinstance(content, str):
            shaped = message | {"content": stand_in(content)}
        else:
            parts = [part | {"text": stand_in(part["text"])} if "text" in part else part for part in content]
            shaped = message | {"content": parts}
        if "thinking" in message:
            shaped["reasoning_content"] = shaped["thinking"] = stand_in(message["thinking"])
        shape.append(shaped)
    return shape, texts


@dataclass(frozen=True)
class ShapeRender:
    """This is the render of a shape: a conversation's messages with a stand-in for each text.

    Conversations of one shape share it, which spares most rows a second render. If a row's render is its shape's
    with the texts filled in, then every text has reached it, and the labels lie where the shape's do. Each slot is
    the span of a stand-in, and the number of its text.
    """

    text: str
    slots: list[tuple[int, int, int]]
    labels: Labels
    turns_without_reasoning: frozenset[int]

    @classmethod
    def of(cls, text: str, located: Located, labels: Labels) -> Self:
        slots = [(place.start, place.end, int(place.piece.text)) for place in located.places]
        return cls(text, slots, labels, located.turns_without_reasoning)

    def labels_in(self, text: str, texts: list[str]) -> Labels | None:
        """Return the labels of a row's render, or None if the template has treated its `texts` otherwise."""
        edits = [(start, end, texts[number]) for start, end, number in self.slots]
        if edited(self.text, edits) != text:
            return None
        unended = [end for _, end in moved([(end, end) for end in self.labels.unended], edits)]
        return Labels(moved(self.labels.trained, edits), [], unended, self.labels.turns)


_KEPT_SHAPES = 1024


@dataclass
class Rendered:
    """Spans count characters of `text`, in which each run of media tokens is a single token."""

    text: str
    unexpanded: str = ""
    trained: list[Span] = field(default_factory=list)
    untrained: list[Span] = field(default_factory=list)  # within `trained`
    loss_weights: list[float] = field(default_factory=list)  # of each span of `trained`
    media: list[Span] = field(default_factory=list)  # Items that are interleaved have the same span.
    markers: list[str] = field(default_factory=list)  # what stands for each media item in `unexpanded`
    runs: list[tuple[int, int]] = field(default_factory=list)  # length, media number
    closing: int | None = None  # where the generation prompt starts
    is_abridged: bool = False  # whether text that a cut would drop is gone already
    warnings: list[SampleWarning] = field(default_factory=list)

    def edit(self, edits: Sequence[Edit]) -> None:
        """Change the text, and move the spans with it."""
        self.text = edited(self.text, edits)
        self.trained, self.untrained = moved(self.trained, edits), moved(self.untrained, edits)
        self.media = moved(self.media, edits)
        if self.closing is not None:
            self.closing = moved([(self.closing, self.closing)], edits)[0][0]


@dataclass(frozen=True)
class Renderer:
    """A renderer raises `RowError` where the template leaves out anything but untrained reasoning."""

    template: ChatTemplate
    delimiters: Delimiters
    family: Family
    token_text: TokenText
    guard: Guard
    eos_token: str | None
    _shapes: dict[bytes, ShapeRender | None] = field(default_factory=dict)

    def with_answers(self, conversation: Conversation, plans: Sequence[Plan]) -> Rendered:
        """Render a conversation to train on."""
        expansions = self.family.expand_all(plans, self.token_text)
        text, labels, warnings = self._written(conversation, expansions, is_prompt=False)
        rendered = Rendered(text, trained=labels.trained, untrained=labels.untrained, warnings=warnings)
        rendered.loss_weights = [conversation.turns[number].loss_weight for number in labels.turns]
        if labels.unended:
            self._add_end_tokens(rendered, labels.unended)
        expand_media(rendered, expansions)
        return rendered

    def with_generation_prompt(self, conversation: Conversation, plans: Sequence[Plan], prefix: str) -> Rendered:
        """Render a conversation for the model to go on with, after the start of its response, `prefix`."""
        expansions = self.family.expand_all(plans, self.token_text)
        text, _, warnings = self._written(conversation, expansions, is_prompt=True)
        closing = self.delimiters.generation_prompt_start(text)
        rendered = Rendered(text + prefix, text + prefix, closing=closing, warnings=warnings)
        expand_media(rendered, expansions)
        return rendered

    def _written(
        self, conversation: Conversation, expansions: list[list[Expansion]], *, is_prompt: bool
    ) -> tuple[str, Labels, list[SampleWarning]]:
        """Return what the template writes, its labels, and a warning if it leaves out reasoning."""
        self._refuse_ignored(conversation)
        turns, tools = conversation.turns, self._guarded_json(conversation.tools)
        messages = [self._message(turn, expansions) for turn in turns]
        text = self.template.render(messages, tools=tools, add_generation_prompt=is_prompt)
        if tools is None and not any(t.tool_calls or t.untrained_text or t.untrained_reasoning for t in turns):
            shape, texts = shape_of(messages)
            known = self._shape_render(shape, turns, is_prompt)
            if known and (labels := known.labels_in(text, texts)):
                return text, labels, _reasoning_warnings(known.turns_without_reasoning, turns, is_prompt=is_prompt)

        _refuse_dropped_tools(tools or [], text)
        for number, turn in enumerate(turns):
            if turn.untrained_text:
                messages[number] = self._message(_with_switches(turn), expansions)
        markers = list(dict.fromkeys(each.markers[0] for group in expansions for each in group))
        located, labels = self._examine(text, messages, turns, tools, markers, is_prompt)
        return text, labels, _reasoning_warnings(located.turns_without_reasoning, turns, is_prompt=is_prompt)

    def _examine(
        self, text: str, messages: list[Message], turns: list[Turn], tools: Any, markers: list[str], is_prompt: bool
    ) -> tuple[Located, Labels]:
        def render(marked: list[Message], block_marks: tuple[str, str]) -> str:
            return self.template.render(marked, tools=tools, add_generation_prompt=is_prompt, block_marks=block_marks)

        located = locate(text, messages, turns, render, markers)
        return located, Labels() if is_prompt else find_labels(text, located, turns, self.delimiters)

    def _shape_render(self, shape: list[Message], turns: list[Turn], is_prompt: bool) -> ShapeRender | None:
        """Return None for a shape that the template mishandles: each row of it then gets a message of its own."""
        key = key_of(shape, [turn.trained for turn in turns], is_prompt)
        if key not in self._shapes:
            if len(self._shapes) == _KEPT_SHAPES:
                self._shapes.clear()
            bare_turns = [Turn(turn.role, [], trained=turn.trained) for turn in turns]
            try:
                text = self.template.render(shape, add_generation_prompt=is_prompt)
                self._shapes[key] = ShapeRender.of(text, *self._examine(text, shape, bare_turns, None, [], is_prompt))
            except RowError:
                self._shapes[key] = None
        return self._shapes[key]

    def _add_end_tokens(self, rendered: Rendered, places: list[int]) -> None:
        if self.eos_token is None:
            raise RowError(
                Reason.TEMPLATE_ERROR,
                "the chat template ends an answer with no token, and the tokenizer has no EOS token, so the model "
                "could not learn to stop. Give a template that writes an end token with prompt.chat_template.",
            )
        insertions = [(place, place, self.eos_token) for place in places]
        # Untrained text that closes an answer must not grow to take the new token in, so its last character is moved.
        last_characters = moved([(start, end - 1) for start, end in rendered.untrained], insertions)
        rendered.edit(insertions)
        rendered.untrained = [(start, last + 1) for start, last in last_characters]
        message = f"the chat template ends {len(places)} answer(s) with no token, so {self.eos_token} was added"
        rendered.warnings.append(SampleWarning(WarningCode.END_TOKEN_ADDED, message))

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

        return guarded(json_values.loads(text)) if text else None

    def _message(self, turn: Turn, expansions: list[list[Expansion]]) -> Message:
        content: Any
        if len(turn.parts) == 1 and isinstance(turn.parts[0], str):
            content = self.template.content(self.guard(turn.parts[0]))
        elif all(isinstance(part, str) for part in turn.parts):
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
        message = {"role": turn.role, "content": content}
        for key, value in turn.details.items():
            message[key] = self.guard(value)
        if turn.reasoning:
            message["reasoning_content"] = message["thinking"] = self.guard(turn.reasoning)
        if turn.tool_calls:
            message["tool_calls"] = self._guarded_json(turn.tool_calls)
        return message


def _refuse_dropped_tools(tools: list[dict[str, Any]], text: str) -> None:
    for tool in tools:
        name = tool["function"].get("name") if isinstance(tool.get("function"), dict) else None
        if isinstance(name, str) and name.isascii() and name not in text:
            raise RowError(
                Reason.TEMPLATE_ERROR,
                f"the chat template leaves out the tool {name[:40]!r}. "
                "Give a template that renders every tool with prompt.chat_template, as --recipe tool-use does.",
            )


def _reasoning_warnings(dropped: frozenset[int], turns: list[Turn], *, is_prompt: bool) -> list[SampleWarning]:
    """History may lose its reasoning, as it does when the model is served. An answer that is trained on may not."""
    if not dropped:
        return []
    if not is_prompt and (trained := [number for number in dropped if turns[number].trained]):
        raise reasoning_left_out(min(trained))
    message = f"the chat template leaves out the reasoning of {len(dropped)} turn(s)"
    return [SampleWarning(WarningCode.REASONING_DROPPED, message)]


def _with_switches(turn: Turn) -> Turn:
    """Return the turn with a `SWITCH` wherever its text changes between trained and untrained."""
    edges: list[int] = []
    for start, end in sorted(turn.untrained_text):
        if edges and start <= edges[-1]:
            edges[-1] = max(edges[-1], end)
        else:
            edges += [start, end]
    parts, offset = [], 0
    for part in turn.parts:
        if isinstance(part, str):
            own = [edge - offset for edge in edges if edge <= offset + len(part)]
            edges, offset = edges[len(own) :], offset + len(part)
            part = edited(part, [(edge, edge, SWITCH) for edge in own])
        parts.append(part)
    return replace(turn, parts=parts)


def _is_all_text(turn: Turn, expansions: list[list[Expansion]]) -> bool:
    return all(each.part["type"] == "text" for part in turn.parts if isinstance(part, int) for each in expansions[part])


def expand_media(rendered: Rendered, expansions: list[list[Expansion]]) -> None:
    """Put each media item's tokens in the place of what the template wrote for it."""
    written, edits, at = rendered.text, [], 0
    for number, group in enumerate(expansions):
        if not group:  # Its tokens lie among those of the item before it.
            rendered.media.append(rendered.media[-1])
            rendered.markers.append(rendered.markers[-1])
            continue
        first = None
        for expansion in group:
            found = re.compile("|".join(map(re.escape, expansion.markers))).search(written, at)
            if found is None:
                raise RowError(
                    Reason.TEMPLATE_ERROR,
                    "the chat template leaves out or reorders this row's media. Put the media in user turns.",
                )
            first, at = found.start() if first is None else first, found.end()
            edits.append((found.start(), at, expansion.text or found[0]))
            owners = expansion.owners or (0,) * len(expansion.runs)
            rendered.runs += [(run, number + owner) for run, owner in zip(expansion.runs, owners, strict=True)]
        rendered.media.append((at if first is None else first, at))
        rendered.markers.append(written[slice(*rendered.media[-1])])
    if edits:
        rendered.edit(edits)
