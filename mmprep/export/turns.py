"""Shards keep tokens, and no messages. The turns are found again by what the chat template writes between them."""

import re
from typing import Any

from mmprep.config.recipe import Recipe
from mmprep.text.template import ChatTemplate

_MARK = "mmprep-text"
_ANY_TOKEN = "\ue000"  # The dataset does not say which of its tokens is the BOS or the EOS token.


class TurnFinder:
    def __init__(self, source: str, recipe: Recipe, special_tokens: list[str]) -> None:
        variables: dict[str, Any] = dict.fromkeys(("bos_token", "eos_token"), _ANY_TOKEN)
        if recipe.prompt.enable_thinking is not None:
            variables["enable_thinking"] = recipe.prompt.enable_thinking
        template = ChatTemplate(source, variables=variables, date=recipe.prompt.date)
        self._any_token = "(?:{})".format("|".join(map(re.escape, [*special_tokens, ""])))
        opening, to_answer, to_question, to_last_answer, closing = template.gaps
        question = template.turn("user", _MARK)
        with_system = template.trial(template.turn("system", _MARK), question, template.turn("assistant", "a"))
        to_system, after_system, *_ = [*with_system.split(_MARK), "", ""]
        to_reply = template.trial(question, add_generation_prompt=True).partition(_MARK)[2]

        self._opening = re.compile(self._pattern(opening))
        self._system = re.compile(f"{self._pattern(to_system)}(?P<text>.*?){self._pattern(after_system)}", re.DOTALL)
        self._has_system = with_system.count(_MARK) == 2
        self._closing = re.compile(rf"{self._pattern(closing)}\Z")
        self._reply = re.compile(rf"{self._pattern(to_reply + recipe.prompt.response_prefix)}\Z")
        answers = "|".join(map(self._pattern, sorted((to_answer, to_last_answer), key=len, reverse=True)))
        headers = {"assistant": answers, "user": self._pattern(to_question)}
        if "user" in to_question:  # A template that gives a tool's reply a turn of its own names it in the same place.
            headers["tool"] = self._pattern(to_question.replace("user", "tool"))
        self._between = re.compile("|".join(f"(?P<{role}>{pattern})" for role, pattern in headers.items()))

    def _pattern(self, text: str) -> str:
        """A template may leave the white space after a header out where media follows."""
        core, space = text.rstrip(), text[len(text.rstrip()) :]
        return self._any_token.join(map(re.escape, core.split(_ANY_TOKEN))) + f"(?:{re.escape(space)})?"

    def spans(self, text: str, *, is_prompt: bool) -> list[tuple[str, int, int]]:
        """Return each turn's role, and where its content starts and ends. A cut may have taken either end of `text`."""
        turns, start = [], 0
        if found := self._opening.match(text):  # It has the template's own system prompt, if there is one.
            start = found.end()
        elif self._has_system and (found := self._system.match(text)):
            turns, start = [("system", *found.span("text"))], found.end()
        ending = (self._reply if is_prompt else self._closing).search(text, start)
        end, role = ending.start() if ending else len(text), "user"
        for found in self._between.finditer(text, start, end):
            turns.append((role, start, found.start()))
            role, start = str(found.lastgroup), found.end()
        return [*turns, (role, start, end)]
