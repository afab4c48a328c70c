"""Each piece of a conversation's text is found in the render, or is known to be missing from it.

Searching for a text goes wrong where another turn holds it too, and rendering prefixes goes wrong where a template
treats the last turn specially. So the conversation is rendered a second time, with a numbered mark on both sides of
each piece. Without its marks, that render must equal the plain one.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from mmprep.codes import Reason
from mmprep.errors import RowError
from mmprep.rows.parsed import Turn
from mmprep.text.spans import Span
from mmprep.text.template import Message

# A Unicode noncharacter, which the caller puts at both ends of each span of a turn's `untrained_text`.
SWITCH = "\ufdd1"
# Templates look for these in a turn's text, and may take them out. So they stay outside the marks.
_TAGS = r"</?think>|</?tool_response>|(?<!\S)/(?:no_)?think\b"
_ARGUMENT_WORDS = 64  # how many words of a call's arguments are looked for
_FIX = "or give a template that keeps it with prompt.chat_template."

Kind = Literal["text", "reasoning", "call"]
Render = Callable[[list[Message], tuple[str, str]], str]  # given the messages and the marks for generation blocks


@dataclass
class TextPiece:
    """This is a stretch of one turn's text, its reasoning, or the name in one of its tool calls."""

    turn: int
    kind: Kind
    text: str  # without the white space around it
    trained: bool = True
    space_before: str = ""
    space_after: str = ""


class Place(NamedTuple):
    """The template has written a piece here."""

    start: int
    end: int
    piece: TextPiece


@dataclass
class Located:
    """This says where a conversation's pieces are in its render."""

    places: list[Place] = field(default_factory=list)  # in the render's order
    blocks: list[Span] = field(default_factory=list)  # of {% generation %}
    turns_without_reasoning: frozenset[int] = frozenset()  # whose reasoning the template left out


def locate(text: str, messages: list[Message], turns: Sequence[Turn], render: Render, markers: list[str]) -> Located:
    """Find the pieces of `messages` in `text`, their plain render. Raise `RowError` if any but reasoning is missing.

    `markers` stand for media within the messages' texts.
    """
    marker = _Marker(text, markers)
    marked = [marker.message(number, message, turns[number]) for number, message in enumerate(messages)]
    # Marks around a block change the render of a template that trims the block. It then has to do without them.
    for block_marks in (marker.block_marks, ("", "")):
        unmarked, located = marker.read(render(marked, block_marks))
        if unmarked == text:
            break
    else:
        raise RowError(
            Reason.TEMPLATE_ERROR,
            "the chat template acts on this row's text, so its turns cannot be found in the render. "
            f"Take the template's own markup and repeated system turns out of the text, {_FIX}",
        )
    written = {id(place.piece) for place in located.places if _is_whole(place, text)}
    missing = [piece for piece in marker.pieces if id(piece) not in written]
    for piece in missing:
        if piece.kind != "reasoning":
            what = "tool call" if piece.kind == "call" else "text"
            raise _dropped(f"the {what} {piece.text[:40]!r}", piece.turn, turns)
    located.turns_without_reasoning = frozenset(piece.turn for piece in missing)
    for number, message in enumerate(messages):
        for call in message.get("tool_calls", ()):
            words = (word for value in _values(call["function"]["arguments"]) for word in _words(value))
            if any(word not in text for word, _ in zip(words, range(_ARGUMENT_WORDS), strict=False)):
                raise _dropped(f"arguments of the tool call {call['function']['name'][:40]!r}", number, turns)
    return located


def _dropped(what: str, turn: int, turns: Sequence[Turn]) -> RowError:
    return RowError(
        Reason.TEMPLATE_ERROR,
        f"the chat template leaves out or changes {what} of turn {turn + 1} ({turns[turn].role}). "
        f"Move it to where the template writes it, {_FIX}",
    )


def _is_whole(place: Place, text: str) -> bool:
    """A template may write a piece as JSON, or change its white space."""
    own, written = place.piece.text, text[place.start : place.end]
    return (
        written == own
        or any(written == json.dumps(own, ensure_ascii=escaped)[1:-1] for escaped in (False, True))
        or re.sub(r"\s+", "", written) == re.sub(r"\s+", "", own)
    )


