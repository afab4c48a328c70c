"""The tokens to train on are found here in another way than a build finds them, so that each checks the other.

A build learns the text around an answer and searches for it. Here each answer is swapped for a mark, and the
conversation is rendered again: what the mark has taken the place of is the answer.
"""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mmprep.common import json_values
from mmprep.rows.parsed import Turn

# What is asked of a character or a token. `EITHER` is for those on an answer's edge that trainers disagree about.
UNTRAINED, TRAINED, EITHER = 0, 1, 2
_MARK = "ANSWER7f3a"
_EMPTY_THOUGHT = r"<think>\s*</think>\s*"


@dataclass(frozen=True)
class Answer:
    """These are the places of one assistant turn in a render, in the order in which they come."""

    turn: Turn
    opening: int  # From here to `start`, characters may be trained on or not.
    start: int
    text_end: int
    end: int  # after its end token
    closing: int  # From `end` to here, characters may be trained on or not.


def find_answers(
    turns: Sequence[Turn], render: Callable[[Sequence[Turn], bool], str], special: str, *, marks_generation: bool
) -> list[Answer] | None:
    """Return each assistant turn's places, or None if the template writes other turns differently without it.

    Args:
        render: renders some turns, with the generation prompt or without.
        special: a pattern for the tokenizer's added tokens.
        marks_generation: whether the template has `{% generation %}`, which may take in more of a turn's edges.
    """
    text, answers = render(turns, False), []
    for number, turn in enumerate(turns):
        if turn.role != "assistant":
            continue
        marked = [*turns[:number], Turn("assistant", [_MARK]), *turns[number + 1 :]]
        before, mark, after = render(marked, False).partition(_MARK)
        last_ending = render(marked[: number + 1], False).partition(_MARK)[2]
        end_tokens = len(re.findall(special, last_ending))
        ending = _matched(rf"(?s).*?(?:{special})", after) if end_tokens else ""
        rest = after[len(ending) :]
        if not mark or not text.endswith(rest) or not _holds_next_turn(rest, turns[number + 1 :]):
            return None
        end = len(text) - len(rest)
        further = _matched(rf"(?:\s*(?:{special})){{0,{end_tokens - 1}}}", rest) if end_tokens else last_ending.rstrip()
        closing = end + len(further)
        opening, start = _beginning(text, before, render(turns[:number], True) if number else before, special)
        if marks_generation:
            earlier = render(turns[:number], False) if number else ""
            opening = min(opening, len(os.path.commonprefix([text, earlier])))
            closing += len(_matched(r"\s*", text[closing:]))
            start += len(_matched(r"(?s).*?</think>\s*", text[start:end]))
        text_end = end - len(ending) if text.endswith(ending, 0, end) else end
        answers.append(Answer(turn, opening, min(start, end), text_end, end, closing))
    return answers


def from_generation_prompt(
    last: Answer, turns: Sequence[Turn], render: Callable[[Sequence[Turn], bool], str]
) -> Answer:
    """Return the last answer, starting where the whole text departs from the prompt for it, as TRL's does."""
    prompt = render(turns[:-1], True)
    start, question_end = (
        len(os.path.commonprefix([prompt, text])) for text in (render(turns, False), render(turns[:-1], False))
    )
    if turns[-2].role != "user" or start < question_end:  # The template writes the prompt otherwise before an answer.
        return last
    return replace(last, opening=start, start=start)


def _matched(pattern: str, text: str) -> str:
    found = re.match(pattern, text)
    return found[0] if found else ""


def _holds_next_turn(rest: str, later: Sequence[Turn]) -> bool:
    """Some templates write a tool's reply, or a second answer, within the turn before it."""
    if not later or later[0].role not in ("tool", "assistant"):
        return True
    words = re.findall(r"[A-Za-z0-9]+", later[0].text)
    return all(word in rest for word in words[:8])


def _beginning(text: str, before: str, prompt: str, special: str) -> tuple[int, int]:
    """Return an answer's `opening` and `start`, from what stands before its mark and from the prompt for it."""
    thought = re.search(rf"{_EMPTY_THOUGHT}\Z", before)
    if text.startswith(before):
        start = len(before)
    else:
        start = thought.start() if thought else len(os.path.commonprefix([text, before]))
        tokens = (token for token in re.finditer(special, before) if token.start() < start < token.end())
        start = next((token.start() for token in tokens), start)
    if thought and start == len(before):
        # The template has added an empty think block, which is not trained on.
        return start, start + len(_matched(r"\s*", text[start:]))
    opening = len(prompt) if text.startswith(prompt) and len(prompt) < start else len(text[:start].rstrip(" "))
    opening = text.rfind("<think>", 0, start) if before.rstrip().endswith("<think>") else opening
    # A generation prompt may open the think block, and an empty one may be the row's own.
    return opening, start + len(_matched(rf"\s*(?:{_EMPTY_THOUGHT}|</?think>\s*)?", text[start:]))


