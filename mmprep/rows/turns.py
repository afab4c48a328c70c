"""Chat messages in any spelling become drafts of turns, whose media is not yet paired with its placeholders."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from mmprep.codes import Reason
from mmprep.config.recipe import LEAST_LOSS_WEIGHT, MOST_LOSS_WEIGHT
from mmprep.errors import RowError
from mmprep.io.types import Kind
from mmprep.rows.exchanges import as_messages, is_exchange
from mmprep.rows.key_words import WEIGHT_WORDS, key_words, trains_if_true
from mmprep.rows.media_entries import KINDS, media_ref, media_refs, row_level_options, source_key
from mmprep.rows.parsed import MediaRef, Role
from mmprep.rows.row import Level, Row
from mmprep.rows.tools import is_call, read_calls
from mmprep.rows.values import as_flag, as_json, as_list, as_number, as_text, bad_field

ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "tool_response", "ipython"), "tool"),
}
_MEDIA_TYPES = {name: kind for kind in KINDS for name in (kind, f"{kind}_url", f"input_{kind}")}
_CALLING_ROLES = ("function_call", "tool_call")
_REASONING = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought", "thoughts", "think", "cot")


@dataclass(frozen=True)
class Slot:
    """This is a place for listed media of its kind: the next, or the one with this index."""

    kind: Kind
    index: int | None = None


@dataclass
class DraftTurn:
    """A turn is trained on if any piece of it is. The `untrained` fields then say which pieces are not."""

    role: Role
    parts: list[str | Slot | MediaRef]
    path: str = ""  # of the field that it was read from
    messages: int = 1  # how many of the row's turns it joins
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    details: dict[str, str] = field(default_factory=dict)
    own_media: list[MediaRef] = field(default_factory=list)  # that the turn lists beside its text, as Ollama's do
    weights: list[float] = field(default_factory=list)  # of its pieces; with none, it is trained on
    untrained_text: list[tuple[int, int]] = field(default_factory=list)
    untrained_reasoning: bool = False
    untrained_calls: list[int] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

    @property
    def is_trained(self) -> bool:
        return any(self.weights) or not self.weights

    @property
    def loss_weight(self) -> float:
        return max(self.weights, default=1.0)

    @property
    def only_calls(self) -> bool:
        return bool(self.tool_calls) and not self.own_media and not any(str(part).strip() for part in self.parts)

    @property
    def only_reasons(self) -> bool:
        return bool(self.reasoning) and not self.tool_calls and not self.parts

    def go_on_with(self, later: "DraftTurn") -> None:
        """Take over the next turn. Only one of the two has text."""
        for turn in (self, later):
            turn.weights = turn.weights or ([1.0] if "".join(map(str, turn.parts)).strip() else [])
        if not later.only_calls:
            self.parts, self.untrained_text = later.parts, later.untrained_text
        self.reasoning += "\n" * bool(self.reasoning and later.reasoning) + later.reasoning
        self.untrained_reasoning |= later.untrained_reasoning
        self.untrained_calls += [len(self.tool_calls) + place for place in later.untrained_calls]
        self.tool_calls += later.tool_calls
        self.weights += later.weights
        self.messages += 1

    def leave_untrained(self) -> None:
        self.weights = [0.0]

    def add_text(self, text: str, weight: float) -> None:
        if text and not weight:
            start = len(self.text)
            self.untrained_text.append((start, start + len(text)))
        self.weights.append(weight if text.strip() else 0.0)
        self.parts.append(text)

    def add_reasoning(self, text: str, weight: float) -> None:
        self.reasoning += text
        self.untrained_reasoning |= bool(text) and not weight
        self.weights.append(weight if text else 0.0)

    def add_calls(self, calls: list[dict[str, Any]], weight: float) -> None:
        if not weight:
            self.untrained_calls += range(len(self.tool_calls), len(self.tool_calls) + len(calls))
        self.tool_calls += calls
        self.weights.append(weight)


class _Object:
    """A turn or a content part remembers which of its keys were taken."""

    def __init__(self, values: dict[str, Any], row: Row, path: str) -> None:
        self.values, self.row, self.path = values, row, path
        self.taken: list[str] = []

    def take(self, *keys: Any) -> Any:
        """Return the value of the first of these keys that has one."""
        for key in keys:
            if self.values.get(key) is not None:
                self.taken.append(key)
                return self.values[key]
        return None

    @property
    def last_path(self) -> str:
        return f"{self.path}.{self.taken[-1]}"

    def weight(self, inherited: float, role: Role) -> float:
        """Return the loss weight that its keys state, or else `inherited`.

        Only an answer may have another weight than 0 or 1, under a key that is named for one. Others are left unused.
        """
        flags, number = [], None
        for key, value in self.values.items():
            sense = trains_if_true(key)
            if sense is None or isinstance(value, list | dict) or self.row.is_plain(f"{self.path}.{key}"):
                continue
            flag = as_flag(value)
            stated = as_number(value, key) if flag is None else flag
            is_a_weight = sense and flag is None and not key_words(key).isdisjoint(WEIGHT_WORDS)
            if stated and is_a_weight and role == "assistant" and number in (None, stated):
                number = _checked_weight(stated, key)
            elif stated in (0, 1):
                flags.append(stated == sense)
            else:
                continue
            self.take(key)
        if not all(flags):
            return 0.0
        return number or inherited or float(bool(flags))

    def untaken(self) -> dict[str, Any]:
        return {key: value for key, value in self.values.items() if key not in self.taken}

    def leave_rest(self, level: Level) -> None:
        self.row.leave(self.values, self.taken, self.path, level)


def _checked_weight(weight: float, key: str) -> float:
    if not LEAST_LOSS_WEIGHT <= weight <= MOST_LOSS_WEIGHT:
        raise bad_field(key, weight, f"0, or a number from {LEAST_LOSS_WEIGHT:g} to {MOST_LOSS_WEIGHT:g}")
    return weight


def turn_of(role: Role, content: Any, row: Row, name: str) -> DraftTurn:
    """Return the turn whose content is the value of the row's field `name`."""
    path = row.own_key(name)
    if isinstance(content, str):
        return DraftTurn(role, [content], path)
    turn = DraftTurn(role, [], path)
    _add_content(turn, content, 1.0, row, path)
    return turn


