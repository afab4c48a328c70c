"""A rule looks at some of a row's unused keys. It lets them be, infers what they mean, or rejects the row."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from mmprep.codes import Reason
from mmprep.common import json_values
from mmprep.errors import RowError
from mmprep.rows.key_words import Words
from mmprep.rows.parsed import Conversation, MediaRef, Pair, ParsedRow, Turn
from mmprep.rows.row import Inference, Level, Row, UnusedField
from mmprep.rows.settings import ParseSettings

KEY_CHARACTERS = 80
_MOST_NAMED = 8
_NOT_LETTERS = re.compile(r"<[^<>]{1,20}>|[\W_]+")


class Key(NamedTuple):
    """This is what the rows of a manifest mostly have in common of an unused key."""

    name: str
    words: Words
    level: Level
    in_list: bool  # whether its object is one of a list
    type: type

    @property
    def is_of_row(self) -> bool:
        """Say whether it speaks of the whole row: at its top, or within an object such as "meta"."""
        return self.level in ("row", "object") and not self.in_list

    @property
    def is_in_turn(self) -> bool:
        return self.level in ("turn", "part")


@dataclass
class Reading:
    """This is a row with what was made of it."""

    row: Row
    parsed: ParsedRow[Any] | None  # None where parsing failed
    settings: ParseSettings
    content_type: type
    is_trained: bool  # A prompt is not, so that its row may well hold bad answers.

    @cached_property
    def media(self) -> list[MediaRef]:
        """This is the row's own media. What both sides of a pair have stands once."""
        return list(dict.fromkeys(ref for ref in self.parsed.media if not ref.is_audio_track)) if self.parsed else []

    @cached_property
    def kinds(self) -> set[str]:
        return {ref.kind for ref in self.parsed.media} if self.parsed else set()

    @cached_property
    def conversation(self) -> Conversation | None:
        """Of a pair, this is the chosen side."""
        content = self.parsed.content if self.parsed else None
        content = content.chosen if isinstance(content, Pair) else content
        return content if isinstance(content, Conversation) else None

    def turns(self, role: str) -> list[Turn]:
        return [turn for turn in self.conversation.turns if turn.role == role] if self.conversation else []

    @cached_property
    def question(self) -> str:
        """This is all the text that the model is given and does not write itself."""
        return _text_of([*self.turns("system"), *self.turns("user"), *self.turns("tool")])

    @cached_property
    def answer(self) -> str:
        """This is all that the model is to write, or the ground truth of a prompt."""
        truth = json_values.loads(self.conversation.ground_truth or "null") if self.conversation else None
        return _text_of(self.turns("assistant")) if self.is_trained else "" if truth is None else str(truth)

    @cached_property
    def _letters(self) -> str:
        reasoning = "".join(turn.reasoning for turn in self.turns("assistant"))
        return letters_of(self.question + reasoning + _text_of(self.turns("assistant")))

    def shows(self, text: Any) -> bool:
        """Say whether the conversation has this text, whatever its punctuation and its tags."""
        return letters_of(str(text)) in self._letters

    @property
    def lists_its_turns(self) -> bool:
        """Say whether the row has a finished conversation, rather than fields that we make one of."""
        return self.row.peek("messages", "conversations") is not None or isinstance(self.row.peek("prompt"), list)


def letters_of(text: str) -> str:
    return _NOT_LETTERS.sub("", text).lower()


def _text_of(turns: list[Turn]) -> str:
    return "\n".join(turn.text for turn in turns)


@dataclass(frozen=True)
class Rule:
    selects: Callable[[Key], bool]  # Its answer is kept, so that ordinary metadata costs next to nothing.
    judge: Callable[[list[UnusedField], Reading], Inference | None]  # It may raise `RowError`.
    explains_failures: bool = False  # whether it is also asked about a row that could not be parsed


def paths_of(keys: Iterable[UnusedField]) -> list[str]:
    return list(dict.fromkeys(key.path for key in keys))


def quoted(paths: Iterable[str], joint: str = " with ") -> str:
    return joint.join(f'"{path[:KEY_CHARACTERS]}"' for path in list(paths)[:_MOST_NAMED])


def inferred(keys: Iterable[UnusedField], what: str, **fields: Any) -> Inference:
    paths = paths_of(keys)
    return Inference(fields, tuple(paths), f"{quoted(paths)} is read as {what}")


def refusal(reason: Reason, keys: Iterable[UnusedField], says: str, fix: str, settings: dict[str, Any]) -> RowError:
    """Return the reject for keys that the sample should not be without. `says` goes on from their names."""
    paths = paths_of(keys)
    cause = f"{quoted(paths)} {says}. {fix}. If it is only data, add {quoted(paths, ', ')} to rows.plain_fields."
    return RowError(reason, cause, settings)


def doubt(keys: list[UnusedField], says: str, fix: str, settings: dict[str, Any] | None = None) -> RowError:
    """Return the reject for keys with two readings. Without `settings`, the likelier is that they are only data."""
    as_data = {"rows.plain_fields": paths_of(keys)[:_MOST_NAMED]}
    return refusal(Reason.UNUSED_FIELD, keys, says, fix, settings or as_data)
