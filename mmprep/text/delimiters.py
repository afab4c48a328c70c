"""What a chat template writes to open and to close an assistant's turn is learnt from trial conversations."""

import re
from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile

from mmprep.errors import UsageError
from mmprep.text.template import ChatTemplate

_FIRST, _SECOND, _ARGUMENT = "mmprepFirst", "mmprepSecond", "mmprepArgument"
_MARKUP = r"<[^<>\s]{1,40}>"  # It is kept whole like a token, also where the tokenizer has no token for it.


class Delimiters:
    """The examples here are ChatML's.

    `header` opens an answer, as `<|im_start|>assistant\\n` does. `endings` close one, as `<|im_end|>` does: a template
    may have one for the last turn and another for the rest, or none.
    """

    def __init__(self, template: ChatTemplate, added_tokens: Sequence[str], bos_token: str = "") -> None:
        self._template = template
        tokens = sorted((token for token in added_tokens if token.strip()), key=len, reverse=True)
        self.token = re.compile("|".join(map(re.escape, tokens)) or "(?!)")
        self._tag = re.compile(f"{self.token.pattern}|{_MARKUP}")
        self._unit = re.compile(f"{self._tag.pattern}|.", re.DOTALL)
        self._question = template.turn("user", "q")
        opening, before_answer, after_answer, before_last, after_last = template.gaps

        gap = re.split("</?think>", self.shared_start(before_answer, before_last))[0]
        self._question_ending, self.header = self._split_gap(gap)
        if not self.header.strip() or not (after_answer + after_last).strip():
            raise UsageError(
                "The chat template writes nothing that marks an assistant turn, so labels cannot be placed. "
                "Give another with prompt.chat_template."
            )
        # As with Mistral's [/INST], the header may be the end of every question, whether an answer follows or not.
        self.questions_end_with_header = self.header in template.trial(self._question)

        last_ending = after_last.removesuffix(self.header).strip()  # Some templates always add the generation prompt.
        ending = self.shared_start(after_answer, last_ending and after_last.removesuffix(self.header)).strip()
        ending = ending or self._closing_token(after_answer.strip(), opening.removeprefix(bos_token).strip())
        self.endings = [text for text in dict.fromkeys([last_ending, ending]) if text]

        written = self.token.findall(opening + before_answer + after_answer + after_last)
        if self.endings and self.call_ending:
            written.append(self.call_ending)
        plain_marks = [mark.strip() for mark in (gap, after_answer) if not self.token.search(mark)]
        self.control_texts = [token for token in written if "think" not in token] + plain_marks

    def shared_start(self, one: str, other: str) -> str:
        """Return the text that both start with, which never ends within a token."""
        return "".join(_shared(self._unit.findall(one), self._unit.findall(other)))

    def shared_end(self, one: str, other: str) -> str:
        """Return the text that both end with, which never starts within a token."""
        return "".join(_shared(self._unit.findall(one)[::-1], self._unit.findall(other)[::-1])[::-1])

    def _split_gap(self, gap: str) -> tuple[str, str]:
        """Split what stands between a question and its answer into the question's ending and the answer's header."""
        question = self._template.turn("user", _FIRST)
        alone = self._template.trial(question).partition(_FIRST)[2]
        prompted = self._template.trial(question, add_generation_prompt=True).partition(_FIRST)[2]
        closing = self.shared_start(gap, alone)
        # What follows the generation prompt is the model's to write, such as gpt-oss's choice of a channel.
        if prompted != alone and len(prompt := self.shared_start(gap, prompted).rstrip(" ")) > len(closing):
            gap = prompt
        if header := gap[len(closing) :].lstrip().rstrip(" "):
            return closing.strip(), header
        first = self.token.search(gap)
        if first and first[0] in self._template.gaps[2] and (second := self.token.search(gap, first.end())):
            return first[0], gap[second.start() :].rstrip(" ")
        return "", gap.strip(" ")

    def _closing_token(self, between_turns: str, first_opening: str) -> str:
        """Return the token that follows an answer, unless it is what opens the next question."""
        token = self._tag.match(between_turns)
        return token[0] if token and between_turns not in (token[0], first_opening) else ""

    @cached_property
    def call_ending(self) -> str:
        """This token closes a turn of tool calls in place of the usual ending, as gpt-oss's `<|call|>` does."""
        template = self._template
        call = template.calling_turn("", "f", argument=_ARGUMENT)
        reply = template.turn("tool", _FIRST, tool_call_id="call12345")
        last, answered = (
            template.trial(self._question, call, *more).partition(_ARGUMENT)[2].partition(_FIRST)[0]
            for more in ([], [reply])
        )
        tail = self.shared_start(last, answered).rstrip()
        if any(ending in answered for ending in self.endings):
            return ""
        return next((token for token in self.token.findall(tail)[-1:] if tail.endswith(token)), "")

    @cached_property
    def reply_ending(self) -> str:
        """This stands between a tool's reply and an answer, for templates that write no header there."""
        template = self._template
        reply = template.turn("tool", _FIRST, tool_call_id="call12345")
        gap = _between(
            template.trial(self._question, template.calling_turn("", "f"), reply, template.turn("assistant", _SECOND))
        )
        return next(reversed(self.token.findall(gap)), gap.strip())

    @cached_property
    def reasoning_ending(self) -> str:
        """This stands between a turn's reasoning and its text."""
        answer = self._template.turn("assistant", _SECOND, reasoning_content=_FIRST, thinking=_FIRST)
        return _between(self._template.trial(self._question, answer))

    @cached_property
    def call_opening(self) -> str:
        """This stands before the name in each of a turn's tool calls."""
        text = self._template.trial(self._question, self._template.calling_turn("", _FIRST, _SECOND))
        return self.shared_end(text.partition(_FIRST)[0], _between(text))

    @cached_property
    def _generation_prompt(self) -> str:
        """This is the header, and whatever else the template writes to prompt an answer."""
        return "".join(self._template.trial(self._question, add_generation_prompt=True).rpartition(self.header)[1:])

    def generation_prompt_end(self, text: str, answer_start: int) -> int:
        """Return where an answer to a question departs from the generation prompt."""
        header, prompt = text.rfind(self.header, 0, answer_start + len(self.header)), self._generation_prompt
        if header < 0 or not prompt.startswith(self.header):
            return answer_start
        return header + len(self.shared_start(prompt, text[header : header + len(prompt)]))

    def generation_prompt_start(self, text: str) -> int:
        """Return where the last question's text ends, in a render that ends with the generation prompt."""
        header = text.rfind(self.header)
        if header < 0:
            return len(text)
        ending = text.rfind(self._question_ending, 0, header) if self._question_ending else -1
        return ending if ending >= 0 and not text[ending + len(self._question_ending) : header].strip() else header


def _shared(one: list[str], other: list[str]) -> list[str]:
    return [unit for unit, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]


def _between(text: str) -> str:
    gap, second, _ = text.partition(_FIRST)[2].partition(_SECOND)
    return gap if second else ""