def read_messages(messages: Any, row: Row, name: str) -> list[DraftTurn]:
    """Return the turns of the row's field `name`. A turn that only calls tools joins the assistant turn before it."""
    wanted = 'a list of turns, each like {"role": "user", "content": "…"}'
    messages = as_json(messages, name, wanted)
    if not isinstance(messages, list) or not messages or not all(isinstance(message, dict) for message in messages):
        raise bad_field(name, messages, wanted)
    if "role" not in row.renames and is_exchange(messages[0]):
        messages = [turn for each in messages for turn in (as_messages(each) if is_exchange(each) else [each])]
    turns: list[DraftTurn] = []
    path, role_key, content_key = row.own_key(name), row.renames.get("role"), row.renames.get("content")
    for number, values in enumerate(messages, 1):
        message = _Object(values, row, path)
        spelling = message.take(role_key, "role", "from")
        spelling = spelling.strip().lower() if isinstance(spelling, str) else spelling
        if not isinstance(spelling, str) or spelling not in ROLES:
            found = "no role" if spelling is None else f"the role {str(spelling)[:40]!r}"
            raise RowError(Reason.BAD_ROLE, f"turn {number} has {found}. Use system, user, assistant or tool.")
        content = message.take(content_key, "content", "value", "text")
        content_path = message.last_path
        if spelling in _CALLING_ROLES:
            turn = _read_calling(content, content_path, message)
        elif len(values) == 2 and isinstance(content, str):  # Most turns are so, and have nothing else to look for.
            turn = DraftTurn(ROLES[spelling], [content], path)
        else:
            turn = _read_message(ROLES[spelling], content, content_path, message, number)
        if turns and turns[-1].role == turn.role == "assistant" and (turn.only_calls or turns[-1].only_reasons):
            turns[-1].go_on_with(turn)
        else:
            turns.append(turn)
    return turns


def is_turns(value: Any) -> bool:
    """Say whether a value is a list that begins with a turn."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and str(first.get("role") or first.get("from")).strip().lower() in ROLES


def read_history(value: Any, row: Row) -> list[DraftTurn]:
    """Return the turns that come before a row's question, from a list of turns or of pairs."""
    wanted = "a list of [question, answer] pairs"
    history = as_json(value or [], "history", wanted)
    if is_turns(history):
        return read_messages(history, row, "history")
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise bad_field("history", history, wanted)
    roles: tuple[Role, Role] = ("user", "assistant")
    return [turn_of(role, text, row, "history") for pair in history for role, text in zip(roles, pair, strict=True)]


def written_roles(messages: Any, row: Row) -> list[Role | None]:
    """Return the role of each turn as the row lists them, before any are joined."""
    keys = (row.renames.get("role"), "role", "from")
    spellings = (next((turn[key] for key in keys if turn.get(key)), "") for turn in as_list(messages) or [])
    return [ROLES.get(str(spelling).strip().lower()) for spelling in spellings]


def flags_of_answers(flags: list[bool], roles: Sequence[str | None]) -> list[bool] | None:
    """Return each answer's flag, where there is one for each turn, each but the system prompt, or each answer."""
    for counted in (roles, [role for role in roles if role != "system"], [r for r in roles if r == "assistant"]):
        if len(counted) == len(flags):
            return [flag for flag, role in zip(flags, counted, strict=True) if role == "assistant"]
    return None