def _values(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _values(item)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def _words(text: str) -> Iterator[str]:
    """Yield what stays the same however a template quotes a value."""
    return (word[0] for word in re.finditer("[A-Za-z0-9]+", text))


class _Marker:
    """This puts marks around pieces, and reads them back. Marks are ASCII, which no filter escapes."""

    def __init__(self, text: str, markers: list[str]) -> None:
        fence = "~9174^"
        while fence in text:
            fence += "^" * len(fence)
        self.pieces: list[TextPiece] = []
        self.block_marks = (f"{fence}(", f"{fence})")
        self._fence = fence
        self._mark = re.compile(re.escape(fence) + r"(\d*)([()])")
        self._tags = re.compile(f"({'|'.join([_TAGS, SWITCH, *map(re.escape, markers)])})")
        self._is_trained = True  # as of the last `SWITCH`

    def message(self, number: int, message: Message, turn: Turn) -> Message:
        """Return a copy of a turn's message with marks around its pieces."""
        marked, content = dict(message), message["content"]
        if reasoning := message.get("reasoning_content"):
            reasoning = self._piece(number, "reasoning", reasoning, trained=not turn.untrained_reasoning)
            marked["reasoning_content"] = marked["thinking"] = reasoning
        if isinstance(content, str):
            marked["content"] = self._text(number, content, turn)
        else:
            marked["content"] = [
                part | {"text": self._text(number, part["text"], turn)} if "text" in part else part for part in content
            ]
        if "tool_calls" in message:
            marked["tool_calls"] = []
            for place, call in enumerate(message["tool_calls"]):
                name = self._piece(number, "call", call["function"]["name"], trained=place not in turn.untrained_calls)
                marked["tool_calls"].append(call | {"function": call["function"] | {"name": name}})
        return marked

    def _text(self, number: int, text: str, turn: Turn) -> str:
        stretches = self._tags.split(text)  # Tags are at the odd places.
        thoughts = _thought_places(stretches) if turn.role == "assistant" else set()
        for place, stretch in enumerate(stretches):
            if place % 2 == 0:
                kind: Kind = "reasoning" if place in thoughts else "text"
                stretches[place] = self._piece(number, kind, stretch, trained=self._is_trained)
            elif stretch == SWITCH and turn.untrained_text:
                stretches[place], self._is_trained = "", not self._is_trained
        return "".join(stretches)

    def _piece(self, turn: int, kind: Kind, text: str, *, trained: bool) -> str:
        before, core, after = split_space(text)
        if not core:
            return text
        self.pieces.append(TextPiece(turn, kind, core, trained, before, after))
        mark = f"{self._fence}{len(self.pieces) - 1}"
        return f"{before}{mark}({core}{mark}){after}"

    def read(self, marked: str) -> tuple[str, Located]:
        """Return a marked render without its marks, and where they were."""
        located, starts, removed, named = Located(), {}, 0, set()
        for mark in self._mark.finditer(marked):
            number, side = mark.groups()
            position = mark.start() - removed
            removed += len(mark[0])
            if side == "(":
                starts[number] = position
            elif number not in starts:
                continue
            elif not number:
                located.blocks.append((starts.pop(number), position))
            elif number not in named:
                piece = self.pieces[int(number)]
                located.places.append(Place(starts.pop(number), position, piece))
                if piece.kind == "call":  # A template may repeat a tool's name in the reply, which is no call.
                    named.add(number)
        return self._mark.sub("", marked), located


def split_space(text: str) -> tuple[str, str, str]:
    """Return the white space that opens a text, the text within, and the white space that closes it."""
    core = text.strip()
    start = len(text) - len(text.lstrip())
    return text[:start], core, text[start + len(core) :]


def _thought_places(stretches: list[str]) -> set[int]:
    """Return the stretches between `<think>` and `</think>`. An answer may leave out its first `<think>`."""
    found: set[int] = set()
    opened: int | None = 0
    for place in range(1, len(stretches), 2):
        if stretches[place] == "<think>":
            opened = place
        elif stretches[place] == "</think>" and opened is not None:
            found.update(range(opened, place))
            opened = None
    return found
