"""The places of a conversation's pieces become the spans of its render that are trained on.

An answer reaches from the header before its first piece to the ending after its last. Both are looked for only between
that piece and its neighbour, where all text is the template's own.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby

from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.rows.parsed import Turn
from mmprep.text.delimiters import Delimiters
from mmprep.text.pieces import Located, Place, TextPiece
from mmprep.text.spans import Span

_EMPTY_THOUGHT = re.compile(r"\s*(?:(?:<think>)?\s*</think>|<\|channel>thought\s*<channel\|>)\s*")
_THOUGHT_END = re.compile(r"\s*</think>\s*")


@dataclass
class Labels:
    """A token is trained on if it overlaps a span of `trained`, and none of `untrained`."""

    trained: list[Span] = field(default_factory=list)
    untrained: list[Span] = field(default_factory=list)
    unended: list[int] = field(default_factory=list)  # where a trained answer stops with no token to say so
    turns: list[int] = field(default_factory=list)  # of each span of `trained`


def find_labels(text: str, located: Located, turns: Sequence[Turn], delimiters: Delimiters) -> Labels:
    """Return the labels of `text`, which is the render of `turns`."""
    places = _with_empty_answers(text, located.places, turns, delimiters.header)
    # A run is one turn's pieces with no other's between them. Gemma 4 writes a tool's reply within the calling turn.
    runs = [list(run) for _, run in groupby(places, key=lambda place: place.piece.turn)]
    labels, previous_end = Labels(), 0
    for number, run in enumerate(runs):
        turn = turns[run[0].piece.turn]
        if turn.role != "assistant":
            previous_end = run[-1].end
            continue
        before, after = (
            turns[runs[other][0].piece.turn].role if 0 <= other < len(runs) else None
            for other in (number - 1, number + 1)
        )
        room = previous_end, len(text) if after is None else runs[number + 1][0].start
        answer = _Answer(text, run, room, delimiters)
        start = answer.start(turn, role_before=before)
        end, has_stop = answer.end(role_after=after)
        if block := answer.within_blocks(located.blocks, end):
            start, end = block[0], max(end, block[1])
            has_stop = has_stop or (run[-1].piece.kind != "call" and answer.ends_with_token(end))
        previous_end = end
        if not turn.trained:
            continue
        if not has_stop:
            end = max(run[-1].end, len(text[:end].rstrip()))
            if run[-1].piece.kind != "call" or run[-1].piece.trained:
                labels.unended.append(end)
        labels.trained.append((start, end))
        labels.turns.append(run[0].piece.turn)
        labels.untrained += answer.untrained(start, end)
    return labels


def _with_empty_answers(text: str, places: list[Place], turns: Sequence[Turn], header: str) -> list[Place]:
    """Give each answer that has no piece an empty one, after its header."""
    places, have_pieces = list(places), {place.piece.turn for place in places}
    for number, turn in enumerate(turns):
        if turn.role == "assistant" and number not in have_pieces:
            start = max((place.end for place in places if place.piece.turn < number), default=0)
            index = sum(place.end <= start for place in places)
            found = text.find(header, start, places[index].start if index < len(places) else len(text))
            if found >= 0:
                places.insert(index, Place(found + len(header), found + len(header), TextPiece(number, "text", "")))
    return places


@dataclass(frozen=True)
class _Answer:
    """This is a run of an assistant's pieces. `room` reaches from the turn before it to the next turn's first piece."""

    text: str
    run: list[Place]
    room: Span
    delimiters: Delimiters

    def start(self, turn: Turn, *, role_before: str | None) -> int:
        """Return where the model starts to write."""
        text, delimiters, first = self.text, self.delimiters, self.run[0].start
        find = text.rfind if delimiters.questions_end_with_header else text.find
        if (header := find(delimiters.header, self.room[0], first)) >= 0:
            start = header + len(delimiters.header)
        elif role_before == "tool" and (reply := text.rfind(delimiters.reply_ending, self.room[0], first)) >= 0:
            start = reply + len(delimiters.reply_ending)
        elif self.run[0].piece.kind == "text":
            start = first
        elif role_before == "assistant":
            start = self.room[0]
        else:
            raise self._unfindable("the start", "Put a user turn before it")
        # An empty think block that the template adds is part of the prompt: training on it unlearns reasoning.
        empty = _EMPTY_THOUGHT.match(text, start, first if self.run[0].piece.text else self.room[1])
        if empty and not _EMPTY_THOUGHT.match("".join(map(str, turn.parts))):
            return empty.end()
        return start

    def end(self, *, role_after: str | None) -> tuple[int, bool]:
        """Return where the answer's ending ends, and whether the model needs no other token to stop there."""
        text, delimiters, last = self.text, self.delimiters, self.run[-1]
        is_call = last.piece.kind == "call"
        endings = [*delimiters.endings, delimiters.call_ending] if is_call else delimiters.endings
        found = [(text.find(ending, last.end, self.room[1]), ending) for ending in endings if ending]
        if found := [(at, ending) for at, ending in found if at >= 0]:
            at, ending = min(found, key=lambda pair: (pair[0], -len(pair[1])))
            # Where answers have no ending, the last token of a call only closes that call.
            return at + len(ending), bool(delimiters.endings and delimiters.token.search(ending))
        if is_call and role_after is not None:
            raise self._unfindable("the end of the tool calls", "Write them into the turn's text")
        if role_after == "assistant" and (delimiters.endings or delimiters.header not in text[last.end : self.room[1]]):
            return last.end, True  # The template makes one answer of the two.
        if is_call:
            return len(text.rstrip()), False
        thought_end = _THOUGHT_END.match(text, last.end, self.room[1])
        return thought_end.end() if thought_end else last.end, False

    def ends_with_token(self, end: int) -> bool:
        tokens = self.delimiters.token.findall(self.text, self.run[-1].end, end)
        return any("think" not in token for token in tokens)

    def within_blocks(self, blocks: list[Span], end: int) -> Span | None:
        """Return the span of this answer's `{% generation %}` blocks, if they hold its text and no other turn's."""
        own = [block for block in blocks if self.room[0] <= block[0] < min(block[1], end) and block[1] <= self.room[1]]
        said = [place for place in self.run if place.piece.kind != "reasoning"] or self.run
        if own and own[0][0] <= said[0].start and said[-1].end <= own[-1][1]:
            return own[0][0], own[-1][1]
        return None

    def untrained(self, start: int, end: int) -> list[Span]:
        """Return the spans of the pieces that the row marks as untrained, with what the template wraps them in."""
        spans = []
        for number, place in enumerate(self.run):
            if place.piece.trained:
                continue
            if place.piece.kind == "text":
                spans.append(self._with_own_space(place))
            elif place.piece.kind == "reasoning":
                opening = self.text.rfind("<think>", self.run[number - 1].end, place.start) if number else start
                spans.append((place.start if opening < 0 else opening, self._reasoning_end(place)))
            elif number + 1 == len(self.run):
                spans.append((self._call_start(number, start), end))
            else:
                spans.append((self._call_start(number, start), self._call_start(number + 1, start)))
        return spans

    def _with_own_space(self, place: Place) -> Span:
        """A last space is left out, since it belongs to the token of the next word."""
        before, after = place.piece.space_before, place.piece.space_after.removesuffix(" ")
        start = place.start - len(before) if self.text.endswith(before, 0, place.start) else place.start
        return start, place.end + len(after) if self.text.startswith(after, place.end) else place.end

    def _reasoning_end(self, place: Place) -> int:
        if tag := _THOUGHT_END.match(self.text, place.end):
            return tag.end() - tag[0].endswith(" ")
        ending = self.delimiters.reasoning_ending
        return place.end + len(self.delimiters.shared_start(self.text[place.end : place.end + len(ending)], ending))

    def _call_start(self, number: int, answer_start: int) -> int:
        if number == 0:
            return answer_start
        previous, call, opening = self.run[number - 1], self.run[number], self.delimiters.call_opening
        if previous.piece.kind != "call":
            return self._reasoning_end(previous) if previous.piece.kind == "reasoning" else previous.end
        if call.piece.kind != "call" or not opening.strip() or not self.text.endswith(opening, 0, call.start):
            raise self._unfindable("the untrained tool call", "Mark the whole turn as trained on or not")
        return call.start - len(opening)

    def _unfindable(self, what: str, fix: str) -> RowError:
        return RowError(
            Reason.TEMPLATE_ERROR,
            f"{what} of turn {self.run[0].piece.turn + 1} cannot be found in what the chat template writes. "
            f"{fix}, or give another template with prompt.chat_template.",
        )