def _read_calling(content: Any, content_path: str, message: _Object) -> DraftTurn:
    """Read a turn whose content is a call. As text, it may have reasoning before it and tags around it."""
    turn, weight = DraftTurn("assistant", [], message.path), message.weight(1.0, "assistant")
    calls = [content]
    if isinstance(content, str):
        if reasoning := _REASONING.match(content):
            turn.add_reasoning(reasoning[1].strip("\n"), weight)
            content = content[reasoning.end() :]
        is_tagged = not _TAGGED_CALL.sub("", content).strip()
        calls = _TAGGED_CALL.findall(content) if is_tagged and content.strip() else [content]
    for call in calls:
        turn.add_calls(read_calls(call, message.row, content_path), weight)
    message.leave_rest("turn")
    return turn


def _read_message(role: Role, content: Any, content_path: str, message: _Object, number: int) -> DraftTurn:
    turn, weight, row = DraftTurn(role, [], message.path), message.weight(1.0, role), message.row
    if (reasoning := message.take(*_REASONING_KEYS)) is not None:
        turn.add_reasoning(as_text(reasoning, "reasoning_content"), weight)
    if calls := message.take("tool_calls", "function_call"):
        turn.add_calls(read_calls(calls, row, message.last_path), weight)
    if isinstance(content, str) and message.values.get("channel") == "analysis":  # as in OpenAI's harmony format
        message.take("channel")
        turn.add_reasoning(content, weight)
    elif content is not None:
        _add_content(turn, content, weight, row, content_path)
    elif not turn.tool_calls and not turn.reasoning:
        raise RowError(Reason.BAD_FIELD, f'turn {number} has no "content". Give it its text, or remove the turn.')
    if not turn.tool_calls and not turn.reasoning and not any(str(part).strip() for part in turn.parts):
        turn.weights = [] if weight == 1 else [weight]  # Of an empty turn, only the ending is left to train on.
    if len(message.taken) < len(message.values):
        turn.details = {key: as_text(value, key) for key in ("name", "tool_call_id") if (value := message.take(key))}
        turn.own_media = _own_media(message)
        message.leave_rest("turn")
    return turn


def _own_media(message: _Object) -> list[MediaRef]:
    refs, row = [], message.row
    for kind in KINDS:
        for key in (*_mapped_keys(row, f"{kind}s"), f"{kind}s", kind):
            if message.values.get(key) and key not in message.taken and not row.is_plain(f"{message.path}.{key}"):
                refs += media_refs(kind, message.take(key), row, message.last_path, is_plural=key == f"{kind}s")
    return refs


def _mapped_keys(row: Row, name: str) -> tuple[str, ...]:
    theirs = row.renames.get(name, ())
    return (theirs,) if isinstance(theirs, str) else theirs


def _add_content(turn: DraftTurn, content: Any, weight: float, row: Row, path: str) -> None:
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, dict):
            _add_part(turn, _Object(part, row, path), weight)
        else:
            turn.add_text(as_text(part, path.rpartition(".")[2]), weight)


def _add_part(turn: DraftTurn, part: _Object, turn_weight: float) -> None:
    values, row, weight = part.values, part.row, part.weight(turn_weight, turn.role)
    spelling = part.take("type") or next((key for key in ("text", *_MEDIA_TYPES) if values.get(key) is not None), "")
    spelling = str(spelling).strip().lower()
    if spelling in ("", "function") and turn.role == "assistant" and is_call(values):
        spelling = "tool_call"
    if spelling in ("text", "input_text", "output_text"):
        turn.add_text(as_text(part.take("text", "value", "content"), "text"), weight)
    elif spelling in ("reasoning", "thinking"):
        turn.add_reasoning(as_text(part.take(spelling, "value", "text"), spelling), weight)
    elif spelling == "tool_call":
        if not (call := part.take("value", "tool_call")):
            turn.add_calls(read_calls(part.untaken(), row, part.path), weight)  # The part is the call itself.
            return
        turn.add_calls(read_calls(call, row, part.last_path), weight)
    elif kind := _MEDIA_TYPES.get(spelling):
        if source_key(kind, values):
            turn.parts.append(media_ref(kind, part.untaken(), row, part.path, row_level_options(row, kind)))
            return
        index = None if row.is_plain(f"{part.path}.index") else part.take("index")
        turn.parts.append(Slot(kind, as_number(index, "index", whole=True)))
    else:
        raise RowError(
            Reason.BAD_FIELD,
            f"a content part has the type {spelling[:40]!r}. Use text, image, video, audio, reasoning or tool_call.",
        )
    part.leave_rest("part")