def with_end_tokens(text: str, answers: list[Answer], token: str) -> tuple[str, list[Answer]]:
    """Return the render with `token` after each answer whose ending is trained on, and the answers' new places."""
    moved, shift = [], 0
    for answer in answers:
        opening, start = answer.opening + shift, answer.start + shift
        text_end = max(len(text[: answer.text_end + shift].rstrip()), start)
        added = token if answer.turn.trained and not _ends_untrained(answer.turn) else ""
        text, end, shift = text[:text_end] + added + text[text_end:], text_end + len(added), shift + len(added)
        moved.append(Answer(answer.turn, opening, start, text_end, end, end))
    return text, moved


def _ends_untrained(turn: Turn) -> bool:
    return len(json_values.loads(turn.tool_calls or "[]")) - 1 in turn.untrained_calls


def _character_states(text: str, answers: list[Answer]) -> np.ndarray:
    states = np.full(len(text), UNTRAINED, np.int8)
    for answer in answers:
        turn = answer.turn
        if turn.trained:
            states[answer.opening : answer.closing] = EITHER
            states[answer.start : answer.end] = TRAINED
            if turn.untrained_text or turn.untrained_reasoning or turn.untrained_calls:
                _mark_pieces(states, text, answer)
    return states


def _mark_pieces(states: np.ndarray, text: str, answer: Answer) -> None:
    """Mark the pieces of a partly trained answer. What the template writes between them may be trained on or not."""
    turn, at = answer.turn, answer.opening
    own = turn.text
    own_states = np.full(len(own), TRAINED)
    for first, stop in turn.untrained_text:
        own_states[first:stop] = UNTRAINED
    indent, own = len(own) - len(own.lstrip()), own.strip()
    pieces: list[tuple[str, Any]] = [
        (turn.reasoning.strip(), UNTRAINED if turn.untrained_reasoning else TRAINED),
        (own, own_states[indent : indent + len(own)]),
    ]
    calls = json_values.loads(turn.tool_calls or "[]")
    for number, call in enumerate(calls):
        pieces.append((call["function"]["name"], UNTRAINED if number in turn.untrained_calls else TRAINED))
    states[answer.start : answer.text_end] = EITHER
    for piece, state in pieces:
        # A short piece may also stand within what the template writes, so only one that is there once is marked.
        if piece and text.count(piece, at, answer.text_end) == 1:
            found = text.index(piece, at)
            at = found + len(piece)
            states[found:at] = state
    if _ends_untrained(turn):
        states[answer.text_end : answer.closing] = UNTRAINED


def token_states(text: str, answers: list[Answer], tokenizer: Any, ids: Sequence[int]) -> np.ndarray | None:
    """Return what is asked of each of `ids`, which are the tokens of `text` once its media has been expanded."""
    characters = _character_states(text, answers)
    encoding = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    offsets = np.array(encoding["offset_mapping"]).reshape(-1, 2)
    unexpanded, expanded = _as_text(encoding["input_ids"]), _as_text(ids)
    states = np.full(len(ids), UNTRAINED, np.int8)
    for answer in answers:
        tokens = np.flatnonzero((offsets[:, 1] > answer.opening) & (offsets[:, 0] < answer.closing))
        if not answer.turn.trained or not len(tokens):
            continue
        # If an answer's tokens are the third such run before media is expanded, they are the third after it.
        run = unexpanded[tokens[0] : tokens[-1] + 1]
        places, new_places = _places(run, unexpanded), _places(run, expanded)
        if len(places) != len(new_places):
            return None
        start = new_places[places.index(tokens[0])]
        for place, (first, stop) in enumerate(offsets[tokens[0] : tokens[-1] + 1], start):
            asked = set(characters[first:stop].tolist())
            # A token that joins the header's newline to the answer's own lies on the edge.
            states[place] = UNTRAINED if asked == {UNTRAINED} else TRAINED if asked - {EITHER} == {TRAINED} else EITHER
    return states


def _as_text(ids: Sequence[int]) -> str:
    """TokenText each token as one character, so that runs of tokens can be searched for as text."""
    return "".join(chr(token % 0x110000) for token in ids)


def _places(run: str, text: str) -> list[int]:
    places = [text.find(run)]
    while places[-1] >= 0:
        places.append(text.find(run, places[-1] + 1))
    return places[:-1]
